/* Small string helpers. */
#pragma once

#include "base/error.h"

/* Returned by value, so that it can be formatted inside a printf's arguments. */
typedef struct rq_label {
    char text[192];
} rq_label;

bool rq_starts_with(const char *text, const char *prefix);
bool rq_ends_with(const char *text, const char *suffix);

/* Whether any of a NULL-terminated list of shell patterns matches the whole text. */
bool rq_matches_any(const char *text, const char *const *patterns);

/* The offset of the first byte that is not valid UTF-8, or `size`. */
size_t rq_utf8_valid_prefix(const char *text, size_t size);

/* Overwrites each byte that is not valid UTF-8 with '?'. */
void rq_utf8_scrub(char *text);

/* Drops a byte order mark and turns line ends into \n, so that a text gives the same tokens
 * whichever editor saved it. It ends with a zero, before and after. `path` is for the message. */
bool rq_text_make_plain(char *text, size_t *size, const char *path, rq_error *error);

/* "269.0 MB" */
rq_label rq_size_label(uint64_t bytes);
