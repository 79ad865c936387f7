/* Finds a checkpoint's tensors for the slots of a model. After a failure, binding does nothing
 * more, so that the lists of a layer's tensors read straight through. */
#pragma once

#include "runtime/weights.h"

typedef struct rq_binder {
    rq_weights *weights;
    const rq_checkpoint *checkpoint, *experts; /* without the second, no stack is bound */
    const rq_architecture *a;
    rq_arena *arena;
    rq_error *error;
    size_t layer;
    bool ok;
} rq_binder;

bool rq_has_module(const rq_binder *binder, rq_module module);
/* The same, unless rq_gguf_part has put this part and another in its place. */
bool rq_is_whole(const rq_binder *binder, rq_module whole, rq_module part);

/* Finds the slot's tensor, unless it has one, and checks its shape. */
void rq_bind(rq_binder *binder, rq_module module, const char *suffix, rq_shape shape, rq_slot slot);

void rq_bind_vector(rq_binder *binder, rq_module module, const char *suffix, size_t size,
                    const float **vector);
void rq_bind_gains(rq_binder *binder, rq_module module, size_t size, const float **gains);
void rq_bind_norm(rq_binder *binder, rq_module module, rq_norm *norm);
void rq_bind_matrix(rq_binder *binder, rq_module module, size_t rows, size_t cols,
                    const rq_matrix **matrix);
void rq_bind_linear(rq_binder *binder, rq_module module, size_t rows, size_t cols, bool biased,
                    rq_linear *linear);

/* From each of `groups` groups of `period` rows, the `count` that start at `first`. */
typedef struct rq_run {
    size_t first, count;
} rq_run;

/* Those of the first run from every group, then those of the next. The runs end with a zero count.
 */
rq_subset rq_select_runs(rq_binder *binder, size_t groups, size_t period, const rq_run *runs);

void rq_bind_layers(rq_binder *binder);
