/* vector.h on AVX-512. */
#pragma once

#include <immintrin.h>

#ifdef __AVX512VNNI__
#define RQ_SIMD(name) name##_vnni
#else
#define RQ_SIMD(name) name##_avx512
#endif
#define RQ_SIMD_ISA RQ_ISA_AVX512
enum { LANES = 16, SHORT_LANES = 2 * LANES, REGISTERS = 32 };

typedef __m512 vf;
typedef __m512d vd; /* LANES / 2 doubles */
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef uint16_t vs __attribute__((vector_size(4 * LANES), may_alias)); /* SHORT_LANES of them */

/* clang-format off */
static inline vf vf_splat(float x) { return _mm512_set1_ps(x); }
static inline vf vf_load(const float *from) { return _mm512_loadu_ps(from); }
static inline void vf_store(float *to, vf x) { _mm512_storeu_ps(to, x); }
static inline vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
static inline vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); } /* a < b ? a : b */
static inline vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); } /* a > b ? a : b */
static inline vf vf_abs(vf x) { return _mm512_abs_ps(x); }
static inline vf vf_round(vf x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
static inline vf vf_ceil(vf x) { return _mm512_ceil_ps(x); }
static inline vf vf_from_int(vi x) { return _mm512_cvtepi32_ps((__m512i)x); }
static inline float vf_sum(vf x) { return _mm512_reduce_add_ps(x); }
static inline float vf_largest(vf x) { return _mm512_reduce_max_ps(x); }

static inline vi vi_splat(int32_t x) { return (vi)_mm512_set1_epi32(x); }
static inline vi vi_load(const void *from) { return (vi)_mm512_loadu_si512(from); }
static inline vi vi_round(vf x) { return (vi)_mm512_cvtps_epi32(x); }
static inline vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
static inline vi vi_load_i8(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
static inline vi vi_load_u8(const void *from) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
static inline vi vi_from_u16(vh x) { return (vi)_mm512_cvtepu16_epi32((__m256i)x); }
static inline void vi_store_shorts(void *to, vi x) { _mm256_storeu_si256(to, _mm512_cvtsepi32_epi16((__m512i)x)); } /* saturating */
static inline void vi_store_low_bytes(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }

static inline vh vh_load_i8(const void *from) { return (vh)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
static inline vf vf_widen(vh x) { return _mm512_cvtph_ps((__m256i)x); }
static inline vh vf_narrow(vf x) { return (vh)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

static inline vs vs_load_i8(const void *from) { return (vs)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
static inline vs vs_splat(uint16_t x) { return (vs)_mm512_set1_epi16((short)x); }
static inline vs vs_min(vs a, vs b) { return (vs)_mm512_min_epu16((__m512i)a, (__m512i)b); }
static inline vs vs_add_saturating(vs a, vs b) { return (vs)_mm512_adds_epu16((__m512i)a, (__m512i)b); }
static inline void vs_store_low_bytes(void *to, vs x) { _mm256_storeu_si256(to, _mm512_cvtepi16_epi8((__m512i)x)); }

static inline vd vd_low(vf x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
static inline vd vd_high(vf x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
static inline vd vd_fma(vd a, vd b, vd c) { return _mm512_fmadd_pd(a, b, c); }
/* clang-format on */

static inline vf vf_load_bf16(const void *from) {
    return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

/* a < b ? then : otherwise */
static inline vf vf_if_less(vf a, vf b, vf then, vf otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

/* Bit i is set where lane i is below zero. */
static inline unsigned vf_negative_lanes(vf x) {
    return _mm512_cmp_ps_mask(x, vf_splat(0), _CMP_LT_OQ);
}

static inline vf vf_negate_lanes(vf x, unsigned lanes) {
    return _mm512_mask_xor_ps(x, (__mmask16)lanes, x, vf_splat(-0.0f));
}

/* Even lanes are the low nibbles. */
static inline vi vi_load_nibbles(const void *from) {
    const __m128i bytes = _mm_loadl_epi64(from);
    return (vi)_mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, _mm_srli_epi16(bytes, 4))) & 15;
}

static inline void vi_store_nibbles(void *to, vi x) {
    _mm_storel_epi64(to, _mm512_cvtepi64_epi8((__m512i)x | _mm512_srli_epi64((__m512i)x, 28)));
}

/* For indices from 0 to 15. */
static inline vf vf_look_up(const float table[16], vi index) {
    return _mm512_permutexvar_ps((__m512i)index, vf_load(table));
}

/* Replaces each code, which is below 16, with its entry. */
static inline void look_up_16_bytes(int8_t *codes, const int8_t table[16]) {
    const __m128i indices = _mm_loadu_si128((const void *)codes);
    _mm_storeu_si128((void *)codes,
                     _mm_shuffle_epi8(_mm_loadu_si128((const void *)table), indices));
}

/* The same for each byte of a vector. */
static inline vi vi_look_up_bytes(vi codes, const int8_t table[16]) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                   (__m512i)codes);
}

/* In each of these, a lane of `sums` gains four products of bytes: of codes with signed inputs.
 *
 *   vi_dot_u4   codes below 16, at most 8 times from zero; vi_finish_u4 then gives the sums
 *   vi_dot_u6   codes below 128
 *   vi_dot_i8   signed codes, each of which counts as DOT_I8_BIAS more than it is */
#ifdef __AVX512VNNI__
static inline vi vi_dot_u6(vi sums, vi codes, vi inputs) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}

static inline vi vi_dot_u4(vi sums, vi codes, vi inputs) {
    return vi_dot_u6(sums, codes, inputs);
}

static inline vi vi_finish_u4(vi sums) {
    return sums;
}

enum { DOT_I8_BIAS = 128 };
static inline vi vi_dot_i8(vi sums, vi codes, vi inputs) {
    return vi_dot_u6(sums, codes ^ (int32_t)0x80808080, inputs);
}
#else
static inline vi vi_dot_u4(vi sums, vi codes, vi inputs) {
    return (vi)_mm512_add_epi16((__m512i)sums,
                                _mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs));
}

static inline vi vi_finish_u4(vi sums) {
    return (vi)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

static inline vi vi_dot_u6(vi sums, vi codes, vi inputs) {
    return sums + vi_finish_u4((vi)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs));
}

enum { DOT_I8_BIAS = 0 };
static inline vi vi_dot_i8(vi sums, vi codes, vi inputs) {
    const __m512i signed_inputs =
        _mm512_mask_sub_epi8((__m512i)inputs, _mm512_movepi8_mask((__m512i)codes),
                             _mm512_setzero_si512(), (__m512i)inputs);
    return vi_dot_u6(sums, (vi)_mm512_abs_epi8((__m512i)codes), (vi)signed_inputs);
}
#endif

/* A lane of `sums` gains two products of signed 16-bit integers. NEON has no such instruction. */
#define HAS_DOT_I16
#ifdef __AVX512VNNI__
enum { DOT_I16_ADDS = 1 }; /* whether the addition is part of the same instruction */
static inline vi vi_dot_i16(vi sums, vi a, vi b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
#else
enum { DOT_I16_ADDS = 0 };
static inline vi vi_dot_i16(vi sums, vi a, vi b) {
    return sums + (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#endif

static inline void vf_transpose(vf rows[LANES]) {
    vf pairs[LANES], quads[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    }
    for (int i = 0; i < LANES; i += 4)
        for (int j = 0; j < 2; j++) {
            quads[i + 2 * j] = _mm512_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
            quads[i + 2 * j + 1] = _mm512_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xEE);
        }
    for (int j = 0; j < 4; j++) {
        const vf top_even = _mm512_shuffle_f32x4(quads[j], quads[j + 4], 0x88);
        const vf top_odd = _mm512_shuffle_f32x4(quads[j], quads[j + 4], 0xDD);
        const vf bottom_even = _mm512_shuffle_f32x4(quads[j + 8], quads[j + 12], 0x88);
        const vf bottom_odd = _mm512_shuffle_f32x4(quads[j + 8], quads[j + 12], 0xDD);
        rows[j] = _mm512_shuffle_f32x4(top_even, bottom_even, 0x88);
        rows[j + 4] = _mm512_shuffle_f32x4(top_odd, bottom_odd, 0x88);
        rows[j + 8] = _mm512_shuffle_f32x4(top_even, bottom_even, 0xDD);
        rows[j + 12] = _mm512_shuffle_f32x4(top_odd, bottom_odd, 0xDD);
    }
}
