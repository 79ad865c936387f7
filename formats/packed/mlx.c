/* MLX: its quantized modules, and what mlx-lm does to a model's names and values. */
#include "formats/packed/mlx.h"

#include <string.h>

#include "formats/names.h"
#include "formats/packed/parts.h"
#include "formats/view.h"
#include "model/families/others/traits.h"

static const struct mode {
    const char *name;
    rq_dtype code_type, scale_type;
    uint64_t bits, group; /* by default */
} modes[] = {
    {"affine", RQ_U8, RQ_F32, 4, 64},
    {"mxfp4", RQ_F4, RQ_F8_E8M0, 4, 32},
    {"nvfp4", RQ_F4, RQ_F8_E4M3, 4, 16},
    {"mxfp8", RQ_F8_E4M3, RQ_F8_E8M0, 8, 32},
};

/* The global scale is the largest weight: the largest scale times the largest code. */
static float from_peak(float scale, float peak) {
    return scale * (peak / (448 * 6));
}

static bool read_settings(const rq_parts *parts, rq_packing *packing) {
    const cJSON *own = parts->overrides[parts->codes - parts->stored.tensors];
    const cJSON *settings = own ? own : parts->settings;
    const char *name = rq_json_string(settings, "mode");
    const struct mode *mode = modes;
    while (name && strcmp(mode->name, name) != 0)
        if (++mode == modes + RQ_COUNT(modes))
            return rq_fail(parts->error,
                           "%s: %s is quantized in MLX's mode %s, which this version does not read",
                           rq_tensor_path(parts->codes), parts->codes->name, name);
    uint64_t bits = mode->bits, group = mode->group;
    const cJSON *bits_item = rq_json_get(settings, "bits");
    const cJSON *group_item = rq_json_get(settings, "group_size");
    if ((bits_item && !rq_json_uint(bits_item, &bits)) || !bits || bits > 8 ||
        (mode != modes && bits != mode->bits) ||
        (group_item && !rq_json_uint(group_item, &group)) || !group ||
        rq_tensor_cols(parts->codes) * 32 % (bits * group))
        return rq_parts_misfit(parts, parts->codes);
    packing->code_type = mode->code_type;
    packing->scale_type = mode->scale_type;
    packing->bits = (unsigned)bits;
    packing->group = group;
    return true;
}

bool rq_take_mlx(rq_parts *parts) {
    if (strcmp(parts->method, "mlx") != 0 || rq_dtype_of(parts->codes) != RQ_U32 ||
        !rq_parts_named(parts, ".weight"))
        return true;
    rq_packing packing = {"mlx", .block_rows = 1, .codes = parts->codes,
                          .scales = rq_parts_need(parts, ".scales")};
    if (!packing.scales || !rq_parts_shape(parts, &packing, &parts->codes->shape) ||
        !read_settings(parts, &packing))
        return false;
    const size_t rows = rq_packing_rows(&packing);
    const size_t cols = rq_tensor_cols(parts->codes) * 32 / packing.bits;
    const rq_shape shape = rq_parts_matrices(&packing, rows, cols);
    const rq_shape grid = rq_parts_matrices(&packing, rows, cols / packing.group);

    rq_dtype dtype = RQ_U8;
    if (packing.code_type == RQ_U8) {
        if (rq_dtype_is_float(rq_dtype_of(packing.scales)))
            packing.scale_type = rq_dtype_of(packing.scales);
        dtype = packing.scale_type;
        if (!(packing.offsets = rq_parts_need(parts, ".biases")))
            return false;
    } else if ((packing.global = rq_parts_find(parts, ".global_scale"))) {
        packing.rescale = from_peak;
    }
    return rq_parts_shape(parts, &packing, &shape) &&
           rq_parts_expect(parts, packing.scales, dtype, &grid) &&
           (!packing.offsets || rq_parts_expect(parts, packing.offsets, dtype, &grid)) &&
           rq_parts_add(parts, &packing, ".weight");
}

/* mlx-lm has a depthwise convolution as [channels, kernel, 1]. */
static bool is_moved_convolution(const rq_tensor *tensor) {
    static const char *const names[] = {"*conv1d.weight", "*.conv_1d.weight", "*.conv.conv.weight",
                                        NULL};
    return rq_matches_any(tensor->name, names) && tensor->shape.rank == 3 &&
           tensor->shape.dims[1] > 1 && tensor->shape.dims[2] == 1;
}

/* mlx-lm adds 1 to Qwen3.5's norms in the step that moves the convolutions' axes, and knows a
 * checkpoint that has been through it by those axes. */
static bool has_shifted_norms(const rq_checkpoint *checkpoint) {
    if (!rq_traits_of(checkpoint->config).mlx_shifts_norms)
        return false;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (is_moved_convolution(&checkpoint->tensors[i]))
            return true;
    return false;
}

static bool rename_experts(rq_tensor *tensor, rq_arena *arena, rq_error *error) {
    const char *name = tensor->name, *found = strstr(name, RQ_MLX_EXPERTS);
    if (found)
        tensor->name = rq_arena_printf(arena, error, "%.*s.experts.%s", (int)(found - name), name,
                                       found + strlen(RQ_MLX_EXPERTS));
    return tensor->name;
}

bool rq_undo_mlx(rq_checkpoint *checkpoint, rq_error *error) {
    static const char *const norms[] = {
        "*.input_layernorm.weight",
        "*.post_attention_layernorm.weight",
        "model.norm.weight",
        "*.[qk]_norm.weight",
        NULL,
    };
    const bool shifted = has_shifted_norms(checkpoint);
    const bool moved = shifted || strcmp(checkpoint->format, "mlx") == 0;
    rq_arena *arena = &checkpoint->arena;
    bool ok = true;
    for (size_t i = 0; ok && i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        const uint64_t *dims = tensor->shape.dims;
        if (moved && is_moved_convolution(tensor))
            ok = rq_view_reshaped(tensor, &(rq_shape){3, {dims[0], 1, dims[1]}}, arena, error);
        else if (shifted && tensor->shape.rank == 1 && rq_matches_any(tensor->name, norms))
            ok = rq_view_floats(tensor, rq_less_one, NULL, arena, error);
        else
            ok = rename_experts(tensor, arena, error);
    }
    return ok;
}
