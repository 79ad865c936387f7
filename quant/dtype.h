/* The element types of safetensors, and tensor shapes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/text.h"

/* clang-format off */
typedef enum rq_dtype {
    RQ_F32, RQ_F16, RQ_BF16, RQ_F64,
    RQ_BOOL, RQ_U8, RQ_I8, RQ_U16, RQ_I16, RQ_U32, RQ_I32, RQ_U64, RQ_I64, RQ_C64,
    /* These only ever hold codes, which mean nothing without their scales. */
    RQ_F8_E4M3, RQ_F8_E5M2, RQ_F8_E8M0, RQ_F8_E4M3FNUZ, RQ_F8_E5M2FNUZ, RQ_F6_E2M3, RQ_F6_E3M2, RQ_F4,
    RQ_DTYPE_COUNT,
} rq_dtype;
/* clang-format on */

/* As a safetensors header spells it: "BF16". */
const char *rq_dtype_name(rq_dtype dtype);
/* Ignores case. */
bool rq_dtype_parse(const char *name, rq_dtype *dtype);
unsigned rq_dtype_bits(rq_dtype dtype);

static inline bool rq_dtype_is_float(rq_dtype dtype) {
    return dtype <= RQ_F64;
}

static inline bool rq_dtype_is_code(rq_dtype dtype) {
    return dtype >= RQ_F8_E4M3;
}

enum { RQ_MAX_RANK = 8 };

/* Readers refuse a shape with more values, so its size in bits cannot overflow in any encoding. */
#define RQ_MAX_VALUES (1ULL << 48)

typedef struct rq_shape {
    int rank;
    uint64_t dims[RQ_MAX_RANK];
} rq_shape;

uint64_t rq_shape_count(const rq_shape *shape);
bool rq_shape_equal(const rq_shape *a, const rq_shape *b);
/* "[1536, 576]" */
rq_label rq_shape_label(const rq_shape *shape);
