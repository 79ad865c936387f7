/* RMS normalization, for the back ends that run on the host. */
#pragma once

#include <math.h>
#include <stddef.h>

/* `to` may be `from`. */
static inline void rq_norm(float *to, const float *from, const float *weights, size_t size,
                           float epsilon) {
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < size; i++)
        squares += (double)from[i] * from[i];
    const float scale = 1 / sqrtf((float)(squares / (double)size) + epsilon);
    for (size_t i = 0; i < size; i++)
        to[i] = from[i] * scale * weights[i];
}
