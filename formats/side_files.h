/* Where a model's config, tokenizer and chat template come from: a directory, or a reader that
 * generates each of them when it is asked. */
#pragma once

#include "base/json.h"

typedef struct rq_side_file {
    const char *path; /* for messages */
    const char *data; /* ends with a zero; NULL where there is no such file */
    size_t size;
    const char *why_absent; /* set where the source holds it in a form that we cannot translate */
} rq_side_file;

/* Sets the file's `data`, its `why_absent` or neither. Text needs no `size`. */
typedef bool rq_side_generator(const void *state, const char *name, rq_arena *arena,
                               rq_side_file *file, rq_error *error);

typedef struct rq_side_source {
    const char *path; /* the directory or, with a generator, the file that it reads */
    rq_side_generator *generate;
    const void *state;
} rq_side_source;

/* An absent file is no failure. One on disk is refused past `limit` bytes. */
bool rq_side_read(const rq_side_source *source, const char *name, size_t limit, rq_arena *arena,
                  rq_side_file *file, rq_error *error);

/* Sets `*json` to NULL, and succeeds, where the file is absent and not `required`. */
bool rq_side_json(const rq_side_source *source, const char *name, bool required, cJSON **json,
                  rq_error *error);

/* Puts the file's path before the message. It is false, like rq_fail_in. */
bool rq_fail_in_side_file(const rq_side_source *source, const char *name, rq_error *error);
