/* Where a model's config, tokenizer and chat template come from: a directory, a reader that
 * generates each of them when it is asked, or both. A name may have folders in it. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/observer.h"

typedef struct rq_side_file {
    const char *path; /* for messages */
    const char *data; /* ends with a zero; NULL where there is no such file, or it is not read */
    size_t size;
    const char *why_absent; /* set where the source holds it in a form that we cannot translate */
    rq_file stored;         /* has a path where the file is on disk */
} rq_side_file;

/* Sets the file's `data`, its `why_absent` or neither. Text needs no `size`. */
typedef bool rq_side_generator(const void *state, const char *name, rq_arena *arena,
                               rq_side_file *file, rq_error *error);

typedef struct rq_side_source {
    const char *path; /* the file that the generator reads, or a directory for what it leaves */
    rq_side_generator *generate;
    const void *state;
    const rq_names *names; /* that the generator knows, if any are in folders */
    rq_names withheld;     /* sorted; these count as absent */
} rq_side_source;

/* Generates the file or finds it on disk, but does not read it. An absent file is no failure. */
bool rq_side_find(const rq_side_source *source, const char *name, rq_arena *arena,
                  rq_side_file *file, rq_error *error);

static inline bool rq_side_is_found(const rq_side_file *file) {
    return file->data || file->stored.path;
}

/* Finds it and reads it. One on disk is refused past `limit` bytes. */
bool rq_side_read(const rq_side_source *source, const char *name, size_t limit, rq_arena *arena,
                  rq_side_file *file, rq_error *error);

/* Sets `*json` to NULL, and succeeds, where the file is absent and not `required`. */
bool rq_side_json(const rq_side_source *source, const char *name, bool required, cJSON **json,
                  rq_error *error);

/* The sorted names in a folder, which may be absent, without the folder's own. */
bool rq_side_list(const rq_side_source *source, const char *folder, rq_names *names,
                  rq_arena *arena, rq_error *error);

/* Streams a file that was found, of any size, to the new file `path`, whose folders it makes, and
 * syncs it. A NULL `path` only takes the hash. */
bool rq_side_copy(const rq_side_file *file, const char *path, const rq_observer *observer,
                  uint64_t *xxh3, rq_error *error);

/* Puts the file's path before the message. It is false, like rq_fail_in. */
bool rq_fail_in_side_file(const rq_side_source *source, const char *name, rq_error *error);
