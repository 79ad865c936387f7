/* How a quantized weight is spread over stored tensors, and the one reader for all such weights.
 * A weight is (code − zero) · scale + offset, where a block of codes shares the last three. */
#pragma once

#include "formats/transposer.h"

/* The shapes below are those of one matrix [N, K] with G groups a row. Whoever fills this in has
 * checked them. */
typedef struct rq_packing {
    const char *method; /* for the label; floats are labelled by their type */
    rq_shape shape;
    size_t block_rows, group;

    /* Each row is a stream of bits, lowest first, padded to whole elements. */
    const rq_tensor *codes;
    rq_dtype code_type; /* U8 for unsigned fields of any width, I8, F4 or an 8-bit float */
    unsigned bits;

    const rq_tensor *scales; /* [⌈N / block_rows⌉, G]; a lone one may serve every matrix */
    rq_dtype scale_type;     /* bytes may stand for 8-bit floats */
    const rq_tensor *global; /* NULL, or one more scale for each matrix or for all */
    float (*rescale)(float scale, float global);

    const rq_tensor *offsets; /* NULL, or like the scales */
    /* Fields packed down the rows, as I32 [⌈N · bits / 32⌉, G], or else signed and like the scales.
     * Without zeros or offsets, unsigned codes are centred on 2^(bits − 1). */
    const rq_tensor *zeros;
    bool zeros_less_one;
    bool centred; /* the zeros are stored, but all are 2^(bits − 1) */

    const rq_tensor *column_groups; /* I32 [K], where groups are not runs of columns */
    const rq_tensor *stored_shape;  /* only counts towards the weight's size */

    rq_transposer *transposer; /* set if the codes, scales and zeros are stored transposed */
    bool interleaved;          /* AWQ: codes are packed like zeros, and both in its own order */
} rq_packing;

static inline rq_dtype rq_dtype_of(const rq_tensor *part) {
    return part->encoding.option;
}

static inline size_t rq_packing_rows(const rq_packing *packing) {
    return packing->shape.dims[packing->shape.rank - 2];
}

static inline size_t rq_packing_cols(const rq_packing *packing) {
    return packing->shape.dims[packing->shape.rank - 1];
}

static inline size_t rq_packing_groups(const rq_packing *packing) {
    return rq_ceil_div(rq_packing_cols(packing), packing->group);
}

/* The 32-bit words that hold `count` fields. */
static inline size_t rq_words_for(size_t count, unsigned bits) {
    return rq_ceil_div(count * bits, 32);
}

/* compressed-tensors' `rescale`, which is also that of our own nvfp4. */
float rq_scale_over_global(float scale, float global);

/* The encoding of its bands: affine or one of our floats where they can express it, else f32. */
rq_encoding rq_packing_encoding(const rq_packing *packing);

/* An rq_reader whose state is an rq_packing. */
bool rq_packing_read(const void *state, size_t matrix, const rq_band *band, rq_error *error);

/* Each column's group, checked against G. Where the stored ones were never set, they are runs. */
const int32_t *rq_packing_column_groups(const rq_packing *packing, rq_arena *arena,
                                        rq_error *error);
