#include "quant/stats.h"

#include "base/simd/vector.h"

static void add_squares(vd sums[2], vf x) {
    sums[0] = vd_fma(vd_low(x), vd_low(x), sums[0]);
    sums[1] = vd_fma(vd_high(x), vd_high(x), sums[1]);
}

void RQ_SIMD(rq_add_sums)(rq_row_sums *sums, const float *original, const float *decoded,
                          size_t count) {
    enum { VECTORS = RQ_SUM_LANES / LANES };
    vd signal[VECTORS][2], noise[VECTORS][2];
    memcpy(signal, sums->signal, sizeof signal);
    memcpy(noise, sums->noise, sizeof noise);
    vf largest = vf_splat(sums->max_abs_error);
    for (size_t k = 0; k < count; k += RQ_SUM_LANES)
        for (size_t i = 0; i < VECTORS; i++) {
            const vf value = vf_load(original + k + i * LANES);
            const vf miss = vf_abs(value - vf_load(decoded + k + i * LANES));
            add_squares(signal[i], value);
            add_squares(noise[i], miss);
            largest = vf_max(miss, largest);
        }
    memcpy(sums->signal, signal, sizeof signal);
    memcpy(sums->noise, noise, sizeof noise);
    sums->max_abs_error = vf_largest(largest);
}

void RQ_SIMD(rq_add_rough_sums)(rq_rough_sums *sums, const float *original, const float *decoded,
                                size_t count) {
    enum { VECTORS = RQ_ROUGH_LANES / LANES };
    vf signal[VECTORS], noise[VECTORS], largest[VECTORS];
    for (size_t i = 0; i < VECTORS; i++) {
        signal[i] = vf_load(sums->signal + i * LANES);
        noise[i] = vf_load(sums->noise + i * LANES);
        largest[i] = vf_splat(sums->max_abs_error);
    }
    for (size_t k = 0; k < count; k += RQ_ROUGH_LANES)
        for (size_t i = 0; i < VECTORS; i++) {
            const vf value = vf_load(original + k + i * LANES);
            const vf miss = vf_abs(value - vf_load(decoded + k + i * LANES));
            signal[i] = vf_fma(value, value, signal[i]);
            noise[i] = vf_fma(miss, miss, noise[i]);
            largest[i] = vf_max(miss, largest[i]);
        }
    for (size_t i = 0; i < VECTORS; i++) {
        vf_store(sums->signal + i * LANES, signal[i]);
        vf_store(sums->noise + i * LANES, noise[i]);
        largest[0] = vf_max(largest[i], largest[0]);
    }
    sums->max_abs_error = vf_largest(largest[0]);
}

uint32_t RQ_SIMD(rq_peak_bits)(const float *values, size_t count) {
    enum { VECTORS = 64 / LANES }; /* so that no maximum waits for its own last step */
    vi several[VECTORS] = {0}, peaks = vi_splat(0);
    size_t k = 0;
    for (; k + (size_t)VECTORS * LANES <= count; k += (size_t)VECTORS * LANES)
        for (size_t i = 0; i < VECTORS; i++)
            several[i] = vi_max(several[i], (vi)vf_abs(vf_load(values + k + i * LANES)));
    for (; k < count; k += LANES)
        peaks = vi_max(peaks, (vi)vf_abs(vf_load(values + k)));
    for (size_t i = 0; i < VECTORS; i++)
        peaks = vi_max(peaks, several[i]);
    int32_t peak = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        peak = peaks[lane] > peak ? peaks[lane] : peak;
    return (uint32_t)peak;
}
