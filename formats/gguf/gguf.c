#include "formats/gguf/gguf.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "formats/gguf/parts.h"
#include "formats/gguf/shards.h"
#include "formats/view.h"

const rq_gguf_value *rq_gguf_setting(const rq_gguf_model *model, const char *key) {
    char full[512];
    snprintf(full, sizeof full, "%s.%s", model->architecture, key);
    return model->architecture ? rq_gguf_find(model->header, full) : NULL;
}

static double number_at(const void *model, const char *key, size_t layer) {
    const rq_gguf_value *value = rq_gguf_setting(model, key);
    if (!value || !value->is_array)
        return value ? rq_gguf_decimal(value) : NAN;
    rq_arena arena = {0};
    const double *list = layer < value->count && value->count <= RQ_MAX_LAYERS
                             ? rq_gguf_load_numbers(((const rq_gguf_model *)model)->header, value,
                                                    &arena, &(rq_error){0})
                             : NULL;
    const double number = list ? list[layer] : NAN;
    rq_arena_free(&arena);
    return number;
}

static bool has_tensor(const void *model, const char *name) {
    return rq_checkpoint_find_logical(&((const rq_gguf_model *)model)->stored, name);
}

rq_gguf_facts rq_gguf_facts_of(const rq_gguf_model *model) {
    return (rq_gguf_facts){model, number_at, has_tensor};
}

static size_t size_of(const rq_gguf_model *model, const char *key, size_t fallback) {
    return rq_gguf_size(rq_gguf_setting(model, key), fallback);
}

static size_t quotient(size_t total, size_t parts) {
    return parts && total % parts == 0 ? total / parts : 0;
}

/* Ollama gives a count for each layer, which is zero for a delta net. */
static bool count_kv_heads(rq_gguf_model *model, rq_arena *arena, rq_error *error) {
    const rq_gguf_value *value = rq_gguf_setting(model, "attention.head_count_kv");
    if (!value || !value->is_array || !model->family) {
        model->sizes.kv_heads = rq_gguf_size(value, model->sizes.heads);
        return true;
    }
    const double *counts = rq_gguf_load_numbers(model->header, value, arena, error);
    for (size_t i = 0; counts && i < value->count; i++)
        model->sizes.kv_heads =
            rq_max(model->sizes.kv_heads, rq_gguf_size(&(rq_gguf_value){.number = counts[i]}, 0));
    return counts;
}

/* Of the families that share an architecture, a file is the one whose telling key it has, or else
 * the first that needs none. That family may still disown it. */
static const rq_family *family_of(const rq_gguf_model *model) {
    const rq_family *found = NULL;
    for (const rq_family *const *family = rq_families; model->architecture && *family; family++) {
        const rq_gguf_family *gguf = &(*family)->gguf;
        if (!gguf->architecture || strcmp(gguf->architecture, model->architecture) != 0)
            continue;
        const rq_gguf_value *tell =
            gguf->telling_key ? rq_gguf_setting(model, gguf->telling_key) : NULL;
        if (gguf->telling_key ? tell && tell->number > 0 : !found)
            found = *family;
    }
    const rq_gguf_facts facts = rq_gguf_facts_of(model);
    return found && found->gguf.disowns && found->gguf.disowns(&facts) ? NULL : found;
}

static bool describe(rq_gguf_model *model, rq_arena *arena, rq_error *error) {
    model->architecture = rq_gguf_text(rq_gguf_find(model->header, "general.architecture"));
    model->family = family_of(model);
    model->changes = model->family ? model->family->gguf.changes : 0;
    if (!size_of(model, "ssm.v_head_reordered", true))
        model->changes &= ~RQ_GGUF_TILED;

    const size_t blocks = size_of(model, "block_count", 0);
    model->layers = blocks - rq_min(size_of(model, "nextn_predict_layers", 0), blocks);
    rq_gguf_sizes *sizes = &model->sizes;
    sizes->heads = size_of(model, "attention.head_count", 0);
    sizes->head_dim = size_of(model, "attention.key_length",
                              quotient(size_of(model, "embedding_length", 0), sizes->heads));
    sizes->key_heads = size_of(model, "ssm.group_count", 0);
    sizes->value_heads = size_of(model, "ssm.time_step_rank", 0);
    sizes->value_dim = quotient(size_of(model, "ssm.inner_size", 0), sizes->value_heads);
    return count_kv_heads(model, arena, error);
}

static bool refuse_other_contents(const rq_gguf_header *header, rq_error *error) {
    const char *type = rq_gguf_text(rq_gguf_find(header, "general.type"));
    if (type && strcmp(type, "adapter") == 0)
        return rq_fail(error,
                       "%s: a LoRA adapter, not a model: merge it into its base with "
                       "llama-export-lora",
                       header->file.path);
    return !rq_gguf_find(header, "prism.hadamard.version") ||
           rq_fail(error,
                   "%s: its weights are Hadamard-rotated (prism.hadamard), which this version "
                   "does not undo",
                   header->file.path);
}

/* Encodings hold matrices, so a quantized vector is read as floats. */
static bool add_stored(rq_checkpoint *checkpoint, rq_tensor tensor, rq_error *error) {
    const rq_shape shape = tensor.shape;
    if (shape.rank == 1 && rq_tensor_is_quantized(&tensor)) {
        tensor.shape = (rq_shape){2, {1, shape.dims[0]}};
        if (!rq_view_reshaped(&tensor, &shape, &checkpoint->arena, error))
            return false;
    }
    return rq_checkpoint_add(checkpoint, &tensor, error);
}

bool rq_gguf_read(rq_checkpoint *checkpoint, rq_error *error) {
    rq_arena *arena = &checkpoint->arena;
    rq_gguf_shards shards;
    rq_gguf_model *model = rq_arena_alloc(arena, 1, sizeof *model, error);
    if (!model || !rq_gguf_open_shards(&shards, checkpoint->path, arena, error) ||
        !refuse_other_contents(shards.headers[0], error))
        return false;
    checkpoint->format = "gguf";
    checkpoint->name = shards.name;
    checkpoint->directory = shards.directory;
    for (size_t i = 0; i < shards.count; i++)
        for (size_t j = 0; j < shards.headers[i]->tensor_count; j++)
            if (!add_stored(checkpoint, shards.headers[i]->tensors[j], error))
                return false;
    if (!rq_checkpoint_sort(checkpoint, error))
        return false;
    *model = (rq_gguf_model){checkpoint, .header = shards.headers[0], .stored = *checkpoint};
    if (!describe(model, arena, error) || !rq_gguf_offer_side_files(checkpoint, model, error))
        return false;
    if (model->family && !(rq_gguf_translate_tensors(checkpoint, model, error) &&
                           rq_gguf_join_parts(checkpoint, model, error)))
        return false;
    return rq_side_json(&checkpoint->generated, "config.json", false, &checkpoint->config, error);
}
