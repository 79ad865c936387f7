/* What models predict from their last residual streams, and how far that lies from the source's
 * predictions. The heads pass by in slices, so neither a whole head nor all logits are held. */
#pragma once

#include "runtime/effort.h"
#include "runtime/streaming.h"

typedef struct rq_ending {
    rq_streamer *model;
    float *stream;              /* [positions, hidden], after the last layer; it stays as it is */
    rq_prediction *predictions; /* receives [positions] */
    rq_streamer *lender;        /* NULL, or a model that gives the tensor of one slot */
    size_t slot;
} rq_ending;

/* The first of `count` endings is the source. Each model's head is loaded once, however many
 * endings take it. `targets` is NULL, or holds the token that follows each position. `effort` is
 * NULL, or counts each product's multiply-adds. */
bool rq_compare_heads(const rq_ending *endings, size_t count, const int32_t *targets,
                      size_t positions, rq_effort *effort, rq_error *error);

double rq_mean_kl(const rq_ending *ending, size_t positions);
