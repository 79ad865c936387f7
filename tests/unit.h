/* cmocka, and what the unit tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/arith.h"
#include "quant/band.h"

static inline rq_encoding encoding_named(const char *name) {
    rq_encoding encoding;
    rq_error error;
    assert_true(rq_encoding_parse(name, &encoding, &error));
    return encoding;
}

/* Each part is an allocation of its own, so that sanitizers see a kernel overrun it. */
static inline rq_band new_band(rq_encoding encoding, size_t rows, size_t cols, int fill) {
    rq_band band = {.encoding = encoding, .rows = rows, .cols = cols};
    for (int part = 0; part < rq_part_count(band.encoding); part++) {
        const size_t bytes = rq_band_part_bytes(&band, part);
        band.parts[part] = __builtin_memset(malloc(bytes), fill, bytes);
    }
    return band;
}

static inline void free_band(rq_band *band) {
    for (int part = 0; part < RQ_MAX_PARTS; part++)
        free(band->parts[part]);
}
