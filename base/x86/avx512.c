/* Packing and products on AVX-512. `paired` says that a word is two bf16, and like the size of a
 * tile it is a constant wherever these functions are inlined. */
#include "base/simd/vector.h"
#include "base/x86/units.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (size_t i = 0; i < (count); i++)

enum { VECTORS = RQ_WOVEN_ROWS / LANES, TILE = REGISTERS * 3 / 4 / VECTORS };

/* From here on a matrix is taken as it lies in memory. What is past its edges reads as zeros. */
INLINE vf load_run(rq_dense stored, size_t row, size_t col) {
    if (row >= stored.rows || col >= stored.cols)
        return vf_splat(0);
    const float *from = stored.values + row * stored.stride + col;
    if (col + LANES <= stored.cols)
        return vf_load(from);
    return _mm512_maskz_loadu_ps((__mmask16)((1U << (stored.cols - col)) - 1), from);
}

/* Sixteen words that follow one another in a row. */
INLINE vf words_along(bool paired, rq_dense stored, size_t row, size_t word) {
    if (!paired)
        return load_run(stored, row, word);
    return (vf)_mm512_cvtne2ps_pbh(load_run(stored, row, 2 * word + LANES),
                                   load_run(stored, row, 2 * word));
}

/* One word of each of sixteen columns. */
INLINE vf words_across(bool paired, rq_dense stored, size_t word, size_t col) {
    if (!paired)
        return load_run(stored, word, col);
    const vi lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vi interleaving = lanes | (lanes + LANES) << 16;
    const __m512bh halves =
        _mm512_cvtne2ps_pbh(load_run(stored, 2 * word + 1, col), load_run(stored, 2 * word, col));
    return (vf)_mm512_permutexvar_epi16((__m512i)interleaving, (__m512i)halves);
}

/* Sixteen rows by sixteen words: a vector for each word if they are to be woven, or for each row.
 */
INLINE void load_square(bool paired, bool woven, rq_dense matrix, size_t row, size_t word,
                        vf square[LANES]) {
    if (matrix.transposed)
        for (size_t i = 0; i < LANES; i++)
            square[i] = words_across(paired, rq_transposed(matrix), word + i, row);
    else
        for (size_t i = 0; i < LANES; i++)
            square[i] = words_along(paired, matrix, row + i, word);
    if (matrix.transposed != woven)
        vf_transpose(square);
}

/* Squares go in the order of the source's memory. */
INLINE void pack(bool paired, bool woven, uint32_t *to, size_t pitch, rq_dense matrix) {
    const size_t words = rq_words_of(paired ? &rq_avx512_bf16 : &rq_avx512_f32, matrix.cols);
    const size_t rows = rq_round_up(matrix.rows, woven ? RQ_WOVEN_ROWS : LANES);
    for (size_t outer = 0; outer < (matrix.transposed ? words : rows); outer += LANES)
        for (size_t inner = 0; inner < (matrix.transposed ? rows : words); inner += LANES) {
            const size_t row = matrix.transposed ? inner : outer;
            const size_t word = matrix.transposed ? outer : inner, lane = row % RQ_WOVEN_ROWS;
            vf square[LANES];
            load_square(paired, woven, matrix, row, word, square);
            for (size_t i = 0; i < (woven ? LANES : rq_min(LANES, matrix.rows - row)); i++) {
                const size_t at = woven ? (row - lane) * words + (word + i) * RQ_WOVEN_ROWS + lane
                                        : (row + i) * pitch + word;
                vf_store((float *)to + at, square[i]);
            }
        }
}

INLINE vf add_products(bool paired, vf sums, vi weights, vi inputs) {
    return paired ? _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs)
                  : vf_fma((vf)weights, (vf)inputs, sums);
}

INLINE void multiply_tile(bool paired, size_t tile, const uint32_t *panel, size_t words,
                          const uint32_t *inputs, size_t pitch, float *outputs, size_t stride) {
    vf sums[TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, VECTORS)
            sums[t][v] = vf_splat(0);
    for (size_t word = 0; word < words; word++, panel += RQ_WOVEN_ROWS)
        UNROLLED (t, tile) {
            const vi input = vi_splat((int32_t)inputs[t * pitch + word]);
            UNROLLED (v, VECTORS)
                sums[t][v] = add_products(paired, sums[t][v], vi_load(panel + v * LANES), input);
        }
    UNROLLED (t, tile)
        UNROLLED (v, VECTORS)
            vf_store(outputs + t * stride + v * LANES, sums[t][v]);
}

INLINE void multiply(bool paired, const uint32_t *panel, size_t words, const uint32_t *inputs,
                     size_t pitch, size_t count, float *outputs, size_t stride) {
    for (; count >= TILE; count -= TILE, inputs += TILE * pitch, outputs += TILE * stride)
        multiply_tile(paired, TILE, panel, words, inputs, pitch, outputs, stride);
    for (; count >= 4; count -= 4, inputs += 4 * pitch, outputs += 4 * stride)
        multiply_tile(paired, 4, panel, words, inputs, pitch, outputs, stride);
    for (; count; count--, inputs += pitch, outputs += stride)
        multiply_tile(paired, 1, panel, words, inputs, pitch, outputs, stride);
}

#define UNITS(name, paired)                                                                  \
    static void line_up_##name(uint32_t *inputs, size_t pitch, rq_dense matrix) {            \
        pack(paired, false, inputs, pitch, matrix);                                          \
    }                                                                                        \
    static void weave_##name(uint32_t *panels, rq_dense matrix) {                            \
        pack(paired, true, panels, 0, matrix);                                               \
    }                                                                                        \
    static void multiply_##name(const uint32_t *panel, size_t words, const uint32_t *inputs, \
                                size_t pitch, size_t count, float *outputs, size_t stride) { \
        multiply(paired, panel, words, inputs, pitch, count, outputs, stride);               \
    }                                                                                        \
    const rq_units rq_avx512_##name = {1 + (paired), line_up_##name, weave_##name, multiply_##name}

UNITS(f32, false);
UNITS(bf16, true);
