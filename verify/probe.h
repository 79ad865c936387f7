/* Where a model's error arises: an ablation of each tensor that differs from the source's. What it
 * finds goes to the tensors' entries in the pair's report. */
#pragma once

#include "verify/pair.h"

typedef struct rq_probe rq_probe;

rq_probe *rq_probe_open(const rq_pair *pair, const rq_corpus *corpus, rq_arena *arena,
                        rq_error *error);

/* The steps, in order. The second comes once the source and the model have loaded a layer. */
bool rq_probe_embedding(rq_probe *probe, rq_error *error);
bool rq_probe_layer(rq_probe *probe, rq_error *error);
/* Takes the model's last stream of the whole corpus. It gives each tensor its share of the KL, and
 * ranks them. */
bool rq_probe_prediction(rq_probe *probe, const float *stream, rq_error *error);
