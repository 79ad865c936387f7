/* config.json, from the metadata and from which tensors there are. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "formats/gguf/model.h"
#include "formats/names.h"

static void add_settings(const rq_gguf_model *model, rq_json_builder *json, cJSON *parent,
                         const rq_gguf_key *keys) {
    for (; keys->gguf; keys++) {
        const rq_gguf_value *value = rq_gguf_setting(model, keys->gguf);
        if (!value || isnan(value->number))
            continue;
        if (value->kind == RQ_GGUF_BOOL)
            rq_json_add_bool(json, parent, keys->hf, value->number != 0);
        else
            rq_json_add_number(json, parent, keys->hf, rq_gguf_decimal(value));
    }
}

static void add_size(rq_json_builder *json, const char *key, size_t size) {
    if (size)
        rq_json_add_uint(json, json->root, key, size);
}

static bool has_tensor(const rq_gguf_model *model, size_t layer, const char *rest) {
    char name[128];
    snprintf(name, sizeof name, RQ_LAYER_PREFIX "%zu.%s", layer, rest);
    return rq_checkpoint_find_logical(model->checkpoint, name);
}

/* Qwen3.5's rope has three axes. GGUF pads their sizes to four. */
static bool add_rope_sections(const rq_gguf_model *model, rq_json_builder *json, cJSON *scaling,
                              rq_arena *arena, rq_error *error) {
    const rq_gguf_value *value = rq_gguf_setting(model, "rope.dimension_sections");
    if (!value || value->count < 3 || value->count > 4)
        return true;
    const double *sections = rq_gguf_load_numbers(model->header, value, arena, error);
    cJSON *list = rq_json_add_array(json, scaling, "mrope_section");
    for (size_t i = 0; sections && i < 3; i++)
        rq_json_add_number(json, list, NULL, sections[i]);
    rq_json_add_bool(json, scaling, "mrope_interleaved", true);
    return sections;
}

struct scaling {
    const char *type;
    double factor;
    double gain; /* of queries and keys, beyond the one that YaRN has by itself */
};

static double setting_or(const rq_gguf_model *model, const char *key, double fallback) {
    const rq_gguf_value *value = rq_gguf_setting(model, key);
    return value && value->number > 0 ? rq_gguf_decimal(value) : fallback;
}

/* As llama.cpp runs these families: it reads none of the keys that start with "yarn_". */
static struct scaling scaling_of(const rq_gguf_model *model) {
    struct scaling scaling = {
        rq_gguf_text(rq_gguf_setting(model, "rope.scaling.type")),
        setting_or(model, "rope.scaling.factor", setting_or(model, "rope.scale_linear", 1)),
        setting_or(model, "rope.scaling.attn_factor", 1),
    };
    if (!scaling.type)
        scaling.type = "linear";
    /* Only YaRN has a gain in a config, and with a factor of 1 it does nothing else. */
    if (strcmp(scaling.type, "none") == 0 ||
        (strcmp(scaling.type, "linear") == 0 && scaling.factor == 1))
        return (struct scaling){scaling.gain == 1 ? "default" : "yarn", 1, scaling.gain};
    return scaling;
}

/* In the older spelling, which every version of transformers reads. */
static bool add_rope(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                     rq_error *error) {
    const bool delta_net = model->family->delta_net;
    const size_t head_dim = model->sizes.head_dim;
    const size_t rotated = rq_gguf_size(rq_gguf_setting(model, "rope.dimension_count"), head_dim);
    if (head_dim && (rotated != head_dim || delta_net))
        rq_json_add_number(json, json->root, "partial_rotary_factor",
                           (double)rotated / (double)head_dim);

    const struct scaling scaling = scaling_of(model);
    const bool scaled = strcmp(scaling.type, "default") != 0;
    if (scaling.gain != 1 && strcmp(scaling.type, "yarn") != 0)
        return rq_fail(error, "%s: rope.scaling.attn_factor is not supported with %s scaling",
                       model->header->file.path, scaling.type);
    if (!scaled && !delta_net)
        return true;
    cJSON *settings = rq_json_add_object(json, json->root, "rope_scaling");
    rq_json_add_string(json, settings, "rope_type", scaling.type);
    if (scaled) {
        rq_json_add_number(json, settings, "factor", scaling.factor);
        add_settings(model, json, settings, rq_gguf_rope_scaling_keys);
    }
    if (scaling.gain != 1)
        rq_json_add_number(json, settings, "attention_factor",
                           scaling.gain * rq_gguf_yarn_gain(scaling.factor));
    return !delta_net || add_rope_sections(model, json, settings, arena, error);
}

