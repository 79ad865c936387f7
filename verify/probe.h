/* Where a model's error on a text arises: an ablation of each tensor that differs from the
 * source's. It fills in the `effects` and the `ranking` of that text. */
#pragma once

#include "runtime/corpus.h"
#include "verify/lanes.h"

typedef struct rq_probe rq_probe;

/* The steps, in order. The first goes through the embedding, and the second comes each time that
 * both lanes have loaded a layer. */
rq_probe *rq_probe_begin(const rq_lane *source, const rq_lane *model, rq_model_error *found,
                         const rq_corpus *corpus, rq_arena *arena, rq_error *error);
bool rq_probe_layer(rq_probe *probe, rq_error *error);
/* Takes the model's last stream of the whole corpus. It gives each tensor its share of the KL, and
 * ranks them. */
bool rq_probe_prediction(rq_probe *probe, const float *stream, rq_error *error);
