/* MXFP4 and NVFP4, as gpt-oss, ModelOpt and compressed-tensors store them: two codes a byte, the
 * even column in the low nibble. */
#include "formats/packed/parts.h"

enum { MXFP4_GROUP = 32, NVFP4_GROUP = 16 };

static float times(float scale, float global) {
    return scale * global;
}

/* `bytes` is the shape of the codes as matrices. The scales' type tells the two formats apart. */
static bool add(rq_parts *parts, rq_packing *packing, rq_shape bytes, const char *global) {
    if (!rq_parts_shape(parts, packing, &bytes))
        return false;
    const size_t rows = rq_packing_rows(packing), cols = 2 * rq_packing_cols(packing);
    const rq_dtype dtype = rq_dtype_of(packing->scales);
    const bool exponents = dtype == RQ_U8 || dtype == RQ_F8_E8M0;
    packing->scale_type = exponents ? RQ_F8_E8M0 : RQ_F8_E4M3;
    packing->group = exponents ? MXFP4_GROUP : NVFP4_GROUP;
    const rq_shape shape = rq_parts_matrices(packing, rows, cols);
    const rq_shape grid = rq_parts_matrices(packing, rows, rq_ceil_div(cols, packing->group));
    return rq_parts_shape(parts, packing, &shape) &&
           rq_parts_expect(parts, packing->scales, exponents ? dtype : RQ_F8_E4M3, &grid) &&
           (exponents || !global || (packing->global = rq_parts_need(parts, global))) &&
           rq_parts_add(parts, packing, ".weight");
}

bool rq_take_fp4(rq_parts *parts) {
    rq_packing packing = {.block_rows = 1, .codes = parts->codes, .code_type = RQ_F4, .bits = 4};
    rq_shape bytes = parts->codes->shape;
    if (rq_dtype_of(parts->codes) != RQ_U8)
        return true;

    /* gpt-oss gives each group an axis of its own. */
    if (bytes.rank >= 3 && bytes.dims[bytes.rank - 1] == MXFP4_GROUP / 2 &&
        ((rq_parts_named(parts, "_blocks") && (packing.scales = rq_parts_find(parts, "_scales"))) ||
         (rq_parts_named(parts, ".blocks") &&
          (packing.scales = rq_parts_find(parts, ".scales"))))) {
        bytes.dims[--bytes.rank - 1] *= MXFP4_GROUP / 2;
        return add(parts, &packing, bytes, NULL);
    }

    const bool modelopt = rq_parts_named(parts, ".weight");
    if (!(modelopt || rq_parts_named(parts, ".weight_packed")) ||
        !(packing.scales = rq_parts_find(parts, ".weight_scale")))
        return true;
    packing.rescale = modelopt ? times : rq_scale_over_global;
    return add(parts, &packing, bytes, modelopt ? ".weight_scale_2" : ".weight_global_scale");
}
