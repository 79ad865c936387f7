/* Our own kernels for large products, on the processor's widest units.
 *
 * They work on 32-bit words, each of which holds one f32, or two bf16 from neighbouring columns. A
 * panel is 32 rows of a matrix, woven as [words, 32], so that each lane sums its own row. */
#pragma once

#include "base/arith.h"
#include "base/dense.h"

enum { RQ_WOVEN_ROWS = 32, RQ_LINE_WORDS = 16 };

/* Writes the 32 products of a panel with input i to outputs + i * stride. The inputs lie `pitch`
 * words apart. An input's sums do not depend on its place among the others. */
typedef void rq_panel_product(const uint32_t *panel, size_t words, const uint32_t *inputs,
                              size_t pitch, size_t count, float *outputs, size_t stride);

typedef struct rq_units {
    size_t word_values;
    /* Both take a matrix of any stride and transposition, and pad its rows with zeros to
     * rq_words_of. The first makes them inputs, and the second whole panels, one after another. */
    void (*line_up)(uint32_t *inputs, size_t pitch, rq_dense matrix);
    void (*weave)(uint32_t *panels, rq_dense matrix);
    rq_panel_product *multiply;
} rq_units;

/* A row is whole cache lines. */
static inline size_t rq_words_of(const rq_units *units, size_t cols) {
    return rq_round_up(rq_ceil_div(cols, units->word_values), RQ_LINE_WORDS);
}

/* NULL where the processor lacks them, or REQUANT_ISA rules them out. The first are AVX-512's. The
 * second are AMX, or else AVX512-BF16; both round to nearest even and take subnormals for zero. */
const rq_units *rq_f32_units(void);
const rq_units *rq_bf16_units(void);
bool rq_has_amx(void);

/* result = scale · left · right, or with `add`, result += that. */
typedef struct rq_gemm_task {
    rq_dense result, left, right;
    float scale;
    bool add, lower; /* the second: it is symmetric, and only its lower triangle is written */
} rq_gemm_task;

/* On all threads, with the same bits on any number. It takes 0.6 MiB of each one's stack. */
void rq_units_gemm(const rq_units *units, rq_gemm_task task);
