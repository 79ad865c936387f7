/* Inline PTX and intrinsics, each with the plain twin that the tests' emulator runs instead. */
#pragma once

#include <type_traits>

#include "runtime/cuda/kernels/kernels.h"

#define RQ_DEVICE __device__ __forceinline__

namespace rq {

constexpr int warp_size = 32;

/* The block's dynamic shared memory. */
template <class T> RQ_DEVICE T *shared_memory() {
#ifdef __CUDACC__
    extern __shared__ uint4 shared_bytes[];
    return reinterpret_cast<T *>(shared_bytes);
#else
    return static_cast<T *>(emulator::shared_memory());
#endif
}

/* The value of the lane whose number differs in the bits of `mask`. All 32 lanes must call. */
template <class T> RQ_DEVICE T shuffle_xor(T value, int mask) {
#ifdef __CUDACC__
    return __shfl_xor_sync(~0u, value, mask);
#else
    return emulator::gather(value)[(threadIdx.x % warp_size) ^ mask];
#endif
}

/* The value of one lane. The compiler then knows that all lanes agree, if they ask for the same. */
template <class T> RQ_DEVICE T shuffle(T value, int lane) {
#ifdef __CUDACC__
    return __shfl_sync(~0u, value, lane);
#else
    return emulator::gather(value)[lane];
#endif
}

/* Lets the next kernel start, if it was launched chained. */
RQ_DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Until this returns, a chained kernel may read only what no kernel writes. */
RQ_DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#elif !defined __CUDACC__
    emulator::await_predecessor();
#endif
}

/* Starts moving whole 16-byte units into L2. It pays only in a chained kernel. */
RQ_DEVICE void prefetch([[maybe_unused]] const void *data, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(data)),
                 "r"(bytes));
#elif !defined __CUDACC__
    emulator::check_prefetch(data, bytes);
#endif
}

/* The same for the sector that holds one address, on every chip. */
RQ_DEVICE void prefetch_sector(const void *data) {
#ifdef __CUDACC__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(data)));
#else
    emulator::check_device_range(data, 1);
#endif
}

/* Has the loads above it issued before the work below, which would otherwise wait for the first of
 * them before it starts the last. All 32 lanes must call. */
RQ_DEVICE void issue_loads() {
#ifdef __CUDACC__
    __syncwarp();
#endif
}

/* For data that is read once a token: it is the first to leave the caches. */
template <class T> RQ_DEVICE T load_streaming(const T *data) {
#ifdef __CUDACC__
    return __ldcs(data);
#else
    return *emulator::on_device(data);
#endif
}

template <class T> RQ_DEVICE T load_constant(const T *data) {
#ifdef __CUDACC__
    return __ldg(data);
#else
    return *emulator::on_device(data);
#endif
}

/* For what the previous kernel wrote. It bypasses L1, and cannot move above await_predecessor. */
template <class T> RQ_DEVICE T load_fresh(const T *data) {
#ifdef __CUDACC__
    return __ldcg(data);
#else
    emulator::check_awaited();
    return *emulator::on_device(data);
#endif
}

/* Byte i of the result is the byte of (low, high) that nibble i of `selector` numbers, 0 to 7. With
 * 8 added to that number, it is eight copies of that byte's sign. */
RQ_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t picked = 0;
#ifdef __CUDACC__
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
#else
    const uint64_t bytes = uint64_t{high} << 32 | low;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        const auto byte = int8_t(bytes >> (selector & 7) * 8);
        picked |= uint32_t{uint8_t(selector & 8 ? byte >> 7 : byte)} << 8 * i;
    }
#endif
    return picked;
}

/* Each bit of the result is bit 4a + 2b + c of the table. It is one instruction, which the compiler
 * would part in several where it knows some of the bits. */
template <unsigned table> RQ_DEVICE uint32_t combine_bits(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t combined = 0;
#ifdef __CUDACC__
    asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(combined) : "r"(a), "r"(b), "r"(c), "n"(table));
#else
    for (unsigned i = 0; i < 8; i++)
        if (table >> i & 1)
            combined |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
#endif
    return combined;
}

/* Adds the products of four signed bytes with four signed 16-bit numbers. */
RQ_DEVICE int dot_quad(uint32_t bytes, uint32_t first_pair, uint32_t second_pair, int sum) {
#ifdef __CUDACC__
    return __dp2a_hi(int(second_pair), int(bytes), __dp2a_lo(int(first_pair), int(bytes), sum));
#else
    return sum + int8_t(bytes) * int16_t(first_pair) +
           int8_t(bytes >> 8) * int16_t(first_pair >> 16) +
           int8_t(bytes >> 16) * int16_t(second_pair) +
           int8_t(bytes >> 24) * int16_t(second_pair >> 16);
#endif
}

/* The same for unsigned bytes. */
RQ_DEVICE int dot_unsigned_quad(uint32_t bytes, uint32_t first_pair, uint32_t second_pair,
                                int sum) {
#ifdef __CUDACC__
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(first_pair), "r"(bytes));
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(second_pair), "r"(bytes));
    return sum;
