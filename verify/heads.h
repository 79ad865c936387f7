/* What models predict from their last residual streams, and how far that lies from the source's
 * predictions. The heads pass by in slices, so neither a whole head nor all logits are held. */
#pragma once

#include "runtime/model.h"

/* At one position. A logit that is not finite makes the first two NaN. */
typedef struct rq_prediction {
    double kl;             /* Σ p·ln(p/q), with p from the source */
    double log_likelihood; /* of the target; −∞ if the head lacks that token */
    int32_t top;           /* the likeliest token */
} rq_prediction;

typedef struct rq_ending {
    const rq_model *model;      /* for its final norm and its head; it needs no device */
    const rq_backend *backend;  /* takes the products */
    const float *stream;        /* [positions, hidden], after the last layer */
    rq_prediction *predictions; /* receives [positions] */
    const rq_tensor *head;      /* NULL, or one to take instead of the model's */
} rq_ending;

/* The first of `count` endings is the source. Those with one head and one back end share the work
 * of loading it. `targets` is NULL, or holds the token that follows each position. It checks no
 * hashes. */
bool rq_compare_heads(const rq_ending *endings, size_t count, const int32_t *targets,
                      size_t positions, const rq_observer *observer, rq_error *error);
