/* vector.h on AVX2. avx512.h says what each operation does. */
#pragma once

#include <immintrin.h>

#define RQ_SIMD(name) name##_avx2
#define RQ_SIMD_ISA RQ_ISA_AVX2
enum { LANES = 8, SHORT_LANES = 2 * LANES, REGISTERS = 16 };

typedef __m256 vf;
typedef __m256d vd;
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef uint16_t vs __attribute__((vector_size(4 * LANES), may_alias));

/* clang-format off */
static inline vf vf_splat(float x) { return _mm256_set1_ps(x); }
static inline vf vf_load(const float *from) { return _mm256_loadu_ps(from); }
static inline void vf_store(float *to, vf x) { _mm256_storeu_ps(to, x); }
static inline vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
static inline vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
static inline vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
static inline vf vf_abs(vf x) { return _mm256_andnot_ps(vf_splat(-0.0f), x); }
static inline vf vf_round(vf x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
static inline vf vf_ceil(vf x) { return _mm256_ceil_ps(x); }
static inline vf vf_from_int(vi x) { return _mm256_cvtepi32_ps((__m256i)x); }

static inline vi vi_splat(int32_t x) { return (vi)_mm256_set1_epi32(x); }
static inline vi vi_load(const void *from) { return (vi)_mm256_loadu_si256(from); }
static inline vi vi_round(vf x) { return (vi)_mm256_cvtps_epi32(x); }
static inline vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
static inline vi vi_load_i8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
static inline vi vi_load_u8(const void *from) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
static inline vi vi_from_u16(vh x) { return (vi)_mm256_cvtepu16_epi32((__m128i)x); }

static inline vh vh_load_i8(const void *from) { return (vh)_mm_cvtepi8_epi16(_mm_loadl_epi64(from)); }
static inline vf vf_widen(vh x) { return _mm256_cvtph_ps((__m128i)x); }
static inline vh vf_narrow(vf x) { return (vh)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

static inline vs vs_load_i8(const void *from) { return (vs)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
static inline vs vs_splat(uint16_t x) { return (vs)_mm256_set1_epi16((short)x); }
static inline vs vs_min(vs a, vs b) { return (vs)_mm256_min_epu16((__m256i)a, (__m256i)b); }
static inline vs vs_add_saturating(vs a, vs b) { return (vs)_mm256_adds_epu16((__m256i)a, (__m256i)b); }

static inline vd vd_low(vf x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
static inline vd vd_high(vf x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
static inline vd vd_fma(vd a, vd b, vd c) { return _mm256_fmadd_pd(a, b, c); }
/* clang-format on */

static inline float vf_sum(vf x) {
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_permute_ps(x, 0x4E);
    return x[0] + x[1];
}

static inline float vf_largest(vf x) {
    x = vf_max(x, _mm256_permute2f128_ps(x, x, 1));
    x = vf_max(x, _mm256_permute_ps(x, 0x4E));
    return vf_max(x, _mm256_permute_ps(x, 0xB1))[0];
}

static inline vf vf_load_bf16(const void *from) {
    return (vf)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

static inline vf vf_if_less(vf a, vf b, vf then, vf otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

static inline unsigned vf_negative_lanes(vf x) {
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(x, vf_splat(0), _CMP_LT_OQ));
}

static inline vf vf_negate_lanes(vf x, unsigned lanes) {
    const __m256i to_top = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
    const vi signs = (vi)_mm256_sllv_epi32(_mm256_set1_epi32((int)lanes), to_top) & INT32_MIN;
    return (vf)((vi)x ^ signs);
}

static inline __m128i low_bytes(vi x) {
    const __m256i picked = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    return _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
}

static inline void vi_store_low_bytes(void *to, vi x) {
    _mm_storel_epi64(to, low_bytes(x));
}

static inline void vs_store_low_bytes(void *to, vs x) {
    const __m256i low = (__m256i)(x & 0xFF);
    _mm_storeu_si128(
        to, _mm_packus_epi16(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

static inline vi vi_load_nibbles(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vi_splat(word) >> (vi){0, 4, 8, 12, 16, 20, 24, 28}) & 15;
}

static inline void vi_store_nibbles(void *to, vi x) {
    const __m128i pairs = _mm_maddubs_epi16(low_bytes(x), _mm_set1_epi16(0x1001));
    const int32_t word = _mm_cvtsi128_si32(_mm_packus_epi16(pairs, pairs));
    memcpy(to, &word, sizeof word);
}

static inline vf vf_look_up(const float table[16], vi index) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vf_load(table), (__m256i)index),
                            _mm256_permutevar8x32_ps(vf_load(table + 8), (__m256i)index),
                            (vf)_mm256_slli_epi32((__m256i)index, 28));
}

static inline void look_up_16_bytes(int8_t *codes, const int8_t table[16]) {
    const __m128i indices = _mm_loadu_si128((const void *)codes);
    _mm_storeu_si128((void *)codes,
                     _mm_shuffle_epi8(_mm_loadu_si128((const void *)table), indices));
}

static inline vi vi_look_up_bytes(vi codes, const int8_t table[16]) {
    return (vi)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
}

static inline vi vi_dot_u4(vi sums, vi codes, vi inputs) {
    return (vi)_mm256_add_epi16((__m256i)sums,
                                _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
}

static inline vi vi_finish_u4(vi sums) {
    return (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

static inline vi vi_dot_u6(vi sums, vi codes, vi inputs) {
    return sums + vi_finish_u4((vi)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
}

/* A biased code could saturate the 16-bit pairs, so its sign moves to the input instead. */
enum { DOT_I8_BIAS = 0 };
static inline vi vi_dot_i8(vi sums, vi codes, vi inputs) {
    return vi_dot_u6(sums, (vi)_mm256_abs_epi8((__m256i)codes),
                     (vi)_mm256_sign_epi8((__m256i)inputs, (__m256i)codes));
}

#define HAS_DOT_I16
enum { DOT_I16_ADDS = 0 };
static inline vi vi_dot_i16(vi sums, vi a, vi b) {
    return sums + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

static inline void vi_store_shorts(void *to, vi x) {
    _mm_storeu_si128(to, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                         _mm256_extracti128_si256((__m256i)x, 1)));
}

static inline void vf_transpose(vf rows[LANES]) {
    vf quads[LANES];
    for (int i = 0; i < LANES; i += 4) {
        const vf low[2] = {_mm256_unpacklo_ps(rows[i], rows[i + 1]),
                           _mm256_unpacklo_ps(rows[i + 2], rows[i + 3])};
        const vf high[2] = {_mm256_unpackhi_ps(rows[i], rows[i + 1]),
                            _mm256_unpackhi_ps(rows[i + 2], rows[i + 3])};
        quads[i] = _mm256_shuffle_ps(low[0], low[1], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
        quads[i + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
    }
    for (int j = 0; j < 4; j++) {
        rows[j] = _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x20);
        rows[j + 4] = _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x31);
    }
}
