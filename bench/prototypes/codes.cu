/* The codes of codes.c on a GPU, with inputs of a byte. The difference between a kernel for 32
 * words and one for 16 is what 128 weights cost. */
#include "runtime/cuda/kernels/streams.cuh"

enum code { multiplied, pairs, tables, grid };

template <code kind, int count>
__global__ void product(const uint4 *weights, const int4 *staged, int *out) {
    uint32_t words[count + 4];
#pragma unroll
    for (int i = 0; i <= count / 4; i++) {
        const uint4 four = weights[threadIdx.x * count + i];
        memcpy(words + 4 * i, &four, sizeof four);
    }
    constexpr int each = kind == multiplied ? 8 : kind == pairs ? 4 : 2; /* products for a word */
    int sum = 0;
#pragma unroll
    for (int n = 0; n < count * each; n++) {
        const int word = n / each, i = n % each;
        const int4 four = staged[n / 4];
        const int input = n % 4 == 0 ? four.x : n % 4 == 1 ? four.y : n % 4 == 2 ? four.z : four.w;
        const uint32_t window =
            __funnelshift_r(words[word], words[word + 1], 32 / each * i) & 0x3FFF;
        const uint32_t bytes = kind == tables ? rq::ring<4>::quad(words, word, i)
                               : kind == grid ? words[word] >> 4 * i & 0x0F0F0F0F
                                              : window * 0x83DCD12D;
        asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(input));
    }
    out[threadIdx.x] = sum;
}

#define BOTH(kind)                                                                  \
    template __global__ void product<kind, 16>(const uint4 *, const int4 *, int *); \
    template __global__ void product<kind, 32>(const uint4 *, const int4 *, int *)

BOTH(multiplied);
BOTH(pairs);
BOTH(tables);
BOTH(grid);
