/* Tensors made from others without reading them: how a reader undoes what its format did.
 *
 * Each function turns `*tensor` into the view, under the same name. The source's rows are at most
 * RQ_MAX_COLS wide. Only a stack and a transposition still have their sources' hashes checked. */
#pragma once

#include "formats/transposer.h"

/* Row r of each matrix becomes row `order[r]` of the source's, for r below `rows`. For a vector,
 * these are its elements. `order` must outlive the view. */
bool rq_view_rows(rq_tensor *tensor, const uint32_t *order, size_t rows, rq_arena *arena,
                  rq_error *error);

/* The same for consecutive rows. */
bool rq_view_slice(rq_tensor *tensor, size_t first, size_t rows, rq_arena *arena, rq_error *error);

/* Whether those two keep the encoding. They give f32 where they part rows that share a scale. */
bool rq_keeps_row_blocks(rq_encoding encoding, size_t first, const uint32_t *order, size_t rows);

/* Gives f32, with each value put through `change`, and column k taken from column `order[k]`.
 * Either may be NULL. */
bool rq_view_floats(rq_tensor *tensor, float (*change)(float), const uint32_t *order,
                    rq_arena *arena, rq_error *error);

/* A `change` that undoes the 1 that some formats fold into Qwen3.5's norms. */
static inline float rq_less_one(float value) {
    return value - 1;
}

/* Column k becomes column `order[k]`, in runs of `run`. Runs of whole GGUF blocks stay blocks. */
bool rq_view_columns(rq_tensor *tensor, const uint32_t *order, size_t run, rq_arena *arena,
                     rq_error *error);

/* Gives f32, times a tensor of one value or of one for each matrix. */
bool rq_view_scaled(rq_tensor *tensor, const rq_tensor *scales, rq_arena *arena, rq_error *error);

/* The same values in the same order. Codes become f32 unless the rows stay as they are. */
bool rq_view_reshaped(rq_tensor *tensor, const rq_shape *shape, rq_arena *arena, rq_error *error);

/* The same rows in another number of matrices. It keeps the encoding, unless rows share a scale. */
bool rq_view_restacked(rq_tensor *tensor, const rq_shape *shape, rq_arena *arena, rq_error *error);

/* Whether it is a matrix or a stack of real numbers, with neither side past RQ_MAX_COLS. */
bool rq_can_transpose(const rq_tensor *tensor);

/* Transposes each matrix. Codes become f32, unless this undoes an earlier transposition.
 * `*transposer` starts as NULL, and is shared by views that live in one arena. */
bool rq_view_transposed(rq_tensor *tensor, rq_transposer **transposer, rq_arena *arena,
                        rq_error *error);

/* Puts the rows of `below`, which is alike but for their number, after those of each matrix. */
bool rq_view_joined(rq_tensor *tensor, const rq_tensor *below, rq_arena *arena, rq_error *error);

/* Stacks matrices of one shape, which must outlive the view. `*tensor` gives only the name. */
bool rq_view_stack(rq_tensor *tensor, const rq_tensor *singles, size_t count, rq_arena *arena,
                   rq_error *error);

/* Not a view: a band in memory, which must outlive it, as a matrix under `like`'s name. */
rq_tensor rq_tensor_in_memory(const rq_tensor *like, const rq_band *band);

/* The same values in an encoding that they carry to, or in their own's twin. Reading fails where
 * one would change. */
bool rq_view_carried(rq_tensor *tensor, rq_encoding encoding, rq_arena *arena, rq_error *error);
