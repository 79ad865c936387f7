#include "runtime/rounding.h"

#include "quant/fp4/fp4.h"
#include "quant/stats.h"

/* compressed-tensors takes a peak's power of two up from 1.75 on, and divides it by 4. */
static float mxfp4_scale(float peak) {
    return fmaxf(rq_bits_float((rq_float_bits(peak) + (1U << 21)) & 0x7F800000) / 4, 0x1p-126f);
}

static float scale_for(const rq_rounding *rounding, size_t matrix, float peak) {
    const float *stored = rounding->scales ? &rounding->scales[matrix] : NULL;
    switch (rounding->inputs) {
    case RQ_NVFP4_INPUTS:
        return stored ? rq_nearest_fp8(peak / RQ_FP4_MAX * *stored) / *stored : 0;
    case RQ_MXFP4_INPUTS:
        return mxfp4_scale(peak);
    default:
        return stored ? *stored : peak / (rounding->inputs == RQ_FP8_INPUTS ? RQ_FP8_MAX : 127.5f);
    }
}

static void round_group(const rq_rounding *rounding, float scale, float *to, const float *from,
                        size_t count) {
    const float divisor = scale > 0 ? scale : 1;
    for (size_t k = 0; k < count; k++) {
        const float place = from[k] / divisor;
        const float level = rounding->inputs == RQ_INT8_INPUTS ? rq_nearest_code(place, -128, 127)
                            : rounding->inputs == RQ_FP8_INPUTS
                                ? rq_nearest_fp8(place)
                                : copysignf(rq_nearest_fp4(fabsf(place)), place);
        to[k] = isnan(place) ? place : level * scale;
    }
}

void rq_round_inputs(const rq_rounding *rounding, size_t matrix, float *to, const float *from,
                     size_t count) {
    for (size_t first = 0; first < count; first += rounding->group) {
        const size_t size = rq_min(rounding->group, count - first);
        const float scale = scale_for(rounding, matrix, rq_peak(from + first, size, rq_isa_best()));
        round_group(rounding, scale, to + first, from + first, size);
    }
}

void rq_round_for_cache(const rq_rounding *rounding, float *values, size_t count) {
    if (rounding && rounding->cache_scale > 0)
        round_group(&(rq_rounding){.inputs = RQ_FP8_INPUTS}, rounding->cache_scale, values, values,
                    count);
}
