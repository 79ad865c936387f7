#include "quant/trellis/rotation.h"

#include "base/simd/unrolling.h"
#include "base/simd/vector.h"

_Static_assert(LANES *LANES <= RQ_SIMD_SPAN, "a span is whole squares");

/* Between vectors, for a constant count. */
INLINE void butterflies(vf *x, size_t count) {
#pragma GCC unroll 4
    for (size_t apart = 1; apart < count; apart *= 2)
        UNROLLED (i, count)
            if (!(i & apart)) {
                const vf low = x[i], high = x[i + apart];
                x[i] = low + high;
                x[i + apart] = low - high;
            }
}

/* The butterflies within a vector are between vectors once the square is transposed. */
static void transform_square(float *values) {
    vf x[LANES];
    memcpy(x, values, sizeof x);
    vf_transpose(x);
    butterflies(x, LANES);
    vf_transpose(x);
    butterflies(x, LANES);
    memcpy(values, x, sizeof x);
}

/* The stages from `apart` up to `count` times as far. */
INLINE void join(float *values, size_t span, size_t apart, size_t count) {
    for (size_t first = 0; first < span; first += count * apart)
        for (size_t k = first; k < first + apart; k += LANES) {
            vf x[4];
            for (size_t i = 0; i < count; i++)
                x[i] = vf_load(values + k + i * apart);
            butterflies(x, count);
            for (size_t i = 0; i < count; i++)
                vf_store(values + k + i * apart, x[i]);
        }
}

static void transform(float *values, size_t span, float factor) {
    size_t apart = (size_t)LANES * LANES;
    for (size_t first = 0; first < span; first += apart)
        transform_square(values + first);
    for (; 4 * apart <= span; apart *= 4)
        join(values, span, apart, 4);
    if (apart < span)
        join(values, span, apart, 2);
    for (size_t k = 0; k < span; k += LANES)
        vf_store(values + k, vf_load(values + k) * factor);
}

static void multiply(float *to, const float *row, const float *factors, size_t width) {
    size_t k = 0;
    for (; k + LANES <= width; k += LANES)
        vf_store(to + k, vf_load(row + k) * vf_load(factors + k));
    for (; k < width; k++)
        to[k] = row[k] * factors[k];
}

static void flip_signs(float *row, size_t first, size_t span) {
    static const uint32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (size_t k = first; k < first + span; k += LANES) {
        const vu cols = (vu)vi_load(counting) + (uint32_t)k;
        vf_store(row + k, (vf)((vu)vf_load(row + k) ^ RQ_SIGN_OF(cols)));
    }
}

const rq_rotation_kernels RQ_SIMD(rq_rotation_kernels) = {multiply, transform, flip_signs};
