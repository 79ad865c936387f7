/* Chooses a block's scale by trying those that the type has nearby, for any number of lanes. That
 * includes the scale that takes the block's peak to 4, which often beats 6. */
#pragma once

#include "quant/fp4/fp4.h"
#include "quant/grid/simd/scale.h"
#include "quant/lanes.h"

enum { F32_EXPONENT = 0x7F800000 };

/* What sets the two formats apart. A scale that is `stored` is not yet divided by the global. */
struct format {
    size_t block;
    float global;
    int digits_at;   /* where a stored scale's digits end in an f32 */
    int code_of_one; /* the byte that stands for 1 */
    float low, high; /* of stored scales. Some of vLLM's kernels take E4M3's subnormals for zero. */
    float usual_peak; /* whose scale, rounded to the nearest, is that of `rtn` */
    int first, last;  /* the steps from that scale that are worth trying */
};

static inline struct format format_of(const rq_band *band) {
    if (!rq_fp4_has_global(band))
        return (struct format){RQ_MXFP4_BLOCK, 1, 23, 127, 0x1p-126f, 0x1p125f, 14.0f / 3, -1, 0};
    return (struct format){RQ_NVFP4_BLOCK,
                           *rq_fp4_global(band, 0),
                           20,
                           7 << 3,
                           RQ_FP8_MIN_NORMAL,
                           RQ_FP8_MAX,
                           RQ_FP4_MAX,
                           -1,
                           5};
}

/* rq_nearest_fp4, by adding a number whose last digit is worth one step. */
static inline vf vf_nearest_fp4(vf magnitude) {
    const vf x = vf_min(magnitude, vf_splat(RQ_FP4_MAX));
    const vf binade = (vf)((vi)vf_max(x, vf_splat(1)) & F32_EXPONENT);
    return vf_fma(binade, vf_splat(-0x1p22f), vf_fma(binade, vf_splat(0x1p22f), x));
}

static inline vf level_for(vf x, vf inverse) {
    return (vf)((vi)vf_nearest_fp4(vf_abs(x) * inverse) | ((vi)x & INT32_MIN));
}

static inline vf stepped(const struct format *format, vf stored, int steps) {
    return vf_clamp((vf)((vi)stored + steps * (1 << format->digits_at)), format->low, format->high);
}

static inline vf usual_scale(const struct format *format, const vf *x) {
    const int unit = 1 << format->digits_at;
    vf peak = vf_splat(0);
    for (size_t k = 0; k < format->block; k++)
        peak = vf_max(vf_abs(x[k]), peak);
    const vf wanted =
        vf_clamp(peak / format->usual_peak * format->global, format->low, format->high);
    return (vf)(((vi)wanted + unit / 2) & -unit);
}

/* Returns the stored scale with the least loss. Without `weights`, all columns count alike. The
 * sums are in units of the usual scale, so that none overflows. */
static inline vf search(const struct format *format, const vf *x, const float *weights) {
    const vf usual = usual_scale(format, x), per_usual = 1 / usual;
    vf places[RQ_MXFP4_BLOCK], best = usual, least = vf_splat(INFINITY);
    for (size_t k = 0; k < format->block; k++)
        places[k] = vf_abs(x[k]) * format->global * per_usual;
    for (int steps = format->first; steps <= format->last; steps++) {
        const vf stored = stepped(format, usual, steps);
        const vf ratio = stored * per_usual, inverse = 1 / ratio;
        vf sums[2] = {vf_splat(0), vf_splat(0)}; /* two, so that neither waits for the other */
        for (size_t k = 0; k < format->block; k++) {
            const vf miss = vf_fma(vf_nearest_fp4(places[k] * inverse), ratio, -places[k]);
            sums[k % 2] = vf_fma(miss * (weights ? weights[k] : 1.0f), miss, sums[k % 2]);
        }
        const vf loss = sums[0] + sums[1];
        best = vf_if_less(loss, least, stored, best);
        least = vf_min(loss, least);
    }
    return best;
}

static inline vi code_of_scale(const struct format *format, vf stored) {
    return (((vi)stored - (127 << 23)) >> format->digits_at) + format->code_of_one;
}

/* Rows hold whole blocks, so a band is one run of them. Lanes past its end repeat the last. */
static inline void fit(const rq_band *band, const float *values, rq_method method) {
    const struct format format = format_of(band);
    const size_t blocks = band->rows * band->cols / format.block;
    for (size_t first = 0; first < blocks; first += LANES) {
        const size_t count = rq_min(LANES, blocks - first);
        vf x[RQ_MXFP4_BLOCK];
        for (size_t k = 0; k < format.block; k += LANES) {
            for (size_t lane = 0; lane < LANES; lane++)
                x[k + lane] =
                    vf_load(values + (first + rq_min(lane, count - 1)) * format.block + k);
            vf_transpose(x + k);
        }
        uint8_t codes[LANES];
        const vf stored = method == RQ_RTN ? usual_scale(&format, x) : search(&format, x, NULL);
        vi_store_low_bytes(codes, code_of_scale(&format, stored));
        memcpy(rq_fp4_scale_codes(band, 0) + first, codes, count);
    }
}
