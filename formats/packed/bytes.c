/* A byte for each weight, FP8 or int8, with a scale for each tensor, row, group or block. */
#include <string.h>

#include "formats/packed/parts.h"

static float reciprocal(float scale, float global) {
    return global / scale;
}

static bool holds_codes(const rq_parts *parts, rq_dtype dtype) {
    /* Several methods store I8, and not all of them mean code · scale by it. */
    if (dtype == RQ_I8)
        return strcmp(parts->method, "compressed-tensors") == 0;
    return rq_dtype_is_code(dtype) && rq_dtype_bits(dtype) == 8 && dtype != RQ_F8_E8M0;
}

bool rq_take_bytes(rq_parts *parts) {
    const rq_tensor *codes = parts->codes;
    rq_packing packing = {"compressed", .codes = codes, .code_type = rq_dtype_of(codes), .bits = 8};
    if (!holds_codes(parts, packing.code_type) || !rq_parts_named(parts, ""))
        return true;
    /* Despite its name, this one multiplies too, unless GPTQModel wrote it. */
    packing.scales = rq_parts_find(parts, "_scale_inv");
    if (!packing.scales && !(packing.scales = rq_parts_find(parts, "_scale")))
        return true;
    if (rq_json_string_is(parts->settings, "weight_scale_semantics", "inverse"))
        packing.rescale = reciprocal;
    packing.zeros = rq_parts_find(parts, "_zero_point");
    packing.column_groups = rq_parts_find(parts, "_g_idx");
    return rq_parts_shape(parts, &packing, &codes->shape) && rq_parts_fit_blocks(parts, &packing) &&
           (!packing.zeros ||
            rq_parts_expect(parts, packing.zeros, packing.code_type, &packing.scales->shape)) &&
           rq_parts_add(parts, &packing, "");
}
