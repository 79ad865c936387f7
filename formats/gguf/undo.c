#include "formats/gguf/undo.h"

#include "formats/view.h"
#include "quant/gguf/gguf.h"

struct rq_known_order {
    struct rq_known_order *next;
    unsigned move;
    size_t count;
    uint32_t places[];
};

static const uint32_t *order_of(rq_gguf_undoer *undoer, const rq_tensor *tensor, unsigned move,
                                size_t count, rq_error *error) {
    enum { REMEMBERED = 8 };
    struct rq_known_order *order = undoer->orders;
    for (int i = 0; order && i < REMEMBERED; i++, order = order->next)
        if (order->move == move && order->count == count)
            return order->places;
    const bool sane = rq_shape_count(&tensor->shape) && tensor->shape.rank && count <= RQ_MAX_COLS;
    order =
        rq_arena_alloc(undoer->arena, 1, sizeof *order + sane * count * sizeof(uint32_t), error);
    if (!order)
        return NULL;
    *order = (struct rq_known_order){undoer->orders, move, count};
    if (sane && rq_gguf_order(move, undoer->sizes, count, order->places))
        return (undoer->orders = order)->places;
    rq_fail(error, "%s: %s is %s, which does not fit the heads in the metadata",
            rq_tensor_path(tensor), tensor->name, rq_shape_label(&tensor->shape).text);
    return NULL;
}

/* A view of this file's own, with a copy of its source. */
struct view {
    rq_tensor source;
    const rq_tensor *scales;
    const uint32_t *order;
    size_t run;
};

static bool wrap(rq_tensor *tensor, struct view settings, rq_reader *read, rq_arena *arena,
                 rq_error *error) {
    struct view *view = rq_arena_alloc(arena, 1, sizeof *view, error);
    if (!view)
        return false;
    *view = settings;
    view->source = *tensor;
    tensor->stored_bytes = rq_tensor_bytes(tensor);
    tensor->read = read;
    tensor->state = view;
    return true;
}

/* Runs of columns that are whole blocks move as bytes, so that their codes can still carry over. */
static bool read_moved_columns(const void *state, size_t matrix, const rq_band *band,
                               rq_error *error) {
    const struct view *view = state;
    const size_t run_bytes = rq_part_of(band->encoding, 0, view->run).row_bytes;
    const size_t runs = band->cols / view->run;
    rq_scratch row = {0};
    const bool ok = rq_scratch_reserve(&row, runs * run_bytes, error) &&
                    rq_fill_band(&view->source, matrix, band, error);
    for (size_t i = 0; ok && i < band->rows; i++) {
        uint8_t *bytes = (uint8_t *)band->parts[0] + i * runs * run_bytes;
        memcpy(row.data, bytes, runs * run_bytes);
        for (size_t j = 0; j < runs; j++)
            memcpy(bytes + j * run_bytes,
                   (uint8_t *)row.data + view->order[j * view->run] / view->run * run_bytes,
                   run_bytes);
    }
    free(row.data);
    return ok;
}

static bool undo_move(rq_gguf_undoer *undoer, rq_tensor *tensor, unsigned move, rq_error *error) {
    const bool columns = move == RQ_GGUF_VALUE_COLUMNS;
    const size_t count =
        columns || tensor->shape.rank == 1 ? rq_tensor_cols(tensor) : rq_tensor_rows(tensor);
    const size_t run = undoer->sizes->value_dim;
    const uint32_t *order = order_of(undoer, tensor, move, count, error);
    if (!order)
        return false;
    if (move & RQ_GGUF_TILED && undoer->sizes->key_heads == undoer->sizes->value_heads)
        return true;
    if (!columns)
        return rq_view_rows(tensor, order, count, undoer->arena, error);
    if (run % rq_gguf_block_values(tensor->encoding))
        return rq_view_floats(tensor, NULL, order, undoer->arena, error);
    return wrap(tensor, (struct view){.order = order, .run = run}, read_moved_columns,
                undoer->arena, error);
}

static float minus_one(float x) {
    return x - 1;
}

static float log_of_negated(float x) {
    return (float)log(-(double)x);
}

bool rq_gguf_can_undo(const rq_gguf_undoer *undoer, unsigned changes) {
    const rq_gguf_sizes *sizes = undoer->sizes;
    if (changes & RQ_GGUF_PAIRS)
        return sizes->heads && sizes->kv_heads;
    return !(changes & RQ_GGUF_TILED) || (sizes->key_heads && sizes->value_dim);
}

bool rq_gguf_undo(rq_gguf_undoer *undoer, rq_tensor *tensor, unsigned changes, rq_error *error) {
    rq_arena *arena = undoer->arena;
    if (changes & RQ_GGUF_MOVES && !undo_move(undoer, tensor, changes & RQ_GGUF_MOVES, error))
        return false;
    if (changes & RQ_GGUF_PLUS_ONE)
        return rq_view_floats(tensor, minus_one, NULL, arena, error);
    if (changes & RQ_GGUF_NEGATED_EXP)
        return rq_view_floats(tensor, log_of_negated, NULL, arena, error);
    const uint64_t *dims = tensor->shape.dims;
    return !(changes & RQ_GGUF_SQUEEZED) || tensor->shape.rank != 2 ||
           rq_view_reshaped(tensor, &(rq_shape){3, {dims[0], 1, dims[1]}}, arena, error);
}

static bool read_scaled(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    float scale, *values = band->parts[0];
    if (!rq_tensor_read(view->scales, matrix % rq_tensor_rows(view->scales), 1, &scale, error) ||
        !rq_fill_band(&view->source, matrix, band, error))
        return false;
    for (size_t i = 0; i < band->rows * band->cols; i++)
        values[i] *= scale;
    return true;
}

bool rq_gguf_view_scaled(rq_tensor *tensor, const rq_tensor *scales, rq_arena *arena,
                         rq_error *error) {
    const uint64_t count = rq_shape_count(&scales->shape);
    if (!count || (count != 1 && (tensor->shape.rank != 3 || count != tensor->shape.dims[0])))
        return rq_fail(error, "%s: %s must hold one scale, or one for each expert",
                       rq_tensor_path(scales), scales->name);
    rq_tensor *column = rq_arena_alloc(arena, 1, sizeof *column, error);
    if (!column)
        return false;
    *column = *scales;
    if (!rq_view_reshaped(column, &(rq_shape){2, {count, 1}}, arena, error) ||
        !rq_view_floats(tensor, NULL, NULL, arena, error) ||
        !wrap(tensor, (struct view){.scales = column}, read_scaled, arena, error))
        return false;
    tensor->stored_bytes += rq_tensor_bytes(scales);
    return true;
}
