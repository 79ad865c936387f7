/* Where a conversion may write: nothing of the user's is ever replaced. */
#pragma once

#include "formats/checkpoint.h"

/* Where files are moved in one by one, they are built in a folder of the first name, and the
 * manifest waits under the second until they have all arrived. */
#define RQ_STAGING_NAME ".requant-partial"
#define RQ_PENDING_NAME ".requant-pending"
#define RQ_JOURNAL_NAME ".requant-journal"

/* An export has no manifest of ours, so this file lists the others, under this key. */
#define RQ_EXPORT_RECORD ".requant-export"
#define RQ_EXPORT_KEY "exported"

/* Which of the two lists a directory's files. */
const char *rq_destination_mark(const rq_names *listing);

/* Succeeds if `path` is absent or empty or, with `force`, holds only a model that we wrote. */
bool rq_destination_check(const char *path, bool force, rq_error *error);

bool rq_destination_has_manifest(const char *path);

/* Refuses a destination that is the source, or holds any of its files. */
bool rq_destination_check_apart(const char *path, const rq_checkpoint *source, rq_error *error);

/* Whether a directory entry is one that even an empty destination may have. */
bool rq_destination_ignores(const char *name);
