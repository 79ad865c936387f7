/* Bit allocation: what each candidate encoding would cost a tensor and lose of it, and the choice
 * that loses least within a size. A tensor's KL is taken to follow its squared error. */
#pragma once

#include "formats/tensor.h"
#include "quant/codec.h"
#include "quant/format.h"

typedef struct rq_point {
    rq_encoding encoding;
    uint64_t bytes;
    double noise; /* Σ (w − ŵ)² over Σ w²; infinite where the tensor cannot take the encoding */
} rq_point;

/* A tensor's rate–distortion curve. */
typedef struct rq_curve {
    const rq_tensor *tensor;
    rq_point *points;   /* one for each candidate, and then the tensor as it is kept */
    rq_point baseline;  /* at which its KL is known; without a codec, the caller gives the noise */
    uint64_t min_bytes; /* points that are smaller are of no interest, and get no estimate */
    double sensitivity; /* KL for each unit of noise */
    size_t choice;
    size_t width;                /* which a block must divide */
    bool weighs_inputs;          /* how an engine rounds them, as verify/input_rounding.h says */
    struct rq_curve *follows;    /* NULL, or an earlier curve whose choice it must share */
    const float *column_weights; /* NULL, or what each column counts for in both sums of a noise */
} rq_curve;

typedef struct rq_allocation {
    rq_format format;
    rq_candidates candidates;
    rq_curve *curves;
    size_t count, points; /* of curves, and of each one's points */
} rq_allocation;

/* With room for `capacity` curves. */
bool rq_allocation_begin(rq_allocation *allocation, rq_format format, rq_purpose purpose,
                         size_t capacity, rq_arena *arena, rq_error *error);
/* Gives the points their bytes. `kept` loses nothing of the tensor, or has no codec. */
rq_curve *rq_allocation_add(rq_allocation *allocation, const rq_tensor *tensor, size_t width,
                            rq_encoding kept, bool weighs_inputs);

/* Gives the points their noise, by encoding up to `rows` rows of each tensor. One whose values are
 * not finite gets none. */
bool rq_estimate_noise(const rq_allocation *allocation, size_t rows, rq_method method,
                       rq_error *error);

/* Once the curves have their noise and sensitivity, moves each follower's cost and harm to the
 * curve that it follows. */
void rq_join_followers(const rq_allocation *allocation);

/* Each gives the bytes of all the choices. */
uint64_t rq_chosen_bytes(const rq_allocation *allocation);
uint64_t rq_choose_smallest(const rq_allocation *allocation);

/* Makes each curve's choice. `budget` must hold the smallest points of them all. */
bool rq_allocate(const rq_allocation *allocation, uint64_t budget, rq_error *error);

/* What a move along a curve adds and saves, or several moves together. */
typedef struct rq_trade {
    double bytes, kl_saved;
} rq_trade;

static inline rq_trade rq_trade_between(const rq_curve *curve, const rq_point *from,
                                        const rq_point *to) {
    return (rq_trade){(double)to->bytes - (double)from->bytes,
                      curve->sensitivity * (from->noise - to->noise)};
}
