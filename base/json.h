/* cJSON with its traps covered: documents are read as Python's json module reads them, and a
 * failed allocation cannot drop a key from a document that is being built. */
#pragma once

#include <cJSON.h>

#include "base/arena.h"

enum {
    RQ_MAX_JSON_BYTES = 256 << 20,
    RQ_MAX_JSON_DEPTH = 128,
    RQ_MAX_JSON_ITEMS = 1 << 20, /* in one object or array */
    RQ_MAX_JSON_VALUES = 1 << 24,
};

/* A parsed value takes forty times the bytes of "0,", so the text is measured before that. */
bool rq_json_check_limits(const char *text, size_t size, const char *path, rq_error *error);

/* Parses one object; free it with cJSON_Delete. `path` is for the message.
 *
 * Infinity and NaN are numbers, and a lone surrogate becomes U+FFFD. "\u0000" becomes the bytes
 * C0 80, so it neither cuts a string short nor passes for valid UTF-8. */
cJSON *rq_json_parse(const char *text, size_t size, const char *path, rq_error *error);
cJSON *rq_json_parse_array(const char *text, size_t size, const char *path, rq_error *error);
/* For a document that will be printed again: its numbers become raw items, which keep their
 * spelling. cJSON would print 1.0 as 1, which Python takes for another type. */
cJSON *rq_json_parse_verbatim(const char *text, size_t size, const char *path, rq_error *error);
/* The same for a value of any type. */
cJSON *rq_json_parse_any_verbatim(const char *text, size_t size, const char *path, rq_error *error);
cJSON *rq_json_load(const char *path, rq_error *error);

/* Sets `*json` to NULL, and succeeds, where the directory has no such file. */
bool rq_json_load_optional(const char *directory, const char *name, cJSON **json, rq_error *error);

/* Each takes a NULL object. A null counts as absent, and of repeated keys the last one wins.
 * A look-up walks the whole object: iterate over large ones. */
const cJSON *rq_json_get(const cJSON *object, const char *key);
const char *rq_json_string(const cJSON *object, const char *key);
bool rq_json_string_is(const cJSON *object, const char *key, const char *expected);

/* False unless `item` is a whole number from 0 to 2^53. */
bool rq_json_uint(const cJSON *item, uint64_t *value);

typedef struct rq_json_builder {
    cJSON *root;
    bool failed;
} rq_json_builder;

rq_json_builder rq_json_begin(void);

/* Each adds to an object or, with a NULL key, to an array. Failures surface in rq_json_finish. */
cJSON *rq_json_add_object(rq_json_builder *json, cJSON *parent, const char *key);
cJSON *rq_json_add_array(rq_json_builder *json, cJSON *parent, const char *key);
void rq_json_add_bool(rq_json_builder *json, cJSON *parent, const char *key, bool value);
/* A NULL string and a number that is not finite are written as null. */
void rq_json_add_string(rq_json_builder *json, cJSON *parent, const char *key, const char *value);
void rq_json_add_number(rq_json_builder *json, cJSON *parent, const char *key, double value);
/* These two can only be printed, not read back. The first writes 30 as 30.0, since transformers
 * refuses an int for a float. */
void rq_json_add_float(rq_json_builder *json, cJSON *parent, const char *key, double value);
void rq_json_add_uint(rq_json_builder *json, cJSON *parent, const char *key, uint64_t value);

/* Adds a finished document as one line of text, which takes a tenth of the memory, and frees it. */
void rq_json_add_printed(rq_json_builder *json, cJSON *parent, const char *key,
                         rq_json_builder *item);

/* Prints the document, and frees it whether or not that succeeds. */
char *rq_json_finish(rq_json_builder *json, bool indent, rq_arena *arena, rq_error *error);
