/* What nvcc gives a kernel, for a host compiler. The threads of a block are fibres, which change
 * places only at barriers and warp-wide operations. */
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "races.h"

extern "C" {
#include "base/half.h"
}

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

/* With the device's alignment, so that UBSan stops the accesses that a GPU would. */
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

/* Ends the process, for what would be undefined on a GPU. */
[[noreturn]] void fault(const char *what);

struct grid {
    dim3 blocks;
    unsigned threads;
    size_t shared_bytes;
    bool chained;
    std::function<void()> body;
};

void run_grid(const grid &launched);

/* Exactly as large as the launch asked for, and full of NaNs when a block starts. */
void *shared_memory();

/* Returns every lane's value, valid until the warp's next gather. */
const void *gather_bytes(const void *value, size_t size);

template <class T> const T *gather(const T &value) {
    return static_cast<const T *>(gather_bytes(&value, sizeof value));
}

/* Kernels never overlap here, so these check the rules that make overlap safe. */
void await_predecessor();
void check_awaited();

/* The destination holds NaNs from the start of a copy until its thread finishes it. */
void start_copy(uint4 *to, const uint4 *from);
void finish_copies();

constexpr size_t address_space = size_t{8} << 30;
extern char *const device_memory;

inline bool is_device_pointer(const void *pointer) {
    return uintptr_t(pointer) - uintptr_t(device_memory) < address_space;
}

bool is_pinned(const void *data, size_t bytes);
/* The bytes must lie within one allocation. */
void check_device_range(const void *data, size_t bytes);
void check_prefetch(const void *data, int bytes);

template <class T> const T *on_device(const T *pointer) {
    if (!is_device_pointer(pointer) && !is_pinned(pointer, sizeof(T)))
        fault("a kernel reads host memory that is not pinned");
    return pointer;
}

/* Returns the old value. Its own load and store must not count as plain ones. */
template <class T, class Change>
__attribute__((no_sanitize("thread"))) T update(T *target, Change change) {
    races::access(target, sizeof(T), races::updates_atomically);
    const T old = *target;
    *target = change(old);
    return old;
}

} // namespace emulator

void __syncthreads();

inline void __threadfence() {
    emulator::races::fence();
}

template <class T> T atomicAdd(T *target, T value) {
    return emulator::update(target, [=](T old) { return old + value; });
}

inline unsigned atomicMax(unsigned *target, unsigned value) {
    return emulator::update(target, [=](unsigned old) { return std::max(old, value); });
}

inline unsigned atomicInc(unsigned *target, unsigned limit) {
    return emulator::update(target, [=](unsigned old) { return old >= limit ? 0 : old + 1; });
}

using std::max, std::min;

inline float __uint_as_float(uint32_t bits) {
    return rq_bits_float(bits);
}

inline uint32_t __float_as_uint(float value) {
    return rq_float_bits(value);
}

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

inline float __fmul_rn(float x, float y) {
    return x * y;
}

/* Like the GPU's, it takes a divisor above 2^126 for infinite. */
inline float __fdividef(float x, float y) {
    return fabsf(y) > 0x1p126f ? x * 0 : x / y;
}
