/* A band's way into the pieces of an item that has a packer, and back. */
#pragma once

#include "convert/export/plan.h"

/* A thread's buffers. It starts zeroed. */
typedef struct rq_packing_room {
    rq_scratch codes, pieces[RQ_MAX_PIECES];
} rq_packing_room;

void rq_packing_room_free(rq_packing_room *room);

/* The bytes that a band has in one piece. */
typedef struct rq_share_of_piece {
    uint64_t offset;
    size_t size, row_bytes;
    uint8_t *data;
} rq_share_of_piece;

/* The shares lie in the room or in the band. */
bool rq_pack_band(rq_packing_room *room, const rq_item *item, const rq_window *window,
                  const rq_band *band, rq_share_of_piece *shares, rq_error *error);

/* For an item that its encoding or its packer cannot hold. */
bool rq_fail_too_large(const rq_item *item, rq_error *error);

/* What was written of an item, in its encoding. `files` has one for each of the plan's, and it and
 * the item must outlive the result. */
bool rq_item_as_written(const rq_item *item, const rq_file *files, rq_tensor *tensor,
                        rq_arena *arena, rq_error *error);
