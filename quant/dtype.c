#include "quant/dtype.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define DTYPE(name, bits) [RQ_##name] = {#name, bits}

static const struct {
    const char *name;
    unsigned bits;
} dtypes[RQ_DTYPE_COUNT] = {
    DTYPE(F32, 32),    DTYPE(F16, 16),        DTYPE(BF16, 16),       DTYPE(F64, 64),
    DTYPE(BOOL, 8),    DTYPE(U8, 8),          DTYPE(I8, 8),          DTYPE(U16, 16),
    DTYPE(I16, 16),    DTYPE(U32, 32),        DTYPE(I32, 32),        DTYPE(U64, 64),
    DTYPE(I64, 64),    DTYPE(C64, 64),        DTYPE(F8_E4M3, 8),     DTYPE(F8_E5M2, 8),
    DTYPE(F8_E8M0, 8), DTYPE(F8_E4M3FNUZ, 8), DTYPE(F8_E5M2FNUZ, 8), DTYPE(F6_E2M3, 6),
    DTYPE(F6_E3M2, 6), DTYPE(F4, 4),
};

const char *rq_dtype_name(rq_dtype dtype) {
    return dtypes[dtype].name;
}

bool rq_dtype_parse(const char *name, rq_dtype *dtype) {
    for (*dtype = 0; *dtype < RQ_DTYPE_COUNT; ++*dtype)
        if (strcasecmp(name, dtypes[*dtype].name) == 0)
            return true;
    return false;
}

unsigned rq_dtype_bits(rq_dtype dtype) {
    return dtypes[dtype].bits;
}

uint64_t rq_shape_count(const rq_shape *shape) {
    uint64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= shape->dims[axis];
    return count;
}

bool rq_shape_equal(const rq_shape *a, const rq_shape *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0;
}

rq_label rq_shape_label(const rq_shape *shape) {
    rq_label label = {"["};
    _Static_assert(sizeof label.text > RQ_MAX_RANK * sizeof ", 18446744073709551615", "room");
    char *end = label.text + 1;
    for (int axis = 0; axis < shape->rank; axis++)
        end += sprintf(end, "%s%" PRIu64, axis ? ", " : "", shape->dims[axis]);
    *end = ']';
    return label;
}
