#include "convert/calibration/ranges.h"

#include "quant/fp4/fp4.h"
#include "quant/stats.h"

/* The scales are floats, so room for other texts costs nothing until small values underflow. */
static const float headroom = 4;

void rq_ranges_add(rq_ranges *ranges, const float *inputs, size_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += fabsf(inputs[i]);
    ranges->input_peak = fmaxf(ranges->input_peak, rq_peak(inputs, count, rq_isa_best()));
    ranges->input_sum += sum;
    ranges->input_count += (double)count;
}

/* E4M3's normal numbers span less than 2¹⁵, so inputs with huge outliers get no headroom. */
float rq_input_global_scale(const rq_ranges *ranges) {
    const float peak = ranges->input_peak, mean = (float)(ranges->input_sum / ranges->input_count);
    const float scale = RQ_FP8_MAX * RQ_FP4_MAX / fmaxf(peak, fminf(headroom * peak, 1000 * mean));
    return isnormal(scale) ? scale : 1;
}

/* A power of two, which every dtype holds. */
float rq_cache_scale(const rq_ranges *ranges) {
    const float wanted = headroom / 2 * ranges->cache_peak / RQ_FP8_MAX;
    return isnormal(wanted) ? fmaxf(exp2f(ceilf(log2f(wanted))), RQ_F16_MIN_NORMAL) : 1;
}
