/* What the destination's format asks of a plan. Its writer fills this in. */
#pragma once

#include "formats/tensor.h"
#include "quant/format.h"

/* How the destination holds one of the source's tensors. */
typedef struct rq_held {
    const char *name; /* NULL if it is left out. The pieces of a fused tensor share one. */
    rq_encoding kept; /* what `keep` stores */
    bool is_fixed;    /* it may take no other encoding */
    bool needs_codes; /* once any other tensor has them */
    size_t run;       /* 0, or a divisor of its width that no block may straddle */
    /* NULL, or the first of some tensors to which an engine gives one encoding. */
    const rq_tensor *leader;
} rq_held;

struct rq_plan;

/* Zeros stand for a directory, which holds every tensor and whose size is that of its tensors. */
typedef struct rq_target {
    rq_format format;
    const rq_held *held;  /* by the source's tensors */
    bool has_bf16_scales; /* an engine may hold them so */

    /* The bytes of all the finished files. A `bare` file is one that llama-quantize would write: it
     * has no record and no shards, and its plan may have types that we cannot write. */
    bool (*measure)(void *context, const struct rq_plan *plan, bool bare, uint64_t *bytes,
                    rq_error *error);
    void *context;
} rq_target;
