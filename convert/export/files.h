/* An export plan's files on the disk. Each has its full size from the start, so any thread or
 * process can put any band straight in its place. */
#pragma once

#include "convert/export/packing.h"

typedef struct rq_export_files {
    const rq_export_plan *plan;
    const char **paths;
    bool are_shared; /* with other processes */
} rq_export_files;

bool rq_export_files_locate(rq_export_files *files, const rq_export_plan *plan,
                            const char *directory, rq_error *error);

/* One that is there already keeps its bytes. */
bool rq_export_files_create(const rq_export_files *files, rq_error *error);

/* The band is in the item's encoding. */
bool rq_export_put(const rq_export_files *files, rq_packing_room *room, const rq_item *item,
                   const rq_window *window, const rq_band *band, rq_error *error);

/* For a piece of one float. */
bool rq_export_put_number(const rq_export_files *files, const rq_piece *piece, float number,
                          rq_error *error);

/* Reads the item back, and mixes a hash of each piece into `xxh3`. Any further pieces share the
 * last. */
bool rq_export_hash(const rq_export_files *files, const rq_item *item, uint64_t xxh3[RQ_MAX_PARTS],
                    rq_error *error);

/* Removes a file that fails: the page cache may then hold bytes that the disk never will. */
bool rq_export_files_sync(const rq_export_files *files, rq_error *error);

/* Writes the constants and the heads, and syncs. No file passes for a model before that. */
bool rq_export_files_finish(const rq_export_files *files, rq_error *error);
