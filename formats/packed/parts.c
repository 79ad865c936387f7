#include "formats/packed/parts.h"

#include <stdio.h>
#include <string.h>

#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "quant/float/fp8.h"

bool rq_parts_named(rq_parts *parts, const char *ending) {
    if (!rq_ends_with(parts->codes->name, ending))
        return false;
    parts->stem = (int)(strlen(parts->codes->name) - strlen(ending));
    return true;
}

const rq_tensor *rq_parts_find(const rq_parts *parts, const char *ending) {
    char name[2 * RQ_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%.*s%s", parts->stem, parts->codes->name, ending);
    return rq_checkpoint_find_logical(&parts->stored, name);
}

const rq_tensor *rq_parts_need(const rq_parts *parts, const char *ending) {
    const rq_tensor *part = rq_parts_find(parts, ending), *codes = parts->codes;
    if (!part)
        rq_fail(parts->error, "%s: %s is quantized, but %.*s%s is missing", rq_tensor_path(codes),
                codes->name, parts->stem, codes->name, ending);
    return part;
}

static rq_label describe(const rq_tensor *part) {
    rq_label label;
    snprintf(label.text, sizeof label.text, "%s %.170s", rq_dtype_name(rq_dtype_of(part)),
             rq_shape_label(&part->shape).text);
    return label;
}

bool rq_parts_misfit(const rq_parts *parts, const rq_tensor *part) {
    if (part == parts->codes)
        return rq_fail(parts->error, "%s: %s (%s) does not fit the settings of its quantization",
                       rq_tensor_path(part), part->name, describe(part).text);
    return rq_fail(parts->error,
                   "%s: %s (%s) does not fit %s (%s) and the settings of its quantization",
                   rq_tensor_path(part), part->name, describe(part).text, parts->codes->name,
                   describe(parts->codes).text);
}

bool rq_parts_expect(const rq_parts *parts, const rq_tensor *part, rq_dtype dtype,
                     const rq_shape *shape) {
    return (rq_dtype_of(part) == dtype && rq_shape_equal(&part->shape, shape)) ||
           rq_parts_misfit(parts, part);
}

bool rq_parts_shape(const rq_parts *parts, rq_packing *packing, const rq_shape *shape) {
    const rq_tensor *codes = parts->codes;
    packing->shape = *shape;
    if (shape->rank < 2 || shape->rank > 3 || !rq_shape_count(shape))
        return rq_fail(parts->error, "%s: %s is quantized, but %s is no matrix or stack of them",
                       rq_tensor_path(codes), codes->name, rq_shape_label(shape).text);
    return rq_packing_cols(packing) <= RQ_MAX_COLS ||
           rq_fail(parts->error, "%s: %s: its rows are past the limit of %d values",
                   rq_tensor_path(codes), codes->name, RQ_MAX_COLS);
}

rq_shape rq_parts_matrices(const rq_packing *packing, size_t rows, size_t cols) {
    rq_shape shape = packing->shape;
    shape.dims[shape.rank - 2] = rows;
    shape.dims[shape.rank - 1] = cols;
    return shape;
}

size_t rq_side_of(const rq_sides *named, size_t length, size_t count) {
    if (count == 1 || count == length)
        return length / count;
    for (size_t i = 0; i < named->count; i++)
        if (rq_ceil_div(length, named->sides[i]) == count)
            return named->sides[i];
    if (named->count || !count)
        return 0;
    if (rq_ceil_div(length, RQ_FP8_BLOCK) == count)
        return RQ_FP8_BLOCK;
    return length % count ? 0 : length / count;
}

/* The scales' shape as [matrices,] rows of blocks, blocks in a row. Writers drop axes of 1, or
 * leave one in after each of the two. */
static rq_shape grid_of(const rq_packing *packing) {
    rq_shape grid = packing->scales->shape;
    const int rank = packing->shape.rank;
    if (rq_shape_count(&grid) == 1)
        return rq_parts_matrices(packing, 1, 1);
    if (grid.rank == rank + 2 && grid.dims[rank - 1] == 1 && grid.dims[rank + 1] == 1) {
        grid.dims[rank - 1] = grid.dims[rank];
        grid.rank = rank;
    }
    if (grid.rank == rank - 2)
        grid.dims[grid.rank++] = 1;
    if (grid.rank == rank - 1 &&
        (grid.dims[rank - 2] == 1 || grid.dims[rank - 2] == rq_packing_rows(packing)))
        grid.dims[grid.rank++] = 1;
    return grid;
}

bool rq_parts_fit_blocks(const rq_parts *parts, rq_packing *packing) {
    const rq_dtype dtype = rq_dtype_of(packing->scales);
    const rq_shape grid = grid_of(packing);
    const int rank = packing->shape.rank;
    const size_t height = grid.dims[rank - 2], width = grid.dims[rank - 1];
    const rq_shape expected = rq_parts_matrices(packing, height, width);
    packing->scale_type = dtype == RQ_U8 ? RQ_F8_E8M0 : dtype;
    packing->block_rows = rq_side_of(&parts->heights, rq_packing_rows(packing), height);
    packing->group = rq_side_of(&parts->groups, rq_packing_cols(packing), width);
    return (packing->block_rows && packing->group && rq_shape_equal(&grid, &expected) &&
            (rq_dtype_is_float(dtype) || packing->scale_type == RQ_F8_E8M0 ||
             dtype == RQ_F8_E4M3)) ||
           rq_parts_misfit(parts, packing->scales);
}

static bool check_global(const rq_parts *parts, const rq_packing *packing) {
    const rq_shape matrices = rq_parts_matrices(packing, 1, 1);
    const size_t count = rq_shape_count(&packing->global->shape);
    return (rq_dtype_is_float(rq_dtype_of(packing->global)) &&
            (count == 1 || count == rq_shape_count(&matrices))) ||
           rq_parts_misfit(parts, packing->global);
}

/* Most checkpoints store each column's group even where the groups are plain runs. */
static bool simplify_column_groups(const rq_parts *parts, rq_packing *packing) {
    const size_t cols = rq_packing_cols(packing);
    if (!rq_parts_expect(parts, packing->column_groups, RQ_I32, &(rq_shape){1, {cols}}))
        return false;
    rq_arena arena = {0};
    const int32_t *groups = rq_packing_column_groups(packing, &arena, parts->error);
    size_t k = 0;
    while (groups && k < cols && (size_t)groups[k] == k / packing->group)
        k++;
    if (k == cols)
        packing->column_groups = NULL;
    const bool ok = groups;
    rq_arena_free(&arena);
    return ok;
}

static const char *label_of(const rq_packing *packing, rq_arena *arena, rq_error *error) {
    if (packing->code_type == RQ_F4)
        return packing->scale_type == RQ_F8_E8M0 ? "mxfp4" : "nvfp4";
    const bool whole_rows = packing->group >= rq_packing_cols(packing);
    char blocks[48];
    if (whole_rows && packing->block_rows >= rq_packing_rows(packing))
        snprintf(blocks, sizeof blocks, "tensor");
    else if (packing->block_rows > 1)
        snprintf(blocks, sizeof blocks, "block");
    else if (whole_rows)
        snprintf(blocks, sizeof blocks, "channel");
    else
        snprintf(blocks, sizeof blocks, "g%zu", packing->group);
    if (rq_dtype_is_code(packing->code_type))
        return rq_arena_printf(arena, error, "fp8:%s", blocks);
    return rq_arena_printf(arena, error, "%s:%u:%s%s", packing->method, packing->bits, blocks,
                           packing->column_groups ? ":act-order" : "");
}

bool rq_parts_add(rq_parts *parts, rq_packing *packing, const char *ending) {
    rq_arena *arena = &parts->checkpoint->arena;
    rq_tensor weight = {
        .shape = packing->shape, .parts = {packing->codes->parts[0]}, .read = rq_packing_read};
    const rq_tensor *all[] = {packing->codes,       packing->scales, packing->global,
                              packing->offsets,     packing->zeros,  packing->column_groups,
                              packing->stored_shape};
    for (size_t i = 0; i < RQ_COUNT(all); i++)
        if (all[i]) {
            parts->taken[all[i] - parts->stored.tensors] = true;
            weight.stored_bytes += rq_tensor_bytes(all[i]);
        }
    if ((packing->global && !check_global(parts, packing)) ||
        (packing->column_groups && !simplify_column_groups(parts, packing)))
        return false;

    const char *name = weight.stored.name =
        rq_arena_printf(arena, parts->error, "%.*s%s", parts->stem, parts->codes->name, ending);
    rq_packing *state = rq_arena_alloc(arena, 1, sizeof *state, parts->error);
    weight.name = name ? rq_logical_name(arena, name, parts->error) : NULL;
    weight.stored_as = label_of(packing, arena, parts->error);
    weight.encoding = rq_packing_encoding(packing);
    if (!state || !weight.name || !weight.stored_as)
        return false;
    *state = *packing;
    weight.state = state;
    return rq_checkpoint_add(parts->checkpoint, &weight, parts->error);
}
