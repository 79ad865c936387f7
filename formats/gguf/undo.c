#include "formats/gguf/undo.h"

#include "formats/view.h"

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

static bool undo_move(rq_gguf_undoer *undoer, rq_tensor *tensor, unsigned move, rq_error *error) {
    const bool columns = move == RQ_GGUF_VALUE_COLUMNS;
    const size_t count =
        columns || tensor->shape.rank == 1 ? rq_tensor_cols(tensor) : rq_tensor_rows(tensor);
    const uint32_t *order = order_of(undoer, tensor, move, count, error);
    if (!order)
        return false;
    if (move & RQ_GGUF_TILED && undoer->sizes->key_heads == undoer->sizes->value_heads)
        return true;
    if (!columns)
        return rq_view_rows(tensor, order, count, undoer->arena, error);
    return rq_view_columns(tensor, order, undoer->sizes->value_dim, undoer->arena, error);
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
    if (rq_gguf_folding_of(changes))
        return rq_view_floats(tensor, rq_gguf_folding_of(changes)->undo, NULL, arena, error);
    const uint64_t *dims = tensor->shape.dims;
    return !(changes & RQ_GGUF_SQUEEZED) || tensor->shape.rank != 2 ||
           rq_view_reshaped(tensor, &(rq_shape){3, {dims[0], 1, dims[1]}}, arena, error);
}
