/* What a conversion will write: each tensor's encoding and file. */
#pragma once

#include "base/observer.h"
#include "convert/choice.h"
#include "formats/checkpoint.h"
#include "formats/directory/manifest.h"

/* Where one of the plan's tensors comes from. */
typedef struct rq_origin {
    const rq_tensor *tensor;
    bool kept;            /* no value may change */
    uint64_t fingerprint; /* converting fills it in */
    float peak;           /* likewise: see peaks.h */
    size_t index; /* among the source's tensors, of which `tensor` may be one as it is stored */
} rq_origin;

/* A file, and the run of the plan's tensors that it holds. */
typedef struct rq_planned_file {
    const char *name;
    long layer; /* -1 for the globals, which come last, as the head does */
    rq_listed_tensor *tensors;
    rq_origin *origins; /* of each */
    size_t count;
} rq_planned_file;

typedef struct rq_plan {
    const rq_checkpoint *source;
    const rq_recipe *recipe;
    const rq_choice *choices; /* by the source's tensors */
    /* To calibrate, the caller sets the text, and perhaps a GPU for the passes and sums. */
    const struct rq_corpus *corpus;
    const struct rq_backend *gpu;
    const struct rq_own_text *own_text; /* NULL, or the part of the text that the model wrote */
    /* Or the caller sets this, to weigh the columns as the scales are fitted. */
    const struct rq_imatrix *imatrix;

    bool needs_input_ranges, needs_cache_ranges; /* from calibration: see ranges.h */

    rq_listed_tensor *tensors; /* converting fills in their hashes and statistics */
    rq_origin *origins;
    size_t tensor_count;
    rq_planned_file *files;
    size_t file_count;
} rq_plan;

bool rq_plan_make(rq_plan *plan, const rq_checkpoint *source, const rq_recipe *recipe,
                  const rq_observer *observer, rq_arena *arena, rq_error *error);

/* The converted model as its headers will describe it. Its matrices cannot be read, and it is not
 * to be closed. */
bool rq_plan_outline(const rq_plan *plan, rq_checkpoint *outline, rq_arena *arena, rq_error *error);

static inline uint64_t rq_planned_bytes(const rq_plan *plan, const rq_listed_tensor *tensor) {
    return rq_bytes_in(plan->recipe->target.format, tensor->encoding, &tensor->shape);
}

uint64_t rq_planned_file_bytes(const rq_planned_file *file);
uint64_t rq_plan_bytes(const rq_plan *plan);
uint64_t rq_plan_parameters(const rq_plan *plan);
double rq_plan_bits_per_weight(const rq_plan *plan);
