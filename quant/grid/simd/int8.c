#include "quant/grid/int8.h"

#include "quant/grid/simd/scale.h"

enum { TRIALS = 1 + RQ_COUNT(rq_int8_trials) };

static void decode(const rq_band *band, rq_span span, float *values) {
    const int8_t *codes = rq_int8_codes(band, span.row);
    const uint16_t *scales = rq_int8_scales(band, span.row);
    for (size_t k = 0; k < span.end; scales++) {
        const vf scale = vf_splat_f16(*scales);
        for (const size_t end = rq_min(k + band->encoding.option, span.end); k < end; k += LANES)
            vf_store(values + k, vf_from_int(vi_load_i8(codes + k)) * scale);
    }
}

static vf fit_tile(const struct tile *tile, unsigned spared, rq_method method) {
    const vf low = tile->low, high = tile->high;
    const vf peak = vf_abs(vf_if_less(-low, high, high, low));
    vf scales[TRIALS] = {vf_storable_scale(peak / 127.0f, spared)};
    if (method == RQ_RTN)
        return scales[0];

    const vf sign = vf_if_less(-low, high, vf_splat(-1), vf_splat(1));
    for (size_t i = 1; i < TRIALS; i++)
        scales[i] = sign * vf_storable_scale(peak / rq_int8_trials[i - 1], spared);

    /* All trials share one pass, so that no sum waits for its own last step. */
    vf inverses[TRIALS], errors[TRIALS] = {0};
    for (size_t i = 0; i < TRIALS; i++)
        inverses[i] = vf_inverse(scales[i]);
    for (size_t k = 0; k < tile->size; k++)
        UNROLLED (i, TRIALS) {
            /* Storing a scale takes less than half a percent off it. */
            const float reach = 1.005f * (i ? rq_int8_trials[i - 1] : 127);
            const vf x = tile->x[k];
            const vf miss =
                vf_fma(vf_code_within(x * inverses[i], reach, -128, 127), -scales[i], x);
            errors[i] = vf_fma(miss, miss, errors[i]);
        }

    vf best = scales[0], least = errors[0];
    for (size_t i = 1; i < TRIALS; i++) {
        best = vf_if_less(errors[i], least, scales[i], best);
        least = vf_min(errors[i], least);
    }
    return best;
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t groups = rq_group_count(band);
    struct tile tile;
    for (size_t row = 0; row < band->rows; row += LANES)
        for (size_t group = 0; group < groups; group++) {
            load_tile(&tile, band, values, row, group);
            scatter_f16(&tile, rq_int8_scales(band, row) + group, groups,
                        fit_tile(&tile, rq_spared_digits(band), method));
        }
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    int8_t *codes = rq_int8_codes(band, span.row);
    const uint16_t *scales = rq_int8_scales(band, span.row);
    for (size_t k = 0; k < span.end; scales++) {
        const float inverse = rq_inverse(vf_splat_f16(*scales)[0]);
        for (const size_t end = rq_min(k + band->encoding.option, span.end); k < end; k += LANES)
            vi_store_low_bytes(codes + k,
                               vi_round(vf_clamp(vf_load(values + k) * inverse, -128, 127)));
    }
}

const rq_kernels RQ_SIMD(rq_int8) = {.decode = decode, .fit = fit, .round = round_span};
