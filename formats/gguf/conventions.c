#include "formats/gguf/conventions.h"

#include <math.h>

#include "formats/view.h"

double rq_gguf_yarn_gain(double factor) {
    return 1 + 0.1 * log(fmax(factor, 1));
}

static float plus_one(float x) {
    return x + 1;
}

static float negated_exp(float x) {
    return (float)-exp((double)x);
}

static float log_of_negated(float x) {
    return (float)log(-(double)x);
}

const rq_gguf_folding *rq_gguf_folding_of(unsigned changes) {
    static const rq_gguf_folding one = {plus_one, rq_less_one},
                                 rate = {negated_exp, log_of_negated};
    return changes & RQ_GGUF_PLUS_ONE ? &one : changes & RQ_GGUF_NEGATED_EXP ? &rate : NULL;
}

rq_gguf_sizes rq_gguf_sizes_of(const rq_architecture *a) {
    return (rq_gguf_sizes){a->heads,           a->kv_heads,          a->head_dim,
                           a->delta.key_heads, a->delta.value_heads, a->delta.value_dim,
                           a->latent.value_dim};
}

/* Element (i, j) of `rows` × `cols` runs of `run` places moves to (j, i). */
static void transpose(uint32_t *order, size_t first, size_t rows, size_t cols, size_t run) {
    for (size_t i = 0; i < rows * cols * run; i++) {
        const size_t row = i / run / cols, col = i / run % cols;
        order[first + i] = (uint32_t)(first + (col * rows + row) * run + i % run);
    }
}

bool rq_gguf_order(unsigned move, const rq_gguf_sizes *sizes, size_t count, uint32_t *order) {
    if (move & RQ_GGUF_PAIRS) {
        const size_t heads = move == RQ_GGUF_QUERY_PAIRS ? sizes->heads : sizes->kv_heads;
        if (!heads || count % (2 * heads))
            return false;
        for (size_t first = 0; first < count; first += count / heads)
            transpose(order, first, 2, count / heads / 2, 1);
        return true;
    }
    const size_t run = move == RQ_GGUF_VALUE_HEADS ? 1 : sizes->value_dim;
    const size_t moved = sizes->value_heads * run;
    if (!sizes->key_heads || sizes->value_heads % sizes->key_heads || !moved ||
        (move == RQ_GGUF_VALUE_ROWS ? moved > count : moved != count))
        return false;
    transpose(order, 0, 1, count - moved, 1);
    transpose(order, count - moved, sizes->key_heads, sizes->value_heads / sizes->key_heads, run);
    return true;
}
