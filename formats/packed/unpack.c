#include "formats/packed/unpack.h"

#include <string.h>

#include "formats/names.h"
#include "formats/packed/mlx.h"
#include "formats/packed/parts.h"
#include "formats/packed/settings.h"

static bool (*const formats[])(rq_parts *) = {
    rq_take_mlx, rq_take_compressed, rq_take_gptq, rq_take_fp4, rq_take_bytes,
};

/* Parts of a quantized weight, which would be nonsense if taken for weights themselves, or without
 * which the weight would be. */
/* clang-format off */
static const char *const packed_parts[] = {
    "*.qweight", "*.qzeros", "*.weight_packed", "*.weight_scale*", "*.weight_zero_point",
    "*_scale_inv", "*.biases", "*_proj_blocks", "*.pre_quant_scale", "*.svdquant_lora_[ab]",
    "*.absmax", "*.SCB", "*.bitmask", NULL,
};
static const char *const packed_if_integers[] = {
    "*weight", "*_proj", "*.B", "*.W_q", "*.codes", "*.trellis", "*.blocks", NULL,
};
/* clang-format on */

static bool is_packed(const rq_tensor *tensor) {
    const rq_dtype dtype = rq_dtype_of(tensor);
    return rq_dtype_is_code(dtype) || rq_matches_any(tensor->name, packed_parts) ||
           (!rq_dtype_is_float(dtype) && tensor->shape.rank >= 2 &&
            rq_matches_any(tensor->name, packed_if_integers));
}

static bool add_plain(const rq_parts *parts, rq_tensor tensor) {
    if (is_packed(&tensor))
        return rq_fail(parts->error, "%s: %s (%s) belongs to a quantization %s",
                       rq_tensor_path(&tensor), tensor.name, rq_dtype_name(rq_dtype_of(&tensor)),
                       *parts->method
                           ? "that this version does not read, or whose other parts are missing; "
                             "start from the unquantized checkpoint"
                           : "that no config.json describes; put the model's own beside it, or "
                             "start from the unquantized checkpoint");
    tensor.stored.name = tensor.name;
    tensor.name = rq_logical_name(&parts->checkpoint->arena, tensor.name, parts->error);
    return tensor.name && rq_checkpoint_add(parts->checkpoint, &tensor, parts->error);
}

/* MLX keys a module's own settings by its path. */
static bool find_overrides(rq_parts *parts, rq_arena *arena) {
    const cJSON *item;
    cJSON_ArrayForEach(item, parts->settings) {
        const char *name = rq_arena_printf(arena, parts->error, "%s.weight", item->string);
        if (!name)
            return false;
        const rq_tensor *codes = rq_checkpoint_find_logical(&parts->stored, name);
        if (codes && cJSON_IsObject(item))
            parts->overrides[codes - parts->stored.tensors] = item;
    }
    return true;
}

static bool add_tensors(rq_parts *parts) {
    const rq_tensor *stored = parts->stored.tensors;
    const size_t count = parts->stored.tensor_count;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        for (size_t format = 0; ok && !parts->taken[i] && format < RQ_COUNT(formats); format++) {
            parts->codes = &stored[i];
            ok = formats[format](parts);
        }
    for (size_t i = 0; ok && i < count; i++)
        ok = parts->taken[i] || add_plain(parts, stored[i]);
    return ok;
}

bool rq_unpack(rq_checkpoint *checkpoint, rq_error *error) {
    const size_t count = checkpoint->tensor_count;
    rq_arena arena = {0};
    rq_parts parts = {
        .checkpoint = checkpoint,
        .stored = *checkpoint,
        .taken = rq_arena_alloc(&arena, count, sizeof(bool), error),
        .overrides = rq_arena_alloc(&arena, count, sizeof(cJSON *), error),
        .error = error,
    };
    checkpoint->stored = checkpoint->tensors;
    checkpoint->stored_count = count;
    checkpoint->tensors = NULL;
    checkpoint->tensor_count = 0;
    cJSON *file = NULL;
    const bool ok = parts.taken && parts.overrides && rq_read_settings(&parts, &file) &&
                    find_overrides(&parts, &arena) && add_tensors(&parts) &&
                    rq_undo_mlx(checkpoint, error) && rq_checkpoint_sort(checkpoint, error);
    cJSON_Delete(file);
    rq_arena_free(&arena);
    return ok;
}
