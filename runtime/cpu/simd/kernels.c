#include <math.h>

#include "runtime/cpu/simd/products.h"

/* 2^n · e^r with |r| ≤ ln 2 / 2, to 3e-7. What would soon be subnormal, and slow, becomes zero. */
static inline vf vf_exp(vf x) {
    const vf least = vf_splat(-60), bounded = vf_min(vf_splat(88), vf_max(least, x));
    const vf n = vf_round(bounded * (float)M_LOG2E);
    const vf r = vf_fma(n, vf_splat(2.12194440e-4f), vf_fma(n, vf_splat(-0.693359375f), bounded));
    static const float taylor[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    vf series = vf_splat(1 / 720.0f);
    for (size_t i = 0; i < sizeof taylor / sizeof *taylor; i++)
        series = vf_fma(series, r, vf_splat(taylor[i]));
    const vf power = (vf)(((vi_round(n) + 127) & 0xFF) << 23);
    return vf_if_less(x, least, vf_splat(0), series * power);
}

/* Since 1 + tanh(y) is 2 * sigmoid(2y), both activations are x times a sigmoid. */
static void activate(rq_activation activation, float *to, const float *gates, const float *ups) {
    for (size_t k = 0; k < RQ_BLOCK; k += LANES) {
        const vf x = vf_load(gates + k);
        vf y = x;
        if (activation == RQ_GELU_TANH)
            y = 2 * RQ_GELU_SLOPE * (x + RQ_GELU_CUBIC * x * x * x);
        y = x / (1 + vf_exp(-y));
        if (ups)
            y *= vf_load(ups + k);
        vf_store(to + k, y);
    }
}

static void cap(float *values, float limit, size_t blocks) {
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES) {
        const vf x = vf_load(values + i), growth = vf_exp(x * (2 / limit));
        /* 0 * x keeps an overflow from passing as a number. */
        vf_store(values + i, limit * ((growth - 1) / (growth + 1)) + 0 * x);
    }
}

static float narrow(uint16_t *halves, const float *values, size_t blocks) {
    vf peaks = vf_splat(0);
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(values + i)));
    const float unit = rq_scale_for_f16(vf_largest(peaks)), inverse = 1 / unit;
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES)
        vf_store_f16(halves + i, vf_load(values + i) * inverse);
    return unit;
}

static void add_scaled(float *values, const float *addends, const float *scales, size_t blocks) {
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES)
        vf_store(values + i,
                 vf_fma(vf_load(addends + i), vf_load(scales + i % RQ_BLOCK), vf_load(values + i)));
}

static void scale(float *values, const float *factors, size_t blocks) {
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES)
        vf_store(values + i, vf_load(values + i) * vf_load(factors + i));
}

static float exponentiate(float *scores, size_t blocks) {
    vf peaks = vf_splat(-INFINITY), sums = vf_splat(0);
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES)
        peaks = vf_max(peaks, vf_load(scores + i));
    const float largest = vf_largest(peaks);
    for (size_t i = 0; i < blocks * RQ_BLOCK; i += LANES) {
        const vf weights = vf_exp(vf_load(scores + i) - largest);
        vf_store(scores + i, weights);
        sums += weights;
    }
    return vf_sum(sums);
}

/* The result is linear in the update, so one pass over the old state gives both of its sums. */
static void delta(const rq_delta_step *step, float *state, float *values) {
    enum { VECTORS = RQ_PANEL / LANES };
    vf recalled[VECTORS] = {0}, results[VECTORS] = {0}, changes[VECTORS];
    float overlap = 0;
    for (size_t i = 0; i < step->key_dim; i++) {
        overlap += step->key[i] * step->query[i];
        for (size_t v = 0; v < VECTORS; v++) {
            const vf old = vf_load(state + i * RQ_PANEL + v * LANES);
            recalled[v] = vf_fma(old, vf_splat(step->key[i]), recalled[v]);
            results[v] = vf_fma(old, vf_splat(step->query[i]), results[v]);
        }
    }
    for (size_t v = 0; v < VECTORS; v++) {
        changes[v] = step->strength * (vf_load(values + v * LANES) - step->decay * recalled[v]);
        vf_store(values + v * LANES, step->decay * results[v] + overlap * changes[v]);
    }
    for (size_t i = 0; i < step->key_dim; i++)
        for (size_t v = 0; v < VECTORS; v++) {
            float *at = state + i * RQ_PANEL + v * LANES;
            vf_store(at, vf_fma(changes[v], vf_splat(step->key[i]), vf_load(at) * step->decay));
        }
}

const rq_cpu_kernels RQ_SIMD(rq_cpu_kernels) = {
    .products = RQ_SIMD(rq_products),
    .round = RQ_SIMD(rq_round_input),
    .round_evenly = RQ_SIMD(rq_round_evenly),
    .dequantize = RQ_SIMD(rq_dequantize_block),
    .add_outliers_rests = RQ_SIMD(rq_add_outliers_rests),
#ifdef HAS_DOT_I16
    .round_to_shorts = RQ_SIMD(rq_round_to_shorts),
    .multiply_shorts = RQ_SIMD(rq_multiply_shorts),
#endif
    .activate = activate,
    .cap = cap,
    .narrow = narrow,
    .add_scaled = add_scaled,
    .scale = scale,
    .exponentiate = exponentiate,
    .delta = delta,
    .rounds = true,
};
