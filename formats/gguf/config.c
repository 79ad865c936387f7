/* config.json, from the metadata and from which tensors there are. */
#include <math.h>
#include <string.h>

#include "formats/gguf/model.h"

static const rq_gguf_key shared_keys[] = {
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.causal", "is_causal"},
    {"rope.freq_base", "rope_theta"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {0},
};

static void add_setting(const rq_gguf_model *model, rq_json_builder *json, cJSON *parent,
                        rq_gguf_key key) {
    const rq_gguf_value *value = rq_gguf_setting(model, key.gguf);
    if (!value || isnan(value->number))
        return;
    if (strcmp(key.gguf, "block_count") == 0)
        rq_json_add_number(json, parent, key.hf, (double)model->layers);
    else if (value->kind == RQ_GGUF_BOOL)
        rq_json_add_bool(json, parent, key.hf, value->number != 0);
    else if (value->kind == RQ_GGUF_F32)
        rq_json_add_float(json, parent, key.hf, rq_gguf_decimal(value));
    else
        rq_json_add_number(json, parent, key.hf, rq_gguf_decimal(value));
}

static bool has_key(const rq_gguf_key *keys, const char *gguf) {
    while (keys && keys->gguf && strcmp(keys->gguf, gguf) != 0)
        keys++;
    return keys && keys->gguf;
}

static void add_settings(const rq_gguf_model *model, rq_json_builder *json) {
    const rq_gguf_key *own = model->family ? model->family->gguf.keys : NULL;
    for (const rq_gguf_key *key = shared_keys; key->gguf; key++)
        if (!has_key(own, key->gguf))
            add_setting(model, json, json->root, *key);
    for (const rq_gguf_key *key = own; key && key->gguf; key++)
        add_setting(model, json, json->root, *key);
}

static void add_size(rq_json_builder *json, const char *key, size_t size) {
    if (size)
        rq_json_add_number(json, json->root, key, (double)size);
}

static bool names(const rq_gguf_model *model, rq_module module) {
    return model->family && rq_names_of(model->family->naming, module);
}

static const rq_tensor *find(const rq_gguf_model *model, rq_module module, size_t layer,
                             const char *suffix) {
    if (!names(model, module))
        return NULL;
    const rq_label name = rq_name_at(model->family->naming, (rq_address){module, layer, suffix});
    return rq_checkpoint_find_logical(model->checkpoint, name.text);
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
    const bool delta_net = names(model, RQ_DELTA_OUTPUT);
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
        rq_json_add_float(json, settings, "factor", scaling.factor);
        add_setting(model, json, settings,
                    (rq_gguf_key){"rope.scaling.original_context_length",
                                  "original_max_position_embeddings"});
    }
    if (scaling.gain != 1)
        rq_json_add_number(json, settings, "attention_factor",
                           scaling.gain * rq_gguf_yarn_gain(scaling.factor));
    return !delta_net || add_rope_sections(model, json, settings, arena, error);
}

/* A damaged file may claim more layers than it has tensors. */
static size_t listed_layers(const rq_gguf_model *model) {
    return rq_min(model->layers, model->checkpoint->tensor_count);
}

/* The tensors say which layers are which, whichever key the metadata has for it. */
static void add_delta_net(const rq_gguf_model *model, rq_json_builder *json) {
    add_size(json, "linear_value_head_dim", model->sizes.value_dim);
    cJSON *types = rq_json_add_array(json, json->root, "layer_types");
    for (size_t i = 0; i < listed_layers(model); i++)
        rq_json_add_string(json, types, NULL,
                           find(model, RQ_DELTA_OUTPUT, i, ".weight") ? "linear_attention"
                                                                      : "full_attention");
}

/* The pattern is a flag for each layer, or the period of the full ones, where 0 has none. */
static bool add_window_pattern(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                               rq_error *error) {
    const rq_gguf_value *pattern = rq_gguf_setting(model, "attention.sliding_window_pattern");
    if (!pattern || !rq_gguf_setting(model, "attention.sliding_window"))
        return true;
    const double *flags = NULL;
    if (pattern->is_array && !(flags = rq_gguf_load_numbers(model->header, pattern, arena, error)))
        return false;
    const size_t period = rq_gguf_size(pattern, 0);
    cJSON *types = rq_json_add_array(json, json->root, "layer_types");
    for (size_t i = 0; i < listed_layers(model); i++) {
        const bool slides =
            flags ? i < pattern->count && flags[i] != 0 : !period || (i + 1) % period;
        rq_json_add_string(json, types, NULL, slides ? "sliding_attention" : "full_attention");
    }
    return true;
}

/* What the tensors show. */
static void add_structure(const rq_gguf_model *model, rq_json_builder *json) {
    const rq_tensor *embedding = find(model, RQ_TOKEN_TABLE, 0, ".weight");
    add_size(json, "vocab_size", embedding ? rq_tensor_rows(embedding) : 0);
    rq_json_add_bool(json, json->root, "tie_word_embeddings", !find(model, RQ_HEAD, 0, ".weight"));
    if (names(model, RQ_QUERY))
        rq_json_add_bool(json, json->root, "attention_bias", find(model, RQ_QUERY, 0, ".bias"));
    if (names(model, RQ_GATE) && find(model, RQ_UP, 0, ".bias"))
        rq_json_add_bool(json, json->root, "mlp_bias", true);
    if (names(model, RQ_DELTA_OUTPUT))
        add_delta_net(model, json);
}

static bool add_family(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                       rq_error *error) {
    const rq_family *family = model->family;
    cJSON *root = json->root;
    if (find(model, RQ_HEAD, 0, ".bias"))
        return rq_fail(error, "%s: output.bias is not supported: a %s has no bias in its head",
                       model->header->file.path, family->model_class);
    rq_json_add_string(json, rq_json_add_array(json, root, "architectures"), NULL,
                       family->model_class);
    rq_json_add_string(json, root, family->activation_key, rq_activation_name(family->activation));
    add_structure(model, json);
    /* llama.cpp always renormalizes, and only Ollama has a key for it. */
    if (rq_gguf_size(rq_gguf_setting(model, "expert_count"), 0))
        rq_json_add_bool(json, root, "norm_topk_prob",
                         rq_gguf_size(rq_gguf_setting(model, "norm_top_k_prob"), true));
    if (family->gguf.window_period && !add_window_pattern(model, json, arena, error))
        return false;
    if (family->gguf.complete_config)
        family->gguf.complete_config(json);
    return add_rope(model, json, arena, error);
}

bool rq_gguf_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                    rq_error *error) {
    if (!model->architecture)
        return true;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "model_type",
                       model->family ? model->family->model_type : model->architecture);
    add_settings(model, &json);
    if (!names(model, RQ_QUERY_KEY_VALUE)) {
        add_size(&json, "num_key_value_heads", model->sizes.kv_heads);
        add_size(&json, "head_dim", model->sizes.head_dim);
    }
    rq_gguf_add_token_ids(model, &json);
    if (rq_gguf_token_id(model, "eos") >= 0)
        rq_json_add_uint(&json, json.root, "eos_token_id", (size_t)rq_gguf_token_id(model, "eos"));
    const bool ok = !model->family || add_family(model, &json, arena, error);
    file->data = rq_json_finish(&json, true, arena, error);
    return ok && file->data;
}
