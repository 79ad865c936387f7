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

void rq_gguf_copy_setting(const rq_gguf_model *model, rq_json_builder *json, cJSON *parent,
                          rq_gguf_key key) {
    const rq_gguf_value *value = rq_gguf_setting(model, key.gguf);
    if (!key.hf || !value || isnan(value->number))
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
            rq_gguf_copy_setting(model, json, json->root, *key);
    for (const rq_gguf_key *key = own; key && key->gguf; key++)
        rq_gguf_copy_setting(model, json, json->root, *key);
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
    /* llama.cpp always renormalizes a softmax's scores, and only Ollama has a key for it. */
    if (rq_gguf_size(rq_gguf_setting(model, "expert_count"), 0) && !names(model, RQ_CHOICE_BIAS))
        rq_json_add_bool(json, root, "norm_topk_prob",
                         rq_gguf_size(rq_gguf_setting(model, "norm_top_k_prob"), true));
    if (family->gguf.window_period && !add_window_pattern(model, json, arena, error))
        return false;
    if (!rq_gguf_add_rope_config(model, json, arena, error))
        return false;
    const rq_gguf_facts facts = rq_gguf_facts_of(model);
    if (family->gguf.complete_config)
        family->gguf.complete_config(json, &facts);
    return true;
}

bool rq_gguf_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                    rq_error *error) {
    if (!model->architecture)
        return true;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "model_type",
                       model->family ? model->family->model_type : model->architecture);
    add_settings(model, &json);
    if (!names(model, RQ_POSITION_TABLE)) {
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
