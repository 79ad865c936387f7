/* Every writable encoding, on ragged shapes and awkward values. */
#pragma once

#include "tests/unit.h"

#include "base/random.h"
#include "quant/codec.h"

static const size_t shapes[][2] = {{1, 1}, {3, 7}, {17, 33}, {16, 64}, {35, 100}, {131, 257}};

/* Each row is another kind of trouble. */
static inline float awkward_value(rq_random *random, size_t row, size_t col) {
    const float x = rq_random_normal(random);
    /* clang-format off */
    switch (row % 12) {
    case 1:  return x / fmaxf(fabsf(rq_random_normal(random)), 0.01f);
    case 2:  return col % 2 ? 0.0f : -0.0f;
    case 3:  return -0.3f;
    case 4:  return x * 1e-8f;
    case 5:  return x * 1e-4f;
    case 6:  return x * 1e-41f;
    case 7:  return 100 + x * 0.01f;
    case 8:  return rintf(x * 4) / 8;
    case 9:  return col % 50 ? 0 : x;
    case 10: return x * 3000;
    default: return x * 0.02f;
    }
    /* clang-format on */
}

static inline float *awkward_matrix(size_t rows, size_t cols) {
    rq_random random = {rows * cols};
    float *values = malloc(rows * cols * sizeof *values);
    for (size_t i = 0; i < rows * cols; i++)
        values[i] = awkward_value(&random, i / cols, i % cols);
    return values;
}

/* Each writable row of the list, with some of its options. */
static inline void for_each_encoding(void (*visit)(rq_encoding encoding, void *context),
                                     void *context) {
    static const struct {
        size_t count;
        unsigned values[4];
    } options[] = {
        [RQ_NO_OPTION] = {1, {0}},
        [RQ_GROUP_OPTION] = {3, {32, 64, 128}},
        [RQ_MAGNITUDE_OPTION] = {4, {1, 15, 127, 255}},
        [RQ_DTYPE_OPTION] = {3, {RQ_F32, RQ_F16, RQ_BF16}},
    };
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++)
        for (size_t i = 0; i < options[(*codec)->option_kind].count; i++) {
            const rq_encoding encoding = {*codec, options[(*codec)->option_kind].values[i]};
            if (rq_encoding_is_writable(encoding))
                visit(encoding, context);
        }
}

typedef void case_check(rq_encoding encoding, size_t rows, size_t cols);

static inline void check_each_shape(rq_encoding encoding, void *context) {
    case_check *const *check = context;
    /* A trellis's reference takes seconds for the last three, and test_trellis.c has wide rows. */
    for (size_t s = 0; s < RQ_COUNT(shapes) - (encoding.codec->trellis ? 3 : 0); s++)
        (*check)(encoding, shapes[s][0],
                 rq_round_up(shapes[s][1], rq_max(encoding.codec->block, 1)));
}

static inline void for_each_case(case_check *check) {
    for_each_encoding(check_each_shape, &check);
}

static inline float *round_trip(rq_encoding encoding, const float *values, size_t rows, size_t cols,
                                rq_method method) {
    rq_band band = new_band(encoding, rows, cols, 0);
    float *decoded = malloc(rows * cols * sizeof *decoded);
    rq_encode(&band, values, method, rq_isa_best());
    rq_decode(&band, decoded, rq_isa_best());
    free_band(&band);
    return decoded;
}
