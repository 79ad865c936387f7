#include "formats/view.h"
#include "runtime/weights.h"

static size_t selected_axis(const rq_slot *slot) {
    return (size_t)slot->tensor->shape.rank - (slot->vector ? 1 : 2);
}

rq_shape rq_slot_shape(const rq_slot *slot) {
    rq_shape shape = slot->tensor->shape;
    if (slot->part.count)
        shape.dims[selected_axis(slot)] = slot->part.count;
    if (slot->matrix && slot->turned_rows)
        return (rq_shape){2,
                          {shape.dims[0] / slot->turned_rows * shape.dims[1], slot->turned_rows}};
    return shape;
}

static bool is_unrotated(const rq_slot *slot, rq_encoding encoding) {
    return slot->by_heads && rq_encoding_is_rotated(encoding);
}

rq_encoding rq_slot_encoding(const rq_slot *slot) {
    const rq_subset *part = &slot->part;
    const rq_encoding stored = slot->tensor->encoding;
    const bool is_kept = !slot->vector && !slot->turned_rows && !is_unrotated(slot, stored) &&
                         rq_keeps_row_blocks(stored, part->first, part->order, part->count);
    return is_kept ? stored : rq_plain_encoding(RQ_F32);
}

bool rq_slot_view(const rq_slot *slot, rq_tensor *tensor, rq_arena *arena, rq_error *error) {
    const rq_subset *part = &slot->part;
    if (is_unrotated(slot, tensor->encoding) && !rq_view_floats(tensor, NULL, NULL, arena, error))
        return false;
    if (part->order)
        return rq_view_rows(tensor, part->order, part->count, arena, error);
    return !part->count || rq_view_slice(tensor, part->first, part->count, arena, error);
}

uint64_t rq_slot_bytes(const rq_slot *slot) {
    const uint64_t bytes = rq_tensor_bytes(slot->tensor);
    if (!slot->part.count)
        return bytes;
    return rq_share(bytes, slot->part.count, slot->tensor->shape.dims[selected_axis(slot)]);
}
