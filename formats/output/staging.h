/* Output is built in a hidden folder and then moved into place, so that whenever the process dies
 * the destination holds the old model, the new one, or nothing that passes for a model. */
#pragma once

#include "base/file.h"
#include "base/observer.h"

typedef struct rq_staging {
    const char *path;    /* write the files here, the manifest last, and sync each */
    const char *journal; /* a folder beside it that outlives the move, for a job that can resume */
    bool interrupted;    /* an earlier run left that folder */
    bool keep;           /* set it to leave both to a later run */

    rq_arena arena;
    const char *destination, *parent;
    const char *aside; /* for the old model, where two directories cannot be exchanged */
    bool (*check)(const char *destination, bool force, rq_error *error);
    bool force;
    bool inside; /* the destination itself cannot be replaced, so files move into it one by one */
    int lock, old_lock, journal_lock;
} rq_staging;

/* One that rq_staging_end has nothing to do for. */
static inline rq_staging rq_staging_none(void) {
    return (rq_staging){.lock = -1, .old_lock = -1, .journal_lock = -1};
}

/* For an export. Clears up after an earlier run that was killed, and refuses one that is still
 * running. Call rq_staging_end either way. */
bool rq_staging_begin(rq_staging *staging, const char *destination, bool force,
                      uint64_t bytes_needed, rq_error *error);

/* The same in three steps, for a conversion, which can resume. The first only looks. The second
 * takes both folders, and the third removes all from the hidden one but the files in the sorted
 * `finished`. */
bool rq_staging_locate(rq_staging *staging, const char *destination, bool force, rq_error *error);
bool rq_staging_claim(rq_staging *staging, rq_error *error);
bool rq_staging_prepare(rq_staging *staging, const rq_names *finished, uint64_t bytes_needed,
                        rq_error *error);

static inline bool rq_staging_is_claimed(const rq_staging *staging) {
    return staging->lock >= 0;
}

/* For a process that helps the one that claimed `journal`. Until it ends, even if it outlives that
 * one, no other can claim it. */
bool rq_staging_join(rq_staging *staging, const char *journal, rq_error *error);

/* What moves in takes the mode, owner and group of what it replaces. */
bool rq_staging_commit(rq_staging *staging, const rq_observer *observer, rq_error *error);

/* `bytes`, less the room that the hidden folder's files of these names already have. */
uint64_t rq_staging_bytes_to_add(const rq_staging *staging, const rq_names *kept, uint64_t bytes);

/* For a destination that is files and no folder, where the caller decides what is ours and moves
 * them. The first is for an export, in place of locating and claiming. In the others, `replaced` is
 * NULL or the file whose access the new ones will take. What is in `kept` counts towards `bytes`.
 */
bool rq_staging_begin_files(rq_staging *staging, const char *destination, rq_error *error);
bool rq_staging_prepare_files(rq_staging *staging, const rq_names *kept, const char *replaced,
                              uint64_t bytes, rq_error *error);
bool rq_staging_settle_file(const char *path, const char *replaced, rq_error *error);

/* Removes the folders that were claimed, with an unfinished model or the one that was replaced. */
bool rq_staging_clear(rq_staging *staging, rq_error *error);
/* Does that as far as it can, unless `keep` is set, and lets go. It may be called again. */
void rq_staging_end(rq_staging *staging);
