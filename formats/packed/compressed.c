/* compressed-tensors' pack-quantized format. Its others are in bytes.c and fp4.c. */
#include <string.h>

#include "formats/packed/parts.h"

/* The last word of a row may be padded, so the true shape is a tensor of its own. */
static bool read_shape(rq_parts *parts, rq_packing *packing) {
    const rq_tensor *part = rq_parts_need(parts, ".weight_shape");
    rq_shape shape = packing->codes->shape;
    if (!part || !rq_parts_shape(parts, packing, &shape) ||
        !rq_parts_expect(parts, part, rq_dtype_of(part) == RQ_I32 ? RQ_I32 : RQ_I64,
                         &(rq_shape){1, {(uint64_t)shape.rank}}))
        return false;
    float dims[3];
    if (!rq_tensor_read(part, 0, 1, dims, parts->error))
        return false;
    const float cols = dims[shape.rank - 1];
    if (cols < 1 || cols > 2 * RQ_MAX_COLS ||
        dims[shape.rank - 2] != (float)rq_packing_rows(packing))
        return rq_parts_misfit(parts, part);
    packing->stored_shape = part;
    shape.dims[shape.rank - 1] = (uint64_t)cols;
    return rq_parts_shape(parts, packing, &shape);
}

/* Schemes pick their modules by class and by regular expression, but the shapes tell as well. */
static bool find_bits(const rq_parts *parts, rq_packing *packing) {
    const cJSON *scheme;
    bool needs_zeros = false;
    cJSON_ArrayForEach(scheme, rq_json_get(parts->settings, "config_groups")) {
        const cJSON *weights = rq_json_get(scheme, "weights");
        uint64_t bits;
        if (!rq_json_uint(rq_json_get(weights, "num_bits"), &bits) || bits > 8 ||
            rq_json_string_is(weights, "type", "float") ||
            rq_words_for(rq_packing_cols(packing), (unsigned)bits) != rq_tensor_cols(parts->codes))
            continue;
        packing->bits = (unsigned)bits;
        needs_zeros = cJSON_IsFalse(rq_json_get(weights, "symmetric"));
        if (!needs_zeros)
            break;
    }
    if (!packing->bits)
        return rq_parts_misfit(parts, parts->codes);
    return !needs_zeros || rq_parts_need(parts, ".weight_zero_point");
}

static bool check_zeros(const rq_parts *parts, const rq_packing *packing) {
    if (rq_dtype_of(packing->zeros) != RQ_I32 || packing->block_rows > 1)
        return rq_parts_expect(parts, packing->zeros, RQ_I8, &packing->scales->shape);
    const rq_shape words = rq_parts_matrices(
        packing, rq_words_for(rq_packing_rows(packing), packing->bits), rq_packing_groups(packing));
    return rq_parts_expect(parts, packing->zeros, RQ_I32, &words);
}

bool rq_take_compressed(rq_parts *parts) {
    if (strcmp(parts->method, "compressed-tensors") != 0 || rq_dtype_of(parts->codes) != RQ_I32 ||
        !rq_parts_named(parts, ".weight_packed"))
        return true;
    rq_packing packing = {
        .method = "compressed",
        .codes = parts->codes,
        .code_type = RQ_U8,
        .scales = rq_parts_need(parts, ".weight_scale"),
        .zeros = rq_parts_find(parts, ".weight_zero_point"),
        .column_groups = rq_parts_find(parts, ".weight_g_idx"),
    };
    return packing.scales && read_shape(parts, &packing) && find_bits(parts, &packing) &&
           rq_parts_fit_blocks(parts, &packing) &&
           (!packing.zeros || check_zeros(parts, &packing)) &&
           rq_parts_add(parts, &packing, ".weight");
}
