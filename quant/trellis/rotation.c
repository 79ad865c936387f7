#include "quant/trellis/rotation.h"

#include "base/half.h"

static void multiply(float *to, const float *row, const float *factors, size_t width) {
    for (size_t k = 0; k < width; k++)
        to[k] = row[k] * factors[k];
}

static void transform(float *values, size_t span, float factor) {
    for (size_t apart = 1; apart < span; apart *= 2)
        for (size_t first = 0; first < span; first += 2 * apart)
            for (size_t k = first; k < first + apart; k++) {
                const float low = values[k], high = values[k + apart];
                values[k] = low + high;
                values[k + apart] = low - high;
            }
    for (size_t k = 0; k < span; k++)
        values[k] *= factor;
}

static void flip_signs(float *row, size_t first, size_t span) {
    for (size_t k = first; k < first + span; k++)
        row[k] = rq_bits_float(rq_float_bits(row[k]) ^ RQ_SIGN_OF((uint32_t)k));
}

static const rq_rotation_kernels *kernels_for(size_t span, rq_isa isa) {
    static const rq_rotation_kernels reference = {multiply, transform, flip_signs};
    static const rq_rotation_kernels *const variants[RQ_ISA_COUNT] =
        RQ_VARIANTS(&reference, &rq_rotation_kernels);
    return variants[span < RQ_SIMD_SPAN ? RQ_ISA_SCALAR : isa];
}

void rq_rotate(float *to, const float *row, const float *factors, size_t width, rq_isa isa) {
    const size_t span = rq_rotation_span(width);
    const rq_rotation_kernels *kernels = kernels_for(span, isa);
    kernels->multiply(to, row, factors, width);
    kernels->transform(to, span, rq_rotation_factor(span));
    if (span == width)
        return;
    kernels->flip_signs(to, width - span, span);
    kernels->transform(to + width - span, span, rq_rotation_factor(span));
}

void rq_unrotate(float *row, size_t width, rq_isa isa) {
    const size_t span = rq_rotation_span(width);
    const rq_rotation_kernels *kernels = kernels_for(span, isa);
    if (span < width) {
        kernels->transform(row + width - span, span, rq_rotation_factor(span));
        kernels->flip_signs(row, width - span, span);
    }
    kernels->transform(row, span, rq_rotation_factor(span));
}
