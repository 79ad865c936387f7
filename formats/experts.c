#include "formats/experts.h"

#include <stdio.h>
#include <string.h>

#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "formats/view.h"

static const char *const projections[] = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"};
static const char *const numbered[] = {"w1.weight", "w3.weight", "w2.weight"};

struct stacking {
    rq_checkpoint *checkpoint;
    const char *experts;        /* what comes before an expert's number */
    const char *const *singles; /* what the projections are called in a single expert */
    bool *used;                 /* by tensor: it has gone into a stack */
    rq_tensor *stacks;
    size_t stack_count;
};

static const rq_tensor *sibling(const struct stacking *work, const char *name, int prefix,
                                const char *rest) {
    char full[2 * RQ_MAX_NAME_BYTES];
    snprintf(full, sizeof full, "%.*s%s", prefix, name, rest);
    return rq_checkpoint_find_logical(work->checkpoint, full);
}

static rq_tensor *add_stack(struct stacking *work, const rq_tensor *from, int prefix,
                            const char *projection, rq_error *error) {
    rq_tensor *stack = &work->stacks[work->stack_count++];
    *stack = *from;
    stack->name =
        rq_arena_printf(&work->checkpoint->arena, error, "%.*s%s", prefix, from->name, projection);
    work->used[from - work->checkpoint->tensors] = true;
    return stack->name ? stack : NULL;
}

static const rq_tensor *expert(const struct stacking *work, const rq_tensor *first, int prefix,
                               size_t number, const char *projection) {
    char rest[64];
    snprintf(rest, sizeof rest, "%zu.%s", number, projection);
    return sibling(work, first->name, prefix, rest);
}

/* `first` is the stored name of expert 0, or NULL. */
static bool record_singles(rq_tensor *stack, const char *first, const char *projection,
                           rq_arena *arena, rq_error *error) {
    if (!first)
        return true;
    const int prefix = (int)(strlen(first) - strlen(projection) - strlen("0."));
    stack->stored =
        (rq_stored){rq_arena_printf(arena, error, "%.*s*.%s", prefix, first, projection),
                    .share = RQ_BY_EXPERT};
    return stack->stored.name;
}

/* Experts of different shapes stay single. So do any after a gap, under their own names. */
static bool stack_singles(struct stacking *work, const rq_tensor *first, int prefix, size_t index,
                          rq_error *error) {
    const char *projection = work->singles[index];
    size_t count = 0;
    for (const rq_tensor *next; (next = expert(work, first, prefix, count, projection)); count++)
        if (next->shape.rank != 2 || !rq_shape_equal(&next->shape, &first->shape) ||
            !rq_encoding_is_real(next->encoding) || rq_tensor_cols(next) > RQ_MAX_COLS)
            return true;
    rq_arena *arena = &work->checkpoint->arena;
    rq_tensor *matrices = rq_arena_alloc(arena, count, sizeof *matrices, error);
    rq_tensor *stack = matrices ? add_stack(work, first, prefix, projections[index], error) : NULL;
    for (size_t i = 0; stack && i < count; i++) {
        const rq_tensor *single = expert(work, first, prefix, i, projection);
        matrices[i] = *single;
        work->used[single - work->checkpoint->tensors] = true;
        /* Only a converted directory has hashes, and its reader lists no stored names. */
        if (single->xxh3 && !rq_checkpoint_add_stored(work->checkpoint, single, error))
            return false;
    }
    return stack && rq_view_stack(stack, matrices, count, arena, error) &&
           record_singles(stack, first->stored.name, projection, arena, error);
}

/* Only [E, 2F, H] with the gate's rows first. Families that transpose the matrices, or alternate
 * gate and up rows and give them biases, keep their own names. */
static bool split_fused(struct stacking *work, const rq_tensor *fused, int prefix,
                        rq_error *error) {
    const rq_tensor *down = sibling(work, fused->name, prefix, "down_proj");
    if (!down)
        down = sibling(work, fused->name, prefix, "down_proj.weight");
    if (!down || down->shape.rank != 3 || work->used[down - work->checkpoint->tensors] ||
        sibling(work, fused->name, prefix, "gate_up_proj_bias"))
        return true;
    const uint64_t *dims = down->shape.dims;
    if (!rq_shape_equal(&fused->shape, &(rq_shape){3, {dims[0], 2 * dims[2], dims[1]}}))
        return true;
    for (size_t half = 0; half < 2; half++) {
        rq_tensor *stack = add_stack(work, fused, prefix, projections[half], error);
        if (!stack ||
            !rq_view_slice(stack, half * dims[2], dims[2], &work->checkpoint->arena, error))
            return false;
        stack->stored.share = half ? RQ_UP_HALF : RQ_GATE_HALF;
    }
    return add_stack(work, down, prefix, projections[2], error);
}

static bool stack_from(struct stacking *work, const rq_tensor *tensor, rq_error *error) {
    const char *rest = strstr(tensor->name, work->experts);
    if (!rest)
        return true;
    rest += strlen(work->experts);
    const int prefix = (int)(rest - tensor->name);
    if (strcmp(rest, "gate_up_proj") == 0 || strcmp(rest, "gate_up_proj.weight") == 0)
        return split_fused(work, tensor, prefix, error);
    for (size_t i = 0; rq_starts_with(rest, "0.") && i < RQ_COUNT(projections); i++)
        if (strcmp(rest + 2, work->singles[i]) == 0)
            return stack_singles(work, tensor, prefix, i, error);
    return true;
}

static bool stack_all(rq_checkpoint *checkpoint, const char *experts, const char *const *singles,
                      rq_error *error) {
    const size_t count = checkpoint->tensor_count;
    rq_arena arena = {0};
    struct stacking work = {checkpoint,
                            experts,
                            singles,
                            rq_arena_alloc(&arena, count, sizeof(bool), error),
                            rq_arena_alloc(&arena, 2 * count, sizeof(rq_tensor), error),
                            0};
    bool ok = work.used && work.stacks;
    for (size_t i = 0; ok && i < count; i++)
        ok = stack_from(&work, &checkpoint->tensors[i], error);
    if (ok && work.stack_count) {
        const rq_tensor *old = checkpoint->tensors;
        checkpoint->tensors = NULL;
        checkpoint->tensor_count = 0;
        for (size_t i = 0; ok && i < count; i++)
            ok = work.used[i] || rq_checkpoint_add(checkpoint, &old[i], error);
        for (size_t i = 0; ok && i < work.stack_count; i++)
            ok = rq_checkpoint_add(checkpoint, &work.stacks[i], error);
        ok = ok && rq_checkpoint_sort(checkpoint, error);
    }
    rq_arena_free(&arena);
    return ok;
}

bool rq_stack_experts(rq_checkpoint *checkpoint, rq_error *error) {
    return stack_all(checkpoint, RQ_EXPERTS, projections, error);
}

bool rq_stack_numbered_experts(rq_checkpoint *checkpoint, rq_error *error) {
    return stack_all(checkpoint, RQ_SPARSE_MOE_BLOCK "experts.", numbered, error);
}
