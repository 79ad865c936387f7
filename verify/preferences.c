#include "verify/preferences.h"

#include <math.h>
#include <string.h>

#include "quant/gguf/gguf.h"

/* `speed` is the price of a type that llama.cpp decodes slowly, or INFINITY to leave it out.
 * `calibrated` is how much of its plain noise calibration leaves, relative to the other types.
 * A stand-in is only for widths that 256 does not divide: elsewhere a K-quant of its size or less
 * is as good, and better known to llama.cpp's kernels. */
static const struct preference {
    const char *type;
    double speed, calibrated;
    bool is_stand_in;
} preferences[] = {
    /* clang-format off */
    {"Q2_K",   1, 1, false},
    {"Q3_K",   1, 1, false},
    {"IQ4_XS", 1, 1, false},
    {"Q4_K",   1, 1, false},
    {"Q5_K",   1, 1, false},
    {"Q6_K",   1, 1, false},
    {"Q8_0",   1, 1, false},
    {"IQ4_NL", 1, 1, true},
    {"Q4_0",   1, 1, true},
    {"Q4_1",   1, 1, true},
    {"Q5_0",   1, 1, true},
    {"Q5_1",   1, 1, true},
    /* clang-format on */
};

double rq_handicap(rq_encoding candidate, size_t width, bool calibrates) {
    const rq_gguf_type *type = candidate.codec->gguf;
    for (size_t i = 0; type && i < RQ_COUNT(preferences); i++) {
        const struct preference *row = &preferences[i];
        if (strcmp(row->type, type->name) != 0)
            continue;
        if (row->is_stand_in && width % RQ_GGUF_MAX_BLOCK == 0)
            return INFINITY;
        return row->speed * (calibrates ? row->calibrated : 1);
    }
    return 1;
}