/* The tensors say which layers are which, whichever key the metadata has for it. */
static void add_delta_net(const rq_gguf_model *model, rq_json_builder *json) {
    add_settings(model, json, json->root, rq_gguf_delta_net_keys);
    add_size(json, "linear_value_head_dim", model->sizes.value_dim);
    cJSON *types = rq_json_add_array(json, json->root, "layer_types");
    for (size_t i = 0; i < rq_min(model->layers, model->checkpoint->tensor_count); i++)
        rq_json_add_string(json, types, NULL,
                           has_tensor(model, i, "linear_attn.out_proj.weight") ? "linear_attention"
                                                                               : "full_attention");
}

static bool add_family(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                       rq_error *error) {
    const rq_gguf_family *family = model->family;
    const rq_tensor *embedding = rq_checkpoint_find_logical(model->checkpoint, RQ_EMBEDDING_NAME);
    cJSON *root = json->root;
    if (rq_checkpoint_find_logical(model->checkpoint, "lm_head.bias"))
        return rq_fail(error, "%s: output.bias is not supported: a %s has no bias in its head",
                       model->header->file.path, family->model_class);
    rq_json_add_string(json, rq_json_add_array(json, root, "architectures"), NULL,
                       family->model_class);
    add_size(json, "vocab_size", embedding ? rq_tensor_rows(embedding) : 0);
    rq_json_add_string(json, root, "hidden_act", "silu");
    rq_json_add_bool(json, root, "tie_word_embeddings",
                     !rq_checkpoint_find_logical(model->checkpoint, RQ_HEAD_NAME));
    rq_json_add_bool(json, root, "attention_bias", has_tensor(model, 0, "self_attn.q_proj.bias"));
    if (has_tensor(model, 0, "mlp.up_proj.bias"))
        rq_json_add_bool(json, root, "mlp_bias", true);
    if (family->experts) /* llama.cpp always renormalizes, and only Ollama has a key for it */
        rq_json_add_bool(json, root, "norm_topk_prob",
                         rq_gguf_size(rq_gguf_setting(model, "norm_top_k_prob"), true));
    if (rq_gguf_is_mixtral(model))
        add_size(json, "num_local_experts",
                 rq_gguf_size(rq_gguf_setting(model, "expert_count"), 0));
    if (family->delta_net)
        add_delta_net(model, json);
    return add_rope(model, json, arena, error);
}

bool rq_gguf_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                    rq_error *error) {
    if (!model->architecture)
        return true;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "model_type",
                       model->family ? model->family->model_type : model->architecture);
    add_size(&json, "num_hidden_layers", model->layers);
    add_settings(model, &json, json.root, rq_gguf_common_keys);
    add_size(&json, "num_key_value_heads", model->sizes.kv_heads);
    add_size(&json, "head_dim", model->sizes.head_dim);
    rq_gguf_add_token_ids(model, &json);
    if (rq_gguf_token_id(model, "eos") >= 0)
        rq_json_add_uint(&json, json.root, "eos_token_id", (size_t)rq_gguf_token_id(model, "eos"));
    const bool ok = !model->family || add_family(model, &json, arena, error);
    file->data = rq_json_finish(&json, true, arena, error);
    return ok && file->data;
}
