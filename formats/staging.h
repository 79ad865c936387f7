/* Output is built in a hidden folder and then moved into place, so that whenever the process dies
 * the destination holds the old model, the new one, or nothing that passes for a model. */
#pragma once

#include "base/file.h"
#include "base/observer.h"

typedef struct rq_staging {
    const char *path; /* write the files here, the manifest last, and sync each */

    rq_arena arena;
    const char *destination, *parent;
    const char *aside; /* for the old model, where two directories cannot be exchanged */
    bool force;
    bool inside; /* the destination itself cannot be replaced, so files move into it one by one */
    int lock, old_lock;
} rq_staging;

/* Clears up after an earlier run that was killed, and refuses one that is still running.
 * Call rq_staging_end either way. */
bool rq_staging_begin(rq_staging *staging, const char *destination, bool force,
                      uint64_t bytes_needed, rq_error *error);

bool rq_staging_commit(rq_staging *staging, const rq_observer *observer, rq_error *error);

/* The same for a destination that is one file, built in the hidden folder as `name`. The caller
 * decides whether what is there may be replaced. */
bool rq_staging_begin_file(rq_staging *staging, const char *destination, uint64_t bytes_needed,
                           rq_error *error);
bool rq_staging_commit_file(rq_staging *staging, const char *name, rq_error *error);

/* Removes whatever the hidden folder holds: an unfinished model, or the one that was replaced. */
void rq_staging_end(rq_staging *staging);
