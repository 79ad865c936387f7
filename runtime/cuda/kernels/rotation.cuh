/* quant/trellis/rotation.h, with the same bits, by all the threads of a block. The row may be in
 * shared memory or the block's own in global. `apply` begins and ends with a barrier. */
#pragma once

#include "runtime/cuda/kernels/common.cuh"

namespace rq {

struct rotation {
    int width, span;
    float factor;

    explicit rotation(size_t cols)
        : width(int(cols)), span(int(rq_rotation_span(cols))), factor(rq_rotation_factor(span)) {}

    /* The stages from `apart` up to `count` times as far. The very last also scales. */
    template <int threads, int count> RQ_DEVICE void join(float *values, int apart) const {
        for (int index = int(threadIdx.x); index < span / count; index += threads) {
            const int below = index & (apart - 1);
            float *first = values + (index - below) * count + below, x[count];
#pragma unroll
            for (int i = 0; i < count; i++)
                x[i] = first[i * apart];
#pragma unroll
            for (int distance = 1; distance < count; distance *= 2)
#pragma unroll
                for (int i = 0; i < count; i++)
                    if (!(i & distance)) {
                        const float low = x[i], high = x[i | distance];
                        x[i] = low + high;
                        x[i | distance] = low - high;
                    }
#pragma unroll
            for (int i = 0; i < count; i++)
                first[i * apart] = apart * count == span ? x[i] * factor : x[i];
        }
        __syncthreads();
    }

    template <int threads> RQ_DEVICE void transform(float *values) const {
        int apart = 1;
        for (; 8 * apart <= span; apart *= 8)
            join<threads, 8>(values, apart);
        if (4 * apart == span)
            join<threads, 4>(values, apart);
        else if (2 * apart == span)
            join<threads, 2>(values, apart);
    }

    template <int threads> RQ_DEVICE void flip_signs(float *row) const {
        for (uint32_t k = width - span + threadIdx.x; k < uint32_t(width); k += threads)
            row[k] = __uint_as_float(__float_as_uint(row[k]) ^ RQ_SIGN_OF(k));
        __syncthreads();
    }

    template <int threads> RQ_DEVICE void apply(float *row, bool forward = true) const {
        __syncthreads();
        const int turns = span < width ? 2 : 1;
#pragma unroll 1
        for (int turn = 0; turn < turns; turn++) {
            if (turn)
                flip_signs<threads>(row);
            transform<threads>(forward == (turn == 0) ? row : row + width - span);
        }
    }
};

/* Of the octet from `col`. */
RQ_DEVICE floats column_scales(const matrix &weights, int expert, int col) {
    const matrix::part &part = weights.parts[2];
    const auto *octets = reinterpret_cast<const uint4 *>(part.data + size_t(expert) * part.pitch);
    return unpack_octet<bf16>(load_constant(octets + col / octet));
}

} // namespace rq
