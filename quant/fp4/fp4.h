/* nvfp4 and mxfp4: a weight is an E2M1 float times its block's scale, and the even column is in the
 * low nibble. mxfp4 has a power of two for each 32 weights. nvfp4 has an E4M3 float for each 16,
 * which is divided by a global scale. Every row repeats that, so that a band stands alone. */
#pragma once

#include "quant/float/fp8.h"
#include "quant/rounder.h"

enum { RQ_NVFP4_BLOCK = 16, RQ_MXFP4_BLOCK = 32 };
#define RQ_FP4_MAX 6.0f

static const float rq_fp4_values[16] = {0, 0.5f,  1,  1.5f,  2,  3,  4,  6,
                                        0, -0.5f, -1, -1.5f, -2, -3, -4, -6};

static inline bool rq_fp4_has_global(const rq_band *band) {
    return band->encoding.codec == &rq_nvfp4;
}

static inline uint8_t *rq_fp4_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * band->cols / 2;
}

static inline uint8_t *rq_fp4_scale_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[1] + row * (band->cols / band->encoding.codec->block);
}

/* Only nvfp4 has one. */
static inline float *rq_fp4_global(const rq_band *band, size_t row) {
    return (float *)band->parts[2] + row;
}

/* A row's scales. */
typedef struct rq_fp4_scales {
    const uint8_t *codes;
    bool has_global;
    float global;
} rq_fp4_scales;

static inline rq_fp4_scales rq_fp4_scales_of(const rq_band *band, size_t row) {
    const bool has_global = rq_fp4_has_global(band);
    return (rq_fp4_scales){rq_fp4_scale_codes(band, row), has_global,
                           has_global ? *rq_fp4_global(band, row) : 1};
}

static inline float rq_fp4_scale(rq_fp4_scales scales, size_t block) {
    const uint8_t code = scales.codes[block];
    return scales.has_global ? rq_fp8_to_float(code) / scales.global : rq_e8m0_to_float(code);
}

/* The E2M1 magnitude nearest to one that is not negative. Ties go to the even code. */
static inline float rq_nearest_fp4(float magnitude) {
    const float x = fminf(magnitude, RQ_FP4_MAX), step = x < 2 ? 0.5f : x < 4 ? 1 : 2;
    return rintf(x / step) * step;
}

RQ_DECLARE_SIMD(extern const rq_kernels, rq_fp4);

/* Each of these has only `fit`, `round` and `refit`, and all give the same bits. */
RQ_DECLARE_SIMD(extern const rq_rounder, rq_fp4_steps);
