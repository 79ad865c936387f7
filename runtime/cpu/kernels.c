#include "runtime/cpu/kernels.h"

#include "runtime/host.h"

static void product(const rq_panels *panels, size_t panel, const rq_inputs *inputs, float *outputs,
                    size_t stride) {
    for (size_t lane = 0; lane < RQ_PANEL; lane++) {
        for (size_t i = 0; i < inputs->count; i++)
            outputs[i * stride + lane] = 0;
        for (size_t block = 0; block < panels->blocks; block++) {
            float weights[RQ_BLOCK];
            rq_panels_unpack_block(panels, panel * RQ_PANEL + lane, block, weights);
            for (size_t i = 0; i < inputs->count; i++) {
                const float *x = inputs->values + (i * inputs->stride + block) * RQ_BLOCK;
                float sum = 0;
#pragma omp simd reduction(+ : sum)
                for (size_t k = 0; k < RQ_BLOCK; k++)
                    sum += weights[k] * x[k];
                outputs[i * stride + lane] += sum;
            }
        }
    }
}

/* The product above takes its inputs as they are. */
static void round_nothing(const rq_inputs *input) {
    (void)input;
}

static void dequantize(const rq_panels *panels, size_t panel, size_t block, float *columns) {
    for (size_t lane = 0; lane < RQ_PANEL; lane++) {
        float weights[RQ_BLOCK];
        rq_panels_unpack_inner(panels, panel * RQ_PANEL + lane, block, weights);
        for (size_t k = 0; k < RQ_BLOCK; k++)
            columns[k * RQ_PANEL + lane] = weights[k];
    }
}

static void activate(rq_activation activation, float *to, const float *gates, const float *ups) {
    for (size_t k = 0; k < RQ_BLOCK; k++)
        to[k] = rq_activate(activation, gates[k]) * (ups ? ups[k] : 1);
}

static void cap(float *values, float limit, size_t blocks) {
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        values[i] = rq_capped(values[i], limit);
}

static float narrow(uint16_t *halves, const float *values, size_t blocks) {
    float peak = 0;
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        peak = fmaxf(peak, fabsf(values[i]));
    const float unit = rq_scale_for_f16(peak);
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        halves[i] = rq_float_to_f16(values[i] / unit);
    return unit;
}

static void add_scaled(float *values, const float *addends, const float *scales, size_t blocks) {
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        values[i] += addends[i] * scales[i % RQ_BLOCK];
}

static void scale(float *values, const float *factors, size_t blocks) {
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        values[i] *= factors[i];
}

static float exponentiate(float *scores, size_t blocks) {
    float largest = -INFINITY, total = 0;
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        largest = scores[i] > largest ? scores[i] : largest;
    for (size_t i = 0; i < blocks * RQ_BLOCK; i++)
        total += scores[i] = expf(scores[i] - largest);
    return total;
}

static void delta(const rq_delta_step *step, float *state, float *values) {
    for (size_t lane = 0; lane < RQ_PANEL; lane++) {
        float recalled = 0, result = 0;
        for (size_t i = 0; i < step->key_dim; i++)
            recalled += (state[i * RQ_PANEL + lane] *= step->decay) * step->key[i];
        const float change = step->strength * (values[lane] - recalled);
        for (size_t i = 0; i < step->key_dim; i++)
            result += (state[i * RQ_PANEL + lane] += step->key[i] * change) * step->query[i];
        values[lane] = result;
    }
}

const rq_cpu_kernels *rq_cpu_kernels_for(rq_isa isa) {
    static rq_product *const products[RQ_PANEL_KINDS] = {[0 ... RQ_PANEL_KINDS - 1] = product};
    static const rq_cpu_kernels reference = {
        .products = products,
        .round = round_nothing,
        .round_evenly = round_nothing,
        .dequantize = dequantize,
        .activate = activate,
        .cap = cap,
        .narrow = narrow,
        .add_scaled = add_scaled,
        .scale = scale,
        .exponentiate = exponentiate,
        .delta = delta,
    };
    static const rq_cpu_kernels *const variants[RQ_ISA_COUNT] =
        RQ_VARIANTS(&reference, &rq_cpu_kernels);
#ifdef RQ_BYTE_DOT_VARIANT
    extern const rq_cpu_kernels RQ_BYTE_DOT_VARIANT(rq_cpu_kernels);
    if (rq_isa_has_byte_dot(isa))
        return &RQ_BYTE_DOT_VARIANT(rq_cpu_kernels);
#endif
    return variants[isa];
}
