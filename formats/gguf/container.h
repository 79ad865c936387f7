/* The header of one GGUF file: typed metadata, then where each tensor lies. */
#pragma once

#include "formats/tensor.h"

/* clang-format off */
typedef enum rq_gguf_kind {
    RQ_GGUF_U8, RQ_GGUF_I8, RQ_GGUF_U16, RQ_GGUF_I16, RQ_GGUF_U32, RQ_GGUF_I32, RQ_GGUF_F32,
    RQ_GGUF_BOOL, RQ_GGUF_STRING, RQ_GGUF_ARRAY, RQ_GGUF_U64, RQ_GGUF_I64, RQ_GGUF_F64,
    RQ_GGUF_KIND_COUNT,
} rq_gguf_kind;
/* clang-format on */

/* Arrays and long strings stay in the file until they are loaded. */
typedef struct rq_gguf_value {
    const char *key;
    rq_gguf_kind kind; /* of an array's items */
    bool is_array;
    double number;          /* NaN for a string or an array */
    const char *text;       /* of a short string */
    uint64_t count;         /* 1 unless it is an array */
    uint64_t offset, bytes; /* of the items in the file */
} rq_gguf_value;

typedef struct rq_gguf_header {
    rq_file file;
    rq_gguf_value *values; /* by key */
    size_t value_count;
    rq_tensor *tensors; /* under their stored names; they point to `file` */
    size_t tensor_count;
} rq_gguf_header;

/* Whether a file starts as GGUF does. */
bool rq_gguf_has_magic(const char *path);

/* Trusts nothing: on success, every value and tensor lies within the file. */
rq_gguf_header *rq_gguf_read_header(const char *path, rq_arena *arena, rq_error *error);

/* NULL if it is absent. */
const rq_gguf_value *rq_gguf_find(const rq_gguf_header *header, const char *key);

/* These take NULL. The first is NULL unless the value is a short string. The second gives
 * `fallback` for an absent value, and zero for anything but a whole number below 2^32. */
const char *rq_gguf_text(const rq_gguf_value *value);
size_t rq_gguf_size(const rq_gguf_value *value, size_t fallback);

/* A number as the shortest decimal that its type rounds to it: 1e-05, not 9.9999997e-06. */
double rq_gguf_decimal(const rq_gguf_value *value);

/* The items of an array, or a lone value. A string that is not UTF-8 text is loaded as NULL. */
const char **rq_gguf_load_strings(const rq_gguf_header *header, const rq_gguf_value *value,
                                  rq_arena *arena, rq_error *error);
double *rq_gguf_load_numbers(const rq_gguf_header *header, const rq_gguf_value *value,
                             rq_arena *arena, rq_error *error);
