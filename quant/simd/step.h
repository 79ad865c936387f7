/* Stores the codes of RQ_SIMD_STEP columns. AVX2 narrows four vectors together for about the cost
 * of one alone. */
#pragma once

#include "base/simd/vector.h"
#include "quant/codec.h"

enum { VECTORS = RQ_SIMD_STEP / LANES };

#if defined(__AVX2__) && !defined(__AVX512F__)
static inline __m256i narrowed(const vi codes[VECTORS]) {
    const __m256i front = _mm256_packus_epi32((__m256i)codes[0], (__m256i)codes[1]);
    const __m256i back = _mm256_packus_epi32((__m256i)codes[2], (__m256i)codes[3]);
    return _mm256_permutevar8x32_epi32(_mm256_packus_epi16(front, back),
                                       _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* For codes from 0 to 255. */
static inline void store_step_bytes(uint8_t *to, const vi codes[VECTORS]) {
    _mm256_storeu_si256((void *)to, narrowed(codes));
}

static inline void store_step_nibbles(uint8_t *to, const vi codes[VECTORS]) {
    const __m256i pairs = _mm256_maddubs_epi16(narrowed(codes), _mm256_set1_epi16(0x1001));
    _mm_storeu_si128((void *)to, _mm_packus_epi16(_mm256_castsi256_si128(pairs),
                                                  _mm256_extracti128_si256(pairs, 1)));
}
#else
static inline void store_step_bytes(uint8_t *to, const vi codes[VECTORS]) {
    for (size_t v = 0; v < VECTORS; v++)
        vi_store_low_bytes(to + v * LANES, codes[v]);
}

static inline void store_step_nibbles(uint8_t *to, const vi codes[VECTORS]) {
    for (size_t v = 0; v < VECTORS; v++)
        vi_store_nibbles(to + v * LANES / 2, codes[v]);
}
#endif
