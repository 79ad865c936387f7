/* Where a plan's tensors go in another engine's files. The export lays those out, from headers
 * alone, and the plan only chooses the encodings of the items that may have another. */
#pragma once

#include "convert/export/plan.h"
#include "convert/plan.h"
#include "formats/gguf/imatrix.h"
#include "formats/gguf/record.h"

typedef struct rq_layout {
    /* The caller sets the source, the side files, the shards' size, the observer and the arena. It
     * then holds every tensor as `keep` would have it. */
    rq_export_plan kept;
    bool is_calibrated; /* the caller sets this too */

    /* Gives the items and the files of one plan. */
    bool (*apply)(const struct rq_layout *layout, const rq_plan *plan, rq_export_plan *files,
                  rq_arena *arena, rq_error *error);

    /* What a GGUF's record will say. These count towards the size, so they are set before a budget.
     */
    rq_gguf_recipe recipe;
    const rq_imatrix *imatrix;
} rq_layout;

/* Each tells `target` what the files can hold, and how to measure them. The layout must not move.
 * The second is for compressed-tensors and MLX. */
bool rq_gguf_layout_open(rq_layout *layout, rq_target *target, rq_error *error);
bool rq_folder_layout_open(rq_layout *layout, rq_target *target, rq_error *error);

/* The first item of `files` that holds one of the source's tensors. */
static inline rq_item *rq_holder_of(const rq_export_plan *files, const rq_tensor *tensor) {
    return &files->items[files->holders[tensor - files->source->tensors]];
}
