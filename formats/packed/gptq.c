/* GPTQ and AWQ's GEMM layout. Both store scales as [G, N] and zeros as [G, N · bits / 32]. GPTQ's
 * codes are [K · bits / 32, N], and AWQ's [K, N / 8]. */
#include <string.h>

#include "formats/packed/parts.h"

/* Modules may differ in their bits, so the zeros' width decides. */
static unsigned bits_of(const rq_packing *packing) {
    static const unsigned choices[] = {4, 8, 3, 2};
    for (size_t i = 0; i < (packing->interleaved ? 1 : RQ_COUNT(choices)); i++)
        if (rq_words_for(rq_tensor_cols(packing->scales), choices[i]) ==
            rq_tensor_cols(packing->zeros))
            return choices[i];
    return 0;
}

static bool fit_shapes(const rq_parts *parts, rq_packing *packing) {
    const rq_tensor *scales = packing->scales;
    if (scales->shape.rank != 2 || scales->shape.dims[0] > RQ_MAX_COLS ||
        packing->scale_type > RQ_BF16)
        return rq_parts_misfit(parts, scales);
    if (!(packing->bits = bits_of(packing)))
        return rq_parts_misfit(parts, packing->zeros);

    const size_t rows = rq_tensor_cols(scales), groups = rq_tensor_rows(scales);
    const size_t words = rq_words_for(rows, packing->bits);
    size_t cols = rq_tensor_rows(packing->codes);
    if (!packing->interleaved)
        cols = packing->column_groups ? rq_tensor_cols(packing->column_groups)
                                      : cols * 32 / packing->bits;
    const rq_shape codes = packing->interleaved
                               ? (rq_shape){2, {cols, words}}
                               : (rq_shape){2, {rq_words_for(cols, packing->bits), rows}};
    if (!rq_parts_expect(parts, packing->codes, RQ_I32, &codes) ||
        !rq_parts_expect(parts, packing->zeros, RQ_I32, &(rq_shape){2, {groups, words}}) ||
        !rq_parts_shape(parts, packing, &(rq_shape){2, {rows, cols}}))
        return false;
    packing->group = rq_side_of(&parts->groups, cols, groups);
    return packing->group || rq_parts_misfit(parts, scales);
}

/* A module may differ from the settings' `sym` too, but its first group of zeros tells. This only
 * chooses the encodings that its codes carry to; the values come from the stored zeros. */
static bool find_symmetry(const rq_parts *parts, rq_packing *packing) {
    uint8_t stream[256];
    const rq_extent *extent = &packing->zeros->parts[0];
    const size_t bytes = rq_min(sizeof stream, rq_packing_rows(packing) * packing->bits / 8);
    const unsigned centre = (1U << (packing->bits - 1)) - packing->zeros_less_one;
    if (!rq_file_read(extent->file, extent->offset, bytes, stream, parts->error))
        return false;
    packing->centred = !cJSON_IsFalse(rq_json_get(parts->settings, "sym"));
    for (size_t bit = 0; bit < 8 * bytes; bit++)
        packing->centred &= (stream[bit / 8] >> bit % 8 & 1) == (centre >> bit % packing->bits & 1);
    return true;
}

bool rq_take_gptq(rq_parts *parts) {
    const bool awq = strcmp(parts->method, "awq") == 0;
    if (!(awq || strcmp(parts->method, "gptq") == 0) || !rq_parts_named(parts, ".qweight"))
        return true;
    if (!parts->transposer)
        parts->transposer = rq_transposer_new(&parts->checkpoint->arena, parts->error);
    rq_packing packing = {
        .method = awq ? "awq" : "gptq",
        .block_rows = 1,
        .codes = parts->codes,
        .code_type = RQ_U8,
        .scales = rq_parts_need(parts, ".scales"),
        .zeros = rq_parts_need(parts, ".qzeros"),
        .zeros_less_one = !awq &&
                          !rq_json_string_is(parts->settings, "checkpoint_format", "gptq_v2") &&
                          !rq_json_string_is(parts->settings, "format", "gptq_v2"),
        .column_groups = rq_parts_find(parts, ".g_idx"),
        .transposer = parts->transposer,
        .interleaved = awq,
    };
    if (!packing.transposer || !packing.scales || !packing.zeros)
        return false;
    packing.scale_type = rq_dtype_of(packing.scales);
    return fit_shapes(parts, &packing) && find_symmetry(parts, &packing) &&
           rq_parts_add(parts, &packing, ".weight");
}
