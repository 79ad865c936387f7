/* Rounding an input to bytes for the integer products, with its outliers set apart. */
#include <math.h>

#include "runtime/cpu/simd/products.h"

/* An outlier is over this many times the mean magnitude of the rest: 13 deviations of a Gaussian.
 * SmolLM2-135M then has one in 25 blocks, and the KL that rounding adds falls by 60%. */
static const float outlier_ratio = 16;

/* The magnitudes up to a limit. */
struct bulk {
    float mean, peak;
    size_t left_out;
};

static struct bulk bulk_within(float limit, const float *values, size_t blocks) {
    const vf zero = vf_splat(0), bound = vf_splat(limit);
    vf sums = zero, peaks = zero, counts = zero;
    for (size_t b = 0; b < blocks; b++, values += RQ_BLOCK) {
        vf sum = zero, peak = zero, count = zero;
        for (size_t k = 0; k < RQ_BLOCK; k += LANES) {
            const vf size = vf_abs(vf_load(values + k)), kept = vf_if_less(bound, size, zero, size);
            sum += kept;
            peak = vf_max(peak, kept);
            count += vf_if_less(bound, size, vf_splat(1), zero);
        }
        sums += sum;
        peaks = vf_max(peaks, peak);
        counts += count;
    }
    return (struct bulk){vf_sum(sums) / (float)(blocks * RQ_BLOCK), vf_largest(peaks),
                         (size_t)vf_sum(counts)};
}

/* Large outliers raise the mean and so hide smaller ones. Hence the limit comes down in steps, for
 * as long as it falls far and the list has room. Where a value is not finite, there is no limit. */
static float find_limit(const float *values, size_t blocks) {
    float limit = INFINITY;
    for (struct bulk bulk = bulk_within(limit, values, blocks);;) {
        const float lower = outlier_ratio * bulk.mean;
        if (!(lower < bulk.peak && lower < limit / 2))
            return limit;
        bulk = bulk_within(lower, values, blocks);
        if (bulk.left_out >= blocks * RQ_OUTLIERS_A_BLOCK)
            return limit;
        limit = lower;
    }
}

static inline float peak_of(const float *block) {
    vf peaks = vf_splat(0);
    for (size_t k = 0; k < RQ_BLOCK; k += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(block + k)));
    return vf_largest(peaks);
}

static inline void round_block(rq_rounded *rounded, const float *block, float peak) {
    const float inverse = peak > 1e-36f ? 127 / peak : 0;
    vf sums[2] = {0};
    for (size_t k = 0; k < RQ_BLOCK; k += LANES) {
        const vf codes = vf_round(vf_load(block + k) * inverse);
        vi_store_low_bytes(rounded->codes + k, vi_round(codes));
        sums[k / (RQ_BLOCK / 2)] += codes;
    }
    const float first = vf_sum(sums[0]), second = vf_sum(sums[1]), sum = first + second;
    rounded->scale = isnan(sum) ? NAN : peak / 127;
    rounded->sum = sum * rounded->scale;
    rounded->half_sums[0] = first * rounded->scale;
    rounded->half_sums[1] = second * rounded->scale;
    rounded->bias = isnan(sum) ? 0 : -DOT_I8_BIAS * (int32_t)sum;
}

/* Copies the block at `column` without its outliers, and returns the new end of their list. */
static rq_outlier *set_apart(float *rest, rq_outlier *list, const float *values, size_t column,
                             float limit) {
    for (size_t k = 0; k < RQ_BLOCK; k += LANES) {
        const vf x = vf_load(values + column + k);
        vf_store(rest + k, vf_if_less(vf_splat(limit), vf_abs(x), vf_splat(0), x));
        for (unsigned lanes = vf_negative_lanes(limit - vf_abs(x)); lanes; lanes &= lanes - 1) {
            const size_t at = column + k + (size_t)__builtin_ctz(lanes);
            *list++ = (rq_outlier){(uint32_t)at, values[at]};
        }
    }
    return list;
}

void RQ_SIMD(rq_round_input)(const rq_inputs *input) {
    const float limit = find_limit(input->values, input->stride);
    rq_outlier *list = input->outliers;
    for (size_t b = 0; b < input->stride; b++) {
        const float *block = input->values + b * RQ_BLOCK;
        float rest[RQ_BLOCK], peak = peak_of(block);
        if (peak > limit) {
            list = set_apart(rest, list, input->values, b * RQ_BLOCK, limit);
            peak = peak_of(block = rest);
        }
        round_block(&input->rounded[b], block, peak);
    }
    list->value = 0;
}

void RQ_SIMD(rq_round_evenly)(const rq_inputs *input) {
    for (size_t b = 0; b < input->stride; b++) {
        const float *block = input->values + b * RQ_BLOCK;
        round_block(&input->rounded[b], block, peak_of(block));
    }
}
