/* unary: a weight is ± a magnitude times its row's scale, for engines that add an input that many
 * times instead of multiplying. Each row also records its largest magnitude. */
#pragma once

#include "quant/codec.h"
#include "quant/stats.h"

static inline uint8_t *rq_unary_magnitudes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * band->cols;
}

static inline size_t rq_unary_sign_bytes(const rq_band *band) {
    return rq_ceil_div(band->cols, 64) * 8;
}

/* The words are little-endian, so column k is bit k mod 8 of byte k / 8. */
static inline uint8_t *rq_unary_signs(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[1] + row * rq_unary_sign_bytes(band);
}

static inline float *rq_unary_scale(const rq_band *band, size_t row) {
    return (float *)band->parts[2] + row;
}

static inline bool rq_unary_is_within_limit(const rq_band *band) {
    const uint8_t *magnitudes = rq_unary_magnitudes(band, 0);
    uint8_t largest = 0;
    for (size_t i = 0, count = band->rows * band->cols; i < count; i++)
        largest = magnitudes[i] > largest ? magnitudes[i] : largest;
    return largest <= band->encoding.option;
}

/* Enough partial sums that none waits for its own last step. */
enum { RQ_UNARY_SUMS = RQ_SIMD_STEP };

/* The sum of each value's squared distance from its magnitude, in steps. Value k goes to partial
 * sum k mod RQ_UNARY_SUMS, and then their second half is added to their first until one is left. */
typedef float rq_unary_misses(const float *x, size_t size, float inverse, float largest);
RQ_DECLARE_SIMD(rq_unary_misses, rq_unary_misses);

void rq_unary_fit(const rq_band *band, const float *values, rq_method method, rq_isa isa);
RQ_DECLARE_SIMD(extern const rq_kernels, rq_unary);
