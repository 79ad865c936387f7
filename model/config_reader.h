/* Reads a family's settings. After a failure it keeps the first error and gives harmless values,
 * so that a family's steps read straight through. */
#pragma once

#include "base/json.h"

typedef struct rq_config_reader {
    const cJSON *json;
    rq_error *error;
    bool failed;
} rq_config_reader;

#define rq_refuse(config, ...) \
    ((config)->failed = (config)->failed || !rq_fail((config)->error, __VA_ARGS__))

/* Each gives `usual` for a key that is absent or null. */

/* A whole number from 1 to `limit`. A `usual` of zero makes the key required. */
size_t rq_read_size(rq_config_reader *config, const char *key, size_t usual, size_t limit);
/* A whole number from 0 to `limit`. */
size_t rq_read_count(rq_config_reader *config, const char *key, size_t usual, size_t limit);
/* A finite number above zero, from the config or from an object within it, which may be NULL. */
double rq_read_positive(rq_config_reader *config, const char *key, double usual);
double rq_read_positive_in(rq_config_reader *config, const cJSON *object, const char *key,
                           double usual);
bool rq_read_flag(const rq_config_reader *config, const char *key, bool usual);

/* For some keys, transformers takes a null to turn off what an absent one leaves on. */
bool rq_is_null(const rq_config_reader *config, const char *key);

/* For a switch that runs in one position only. */
void rq_require_flag(rq_config_reader *config, const char *key, bool value);

/* For a key that runs with one value only, if it is there. */
void rq_require_text(rq_config_reader *config, const char *key, const char *value);

/* Sets `marked[i]` where `layer_types` has this type for layer i, and takes "full_attention" for
 * the others. False where there is no such key. */
bool rq_read_layer_types(rq_config_reader *config, const char *type, size_t layers, bool *marked);
