/* An export plan's files on the disk. Each has its full size from the start, so any thread or
 * process can put any band straight in its place. */
#pragma once

#include "convert/export/plan.h"

typedef struct rq_export_files {
    const rq_export_plan *plan;
    const char **paths;
    bool are_shared; /* with other processes */
} rq_export_files;

/* A thread's buffers. It starts zeroed. */
typedef struct rq_packing_room {
    rq_scratch codes, pieces[RQ_MAX_PARTS];
} rq_packing_room;

void rq_packing_room_free(rq_packing_room *room);

bool rq_export_files_locate(rq_export_files *files, const rq_export_plan *plan,
                            const char *directory, rq_error *error);

/* One that is there already keeps its bytes. */
bool rq_export_files_create(const rq_export_files *files, rq_error *error);

/* The band is in the item's encoding. */
bool rq_export_put(const rq_export_files *files, rq_packing_room *room, const rq_item *item,
                   const rq_window *window, const rq_band *band, rq_error *error);

/* For an item that its encoding or its packer cannot hold. */
bool rq_fail_too_large(const rq_item *item, rq_error *error);

/* Reads the item back, for a hash of each piece. */
bool rq_export_hash(const rq_export_files *files, const rq_item *item, uint64_t xxh3[RQ_MAX_PARTS],
                    rq_error *error);

/* Removes a file that fails: the page cache may then hold bytes that the disk never will. */
bool rq_export_files_sync(const rq_export_files *files, rq_error *error);

/* Writes the constants and the heads, and syncs. No file passes for a model before that. */
bool rq_export_files_finish(const rq_export_files *files, rq_error *error);
