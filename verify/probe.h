/* Where each model's error on a text arises: an ablation of each tensor that differs from the
 * source's. It fills in the `effects` and the `ranking` of that text, in the lanes' reports. */
#pragma once

#include "runtime/corpus.h"
#include "verify/lanes.h"

typedef struct rq_probe rq_probe;

/* The steps, in order. The first goes through the embedding. */
rq_probe *rq_probe_begin(const rq_lanes *lanes, size_t text, const rq_corpus *corpus,
                         rq_arena *arena, rq_error *error);
/* For each lane in turn, once it has loaded a layer. The source's stays loaded for the others. */
bool rq_probe_layer(rq_probe *probe, size_t lane, rq_error *error);
/* Takes a model's last stream of the whole corpus. It gives each tensor its share of the KL, and
 * ranks them. */
bool rq_probe_prediction(rq_probe *probe, size_t lane, const float *stream, rq_error *error);
/* Takes NULL. */
void rq_probe_end(rq_probe *probe);