#else
    return sum + uint8_t(bytes) * int16_t(first_pair) +
           uint8_t(bytes >> 8) * int16_t(first_pair >> 16) +
           uint8_t(bytes >> 16) * int16_t(second_pair) +
           uint8_t(bytes >> 24) * int16_t(second_pair >> 16);
#endif
}

/* One instruction, since results too small to be normal become zero. */
RQ_DEVICE float fast_exp2(float x) {
#ifdef __CUDACC__
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
#else
    return x < -126 ? 0 : exp2f(x);
#endif
}

/* The low or the high 16-bit float of a word. */
template <class T> RQ_DEVICE float unpack(uint32_t pair, int half);

template <> RQ_DEVICE float unpack<f16>(uint32_t pair, int half) {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(pair >> 16 * half)));
    return value;
#else
    return rq_f16_to_float(uint16_t(pair >> 16 * half));
#endif
}

template <> RQ_DEVICE float unpack<bf16>(uint32_t pair, int half) {
    return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
}

/* Rounds to nearest even. */
template <class T> RQ_DEVICE uint32_t pack(float low, float high);

template <> RQ_DEVICE uint32_t pack<f16>(float low, float high) {
#ifdef __CUDACC__
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return uint32_t{rq_float_to_f16(high)} << 16 | rq_float_to_f16(low);
#endif
}

template <> RQ_DEVICE uint32_t pack<bf16>(float low, float high) {
#ifdef __CUDACC__
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return uint32_t{rq_float_to_bf16(high)} << 16 | rq_float_to_bf16(low);
#endif
}

/* Byte i of a word, as an E4M3 float. Before sm_89, the twin is also what the GPU runs. */
RQ_DEVICE float unpack_e4m3(uint32_t word, int i) {
#if __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(word >> i / 2 * 16)));
    return unpack<f16>(pair, i % 2);
#else
    /* One place lower, the seven bits of a magnitude are an f16 of 1/256 of its value. Only the
     * NaN code carries when 1 is added, and that carry fills the f16's exponent. */
    const uint32_t codes = (i % 2 ? word : word << 8) & 0xFF00FF00;
    const uint32_t magnitudes = codes & 0x7F007F00,
                   carries = (magnitudes + 0x01000100) & 0x80008000;
    return 256 * unpack<f16>((codes & 0x80008000) | (magnitudes | carries) >> 1, i / 2);
#endif
}

/* Copies 16 bytes to shared memory in the background, until finish_copies. */
RQ_DEVICE void start_copy(void *to, const void *from) {
#ifdef __CUDACC__
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
        "l"(__cvta_generic_to_global(from))
        : "memory");
#else
    emulator::start_copy(static_cast<uint4 *>(to), static_cast<const uint4 *>(from));
#endif
}

/* Waits for this thread's copies. Other threads see them after a barrier. */
RQ_DEVICE void finish_copies() {
#ifdef __CUDACC__
    asm volatile("cp.async.wait_all;" ::: "memory");
#else
    emulator::finish_copies();
#endif
}

/* Loads four 8 × 8 tiles from shared memory. Lane 8t + r points at row r of tile t, and lane
 * 4r + c receives columns 2c and 2c + 1 of row r of each tile, or of its transpose. */
template <bool transposed> RQ_DEVICE void load_tiles(const void *row, uint32_t (&tiles)[4]) {
#ifdef __CUDACC__
    const auto address = uint32_t(__cvta_generic_to_shared(row));
    if constexpr (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                     : "r"(address)
                     : "memory");
#else
    const uint4 *rows = emulator::gather(*static_cast<const uint4 *>(row));
    const unsigned r = threadIdx.x % warp_size / 4, c = threadIdx.x % 4 * 2;
    for (unsigned t = 0; t < 4; t++) {
        uint16_t tile[8][8];
        memcpy(tile, rows + 8 * t, sizeof tile);
        tiles[t] = transposed ? uint32_t{tile[c + 1][r]} << 16 | tile[c][r]
                              : uint32_t{tile[r][c + 1]} << 16 | tile[r][c];
    }
#endif
}

/* sums[16, 8] += a[16, 16] · b[8, 16]ᵀ on the tensor cores. A word holds what load_tiles gives:
 * `a` has its tiles in column order, `b` has two side by side, and `sums` two above each other. */
template <class T = f16>
RQ_DEVICE void multiply_tiles(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float (&sums)[4]) {
#ifdef __CUDACC__
    if constexpr (std::is_same_v<T, f16>)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    else
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    struct share {
        float a[2][4], b[4];
    } mine;
    for (int k = 0; k < 4; k++) {
        mine.a[0][k] = unpack<T>(a[k / 2 * 2], k % 2);
        mine.a[1][k] = unpack<T>(a[k / 2 * 2 + 1], k % 2);
        mine.b[k] = unpack<T>(k < 2 ? b0 : b1, k % 2);
    }
    const share *lanes = emulator::gather(mine);
    const unsigned row = threadIdx.x % warp_size / 4, col = threadIdx.x % 4 * 2;
    for (unsigned i = 0; i < 4; i++)
        for (unsigned c = 0; c < 4; c++)
            for (unsigned k = 0; k < 4; k++)
                sums[i] += lanes[4 * row + c].a[i / 2][k] * lanes[4 * (col + i % 2) + c].b[k];
#endif
}

} // namespace rq
