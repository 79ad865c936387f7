/* Where the error arises: each of the model's tensors is swapped alone into the source, on a sample
 * of the tokens. What it finds goes to the tensors' entries in the pair's report. */
#pragma once

#include "verify/pair.h"

typedef struct rq_probe rq_probe;

rq_probe *rq_probe_open(const rq_pair *pair, const rq_corpus *corpus, rq_arena *arena,
                        rq_error *error);

/* The steps, in order. Each takes streams of the whole corpus. */
void rq_probe_embedding(rq_probe *probe, const float *source, const float *model);
/* Once the source and the model have loaded a layer, and before the stream passes it. */
bool rq_probe_layer(rq_probe *probe, const float *source, rq_error *error);
/* After the last layer. This one gives each tensor its share of the KL, and ranks them. */
bool rq_probe_head(rq_probe *probe, const float *source, const float *model, rq_error *error);
