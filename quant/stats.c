#include "quant/stats.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/half.h"

static void add_sums(rq_row_sums *sums, const float *original, const float *decoded, size_t count) {
    for (size_t k = 0; k < count; k++) {
        const float miss = fabsf(original[k] - decoded[k]);
        /* In f64 the squares are exact, and neither overflow nor vanish. */
        sums->signal[k % RQ_SUM_LANES] += (double)original[k] * original[k];
        sums->noise[k % RQ_SUM_LANES] += (double)miss * miss;
        sums->max_abs_error = miss > sums->max_abs_error ? miss : sums->max_abs_error;
    }
}

void rq_measure(rq_stats *stats, const float *original, const float *decoded, size_t rows,
                size_t cols, rq_isa isa) {
    static rq_sums_kernel *const variants[RQ_ISA_COUNT] = RQ_VARIANTS(add_sums, rq_add_sums);
    const size_t whole = cols - cols % RQ_SUM_LANES;
    for (size_t row = 0; row < rows; row++, original += cols, decoded += cols) {
        rq_row_sums sums = {0};
        variants[isa](&sums, original, decoded, whole);
        add_sums(&sums, original + whole, decoded + whole, cols - whole);
        for (size_t half = RQ_SUM_LANES / 2; half; half /= 2)
            for (size_t lane = 0; lane < half; lane++) {
                sums.signal[lane] += sums.signal[lane + half];
                sums.noise[lane] += sums.noise[lane + half];
            }
        rq_stats_add(stats, &(rq_stats){sums.signal[0], sums.noise[0], sums.max_abs_error});
    }
}

static void add_rough_sums(rq_rough_sums *sums, const float *original, const float *decoded,
                           size_t count) {
    for (size_t k = 0; k < count; k++) {
        const size_t lane = k % RQ_ROUGH_LANES;
        const float miss = fabsf(original[k] - decoded[k]);
        sums->signal[lane] = fmaf(original[k], original[k], sums->signal[lane]);
        sums->noise[lane] = fmaf(miss, miss, sums->noise[lane]);
        sums->max_abs_error = miss > sums->max_abs_error ? miss : sums->max_abs_error;
    }
}

/* Whether a sum of squares in f32 has neither overflowed nor lost a term that counts. */
static bool is_in_range(double sum) {
    return isfinite(sum) && sum > 0x1p-80;
}

void rq_measure_roughly(rq_stats *stats, const float *original, const float *decoded, size_t count,
                        rq_isa isa) {
    static rq_rough_kernel *const variants[RQ_ISA_COUNT] =
        RQ_VARIANTS(add_rough_sums, rq_add_rough_sums);
    const size_t whole = count - count % RQ_ROUGH_LANES;
    rq_rough_sums sums = {0};
    variants[isa](&sums, original, decoded, whole);
    add_rough_sums(&sums, original + whole, decoded + whole, count - whole);
    rq_stats found = {.max_abs_error = sums.max_abs_error};
    for (size_t lane = 0; lane < RQ_ROUGH_LANES; lane++) {
        found.signal += sums.signal[lane];
        found.noise += sums.noise[lane];
    }
    const bool is_exact = found.noise == 0 && found.max_abs_error == 0;
    if (is_in_range(found.signal) && (is_exact || is_in_range(found.noise)))
        rq_stats_add(stats, &found);
    else
        rq_measure(stats, original, decoded, 1, count, isa);
}

void rq_stats_add(rq_stats *stats, const rq_stats *more) {
    stats->signal += more->signal;
    stats->noise += more->noise;
    stats->max_abs_error = fmaxf(stats->max_abs_error, more->max_abs_error);
}

double rq_sqnr_db(const rq_stats *stats) {
    if (!isfinite(stats->noise))
        return NAN;
    if (stats->noise == 0)
        return INFINITY;
    /* Adding zero turns −0 into 0. */
    return round(1000 * log10(stats->signal / stats->noise)) / 100 + 0.0;
}

double rq_max_abs_error(const rq_stats *stats) {
    char digits[16];
    snprintf(digits, sizeof digits, "%.6g", stats->max_abs_error);
    return isfinite(stats->noise) ? strtod(digits, NULL) : NAN;
}

double rq_relative_error(const float *source, const float *stream, size_t tokens, size_t size,
                         size_t stride) {
    const rq_isa isa = rq_isa_best();
    double sum = 0;
    for (size_t t = 0; t < tokens; t++) {
        rq_stats stats = {0};
        rq_measure(&stats, source + t * stride, stream + t * stride, 1, size, isa);
        sum += stats.signal ? stats.noise / stats.signal : stats.noise != 0;
    }
    return sum;
}

/* Magnitudes order as their bits do, with NaN above infinity. */
static uint32_t peak_bits(const float *values, size_t count) {
    size_t peak = 0;
    for (size_t k = 0; k < count; k++)
        peak = rq_max(peak, rq_float_bits(fabsf(values[k])));
    return (uint32_t)peak;
}

float rq_peak(const float *values, size_t count, rq_isa isa) {
    static rq_peak_kernel *const variants[RQ_ISA_COUNT] = RQ_VARIANTS(peak_bits, rq_peak_bits);
    const size_t whole = count - count % RQ_SUM_LANES;
    return rq_bits_float(
        (uint32_t)rq_max(variants[isa](values, whole), peak_bits(values + whole, count - whole)));
}
