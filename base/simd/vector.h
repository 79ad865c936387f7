/* The few vector operations that our kernels are written in, so that one source serves every
 * instruction set. `vf` and `vi` hold LANES floats and 32-bit integers; `vf` takes + - * and /.
 * Loads and stores need no alignment. Each operation rounds exactly as its scalar form does. */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(RQ_ONE_LANE)
#include "base/simd/scalar.h"
#elif defined(__AVX512F__)
#include "base/simd/avx512.h"
#elif defined(__AVX2__)
#include "base/simd/avx2.h"
#elif defined(__aarch64__)
#include "base/simd/neon.h"
#else
#error "the files in a simd/ folder need an instruction set's flags"
#endif

typedef uint32_t vu __attribute__((vector_size(sizeof(vi))));

/* AVX-512 has one instruction for each of these, which GCC does not find. */
static inline vu vu_xor3(vu a, vu b, vu c) {
#if defined(__AVX512F__) && !defined(RQ_ONE_LANE)
    return (vu)_mm512_ternarylogic_epi32((__m512i)a, (__m512i)b, (__m512i)c, 0x96);
#else
    return a ^ b ^ c;
#endif
}

/* The bits of `set` where the mask has a one, and elsewhere those of `clear`. */
static inline vu vu_select(uint32_t mask, vu set, vu clear) {
#if defined(__AVX512F__) && !defined(RQ_ONE_LANE)
    return (vu)_mm512_ternarylogic_epi32((__m512i)set, (__m512i)clear, _mm512_set1_epi32((int)mask),
                                         0xE4);
#else
    return (set & mask) | (clear & ~mask);
#endif
}

/* NaN becomes `low`. */
static inline vf vf_clamp(vf x, float low, float high) {
    return vf_min(vf_max(x, vf_splat(low)), vf_splat(high));
}

static inline vf vf_round_to_f16(vf x) {
    return vf_widen(vf_narrow(x));
}

static inline vf vf_load_f16(const void *from) {
    vh halves;
    memcpy(&halves, from, sizeof halves);
    return vf_widen(halves);
}

static inline void vf_store_f16(void *to, vf x) {
    const vh halves = vf_narrow(x);
    memcpy(to, &halves, sizeof halves);
}

/* E4M3 is f16 with one exponent bit less, so moving its bits gives its value over 256. The two
 * NaN codes come out as numbers. */
static inline vf vf_load_fp8_over_256(const void *from) {
    return vf_widen((vh_load_i8(from) << 7) & 0xBFFF);
}
