/* What the ways of taking one token through a split of the cache have in common. */
#pragma once

#include "runtime/cuda/kernels/heads.cuh"

namespace rq {

/* A block takes this many of a KV head's queries through the cache together. */
constexpr int heads_at_once = 16;

/* How many positions ahead the cache is prefetched, from before the previous kernel ends. */
constexpr int lookahead = 128;

/* The positions [begin, end) of a KV head, which are split number `index` of `count`. */
struct split {
    int kv_head, index, count, begin, end;
};

/* Softmax over some of the positions, not yet divided by its total. */
template <int width> struct alignas(16) partial {
    float values[width];
    float peak, total;
};

template <int width> struct token_memory {
    unsigned earlier_splits;
    alignas(16) float queries[heads_at_once][width + 4]; /* padded, for the banks' sake */
    partial<width> partials[64]; /* [head, share]; a launch has only as many as it needs */
};

/* Takes the product of a query and a key to a score for exp2. */
template <bool capped> struct scorer {
    float scale, cap;

    RQ_DEVICE explicit scorer(const attention_job &job)
        : scale(capped ? scale_under_cap(job) : score_scale(job)), cap(score_cap(job)) {}

    /* Were the last product fused with subtracting the peak, the largest would not cancel. */
    RQ_DEVICE float operator()(float product) const {
        return capped ? __fmul_rn(cap, tanhf(product * scale)) : __fmul_rn(product, scale);
    }
};

} // namespace rq
