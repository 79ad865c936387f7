/* Where a conversion or an export may write: nothing of the user's is ever replaced. */
#pragma once

#include "base/output.h"
#include "formats/checkpoint.h"

/* Where files are moved in one by one, they are built in a folder of the first name, and the
 * manifest waits under the second until they have all arrived. */
#define RQ_STAGING_NAME ".requant-partial"
#define RQ_PENDING_NAME ".requant-pending"
#define RQ_JOURNAL_NAME ".requant-journal"

/* An export has no manifest of ours, so this file lists the others, under this key. */
#define RQ_EXPORT_RECORD ".requant-export"
#define RQ_EXPORT_KEY "exported"

/* Training may save other weights under an export's names. So the record lists its shards under
 * this key too, and their metadata opens with it. */
#define RQ_SHARD_MARK "requant_export"
bool rq_is_exported_shard(const char *path);

/* A conversion's record has each file's hash under this key. */
#define RQ_EXPORT_HASHES "xxh3"

/* A saved recipe's `format`, which is its first key. */
#define RQ_RECIPE_FORMAT "requant-recipe"
rq_mark_test rq_is_saved_recipe;

/* The file that lists a directory's others: a pending one, an export's record or a manifest. */
const char *rq_destination_mark(const rq_names *listing);

/* Each succeeds if `path` is absent or empty or, with `force`, holds only what we wrote: a
 * converted model for the first, and an export for the second. Nothing may be write-protected. */
bool rq_destination_check(const char *path, bool force, rq_error *error);
bool rq_destination_check_export(const char *path, bool force, rq_error *error);

/* `mark` is RQ_MANIFEST_NAME or RQ_EXPORT_RECORD. */
bool rq_destination_has(const char *path, const char *mark);

/* Refuses a destination that is the source, or holds any of its files. */
bool rq_destination_check_apart(const char *path, const rq_checkpoint *source, rq_error *error);

/* A directory's entries, but for those that even an empty destination may have. Saved recipes are
 * among those, and go to `recipes` unless that is NULL: they outlive the model beside them. */
bool rq_destination_list(const char *path, rq_names *contents, rq_names *recipes, rq_arena *arena,
                         rq_error *error);
