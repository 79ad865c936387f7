#include "convert/export/packing.h"

#include <string.h>

#include "convert/export/codes.h"

void rq_packing_room_free(rq_packing_room *room) {
    rq_scratch_free(&room->codes);
    for (int i = 0; i < RQ_MAX_PIECES; i++)
        rq_scratch_free(&room->pieces[i]);
}

bool rq_fail_too_large(const rq_item *item, rq_error *error) {
    const rq_outcome *outcome = item->outcome;
    return rq_fail(error, "%s: %s is too large for %s%s", rq_tensor_path(outcome->source),
                   outcome->source->name, outcome->form,
                   item->pack ? ", whose scales and offsets are f16" : "");
}

/* Rows count through all of a stack's matrices. */
static size_t stored_row(const rq_piece *piece, uint64_t row) {
    return piece->rows_shared ? row / piece->rows_shared : row;
}

static int parts_in_place(const rq_item *item) {
    return item->has_stream ? rq_codes_are_stream(item->encoding, item->levels)
                            : item->copied_parts;
}

static bool place_shares(rq_packing_room *room, const rq_item *item, uint64_t first_row,
                         const rq_band *band, rq_share_of_piece *shares, rq_error *error) {
    const uint64_t last_row = rq_shape_count(&item->tensor.shape) / band->cols - 1;
    for (int i = 0; i < item->piece_count; i++) {
        const rq_piece *piece = &item->pieces[i];
        const bool has_rows = !piece->constant && piece->origin == RQ_FROM_WEIGHTS;
        const size_t row_bytes =
            has_rows ? piece->entry.bytes / (stored_row(piece, last_row) + 1) : 0;
        const size_t first = stored_row(piece, first_row);
        const size_t size = (stored_row(piece, first_row + band->rows - 1) + 1 - first) * row_bytes;
        const bool is_in_band = i < parts_in_place(item);
        if (!is_in_band && !rq_scratch_reserve(&room->pieces[i], size, error))
            return false;
        shares[i] = (rq_share_of_piece){first * row_bytes, size, row_bytes,
                                        is_in_band ? band->parts[i] : room->pieces[i].data};
        if (piece->rows_shared)
            memset(shares[i].data, 0, size);
    }
    return true;
}

static void point_at_row(const rq_item *item, const rq_share_of_piece *shares, uint64_t row,
                         uint8_t **pointers) {
    for (int i = 0; i < item->piece_count; i++)
        pointers[i] =
            shares[i].size
                ? shares[i].data +
                      (stored_row(&item->pieces[i], row) * shares[i].row_bytes - shares[i].offset)
                : NULL;
}

static bool unpack_codes(const rq_item *item, const rq_band *band, size_t row, uint8_t *codes,
                         rq_error *error) {
    return rq_unpack_row(band, row, item->levels, codes) ||
           rq_fail(error, "%s: %s is damaged: it has codes that %s does not allow",
                   rq_tensor_path(&item->tensor), item->outcome->source->name,
                   rq_tensor_label(item->outcome->source).text);
}

bool rq_pack_band(rq_packing_room *room, const rq_item *item, const rq_window *window,
                  const rq_band *band, rq_share_of_piece *shares, rq_error *error) {
    const uint64_t first_row = rq_window_start(window) / band->cols;
    const bool moves_codes = !parts_in_place(item);
    if (!place_shares(room, item, first_row, band, shares, error) ||
        !rq_scratch_reserve(&room->codes, band->cols, error))
        return false;
    for (size_t row = 0; row < band->rows; row++) {
        uint8_t *pointers[RQ_MAX_PIECES] = {0};
        point_at_row(item, shares, first_row + row, pointers);
        if (moves_codes && !unpack_codes(item, band, row, room->codes.data, error))
            return false;
        if (moves_codes && item->has_stream)
            rq_pack_row(room->codes.data, band->cols, item->levels, pointers[0]);
        if (!item->pack(item, band, row, room->codes.data, pointers))
            return rq_fail_too_large(item, error);
    }
    return true;
}

struct written {
    const rq_item *item;
    const rq_file *files;
};

static bool read_shares(const struct written *written, const rq_share_of_piece *shares,
                        rq_error *error) {
    for (int i = 0; i < written->item->piece_count; i++) {
        const rq_piece *piece = &written->item->pieces[i];
        if (!rq_file_read(&written->files[piece->file], piece->entry.offset + shares[i].offset,
                          shares[i].size, shares[i].data, error))
            return false;
    }
    return true;
}

/* A conversion's codes are in place, but for int8's, which were moved up by 128. */
static bool read_written(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const rq_item *item = ((const struct written *)state)->item;
    const uint64_t first_row = matrix * rq_tensor_rows(&item->tensor) + band->first_row;
    rq_packing_room room = {0};
    rq_share_of_piece shares[RQ_MAX_PIECES] = {0};
    const bool ok = place_shares(&room, item, first_row, band, shares, error) &&
                    read_shares(state, shares, error);
    for (size_t i = 0; ok && !parts_in_place(item) && i < shares->size; i++)
        ((uint8_t *)band->parts[0])[i] = shares->data[i] ^ 0x80;
    for (size_t row = 0; ok && row < band->rows; row++) {
        uint8_t *pointers[RQ_MAX_PIECES] = {0};
        point_at_row(item, shares, first_row + row, pointers);
        item->unpack(item, band, row, pointers);
    }
    rq_packing_room_free(&room);
    return ok;
}

bool rq_item_as_written(const rq_item *item, const rq_file *files, rq_tensor *tensor,
                        rq_arena *arena, rq_error *error) {
    *tensor = (rq_tensor){item->tensor.name, item->tensor.shape, .encoding = item->encoding};
    for (int i = 0; i < rq_part_count(item->encoding); i++)
        tensor->parts[i] = (rq_extent){&files[item->pieces[i].file], item->pieces[i].entry.offset};
    if (!item->unpack)
        return true;
    struct written *written = rq_arena_alloc(arena, 1, sizeof *written, error);
    if (!written)
        return false;
    *written = (struct written){item, files};
    tensor->read = read_written;
    tensor->state = written;
    tensor->stored_bytes = rq_encoded_bytes(item->encoding, &tensor->shape);
    return true;
}
