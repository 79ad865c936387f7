/* Two configs key by key, less the keys that are known to change nothing. */
#include <string.h>

#include "formats/names.h"
#include "model/families/others/traits.h"
#include "model/rope.h"
#include "verify/settings/comparison.h"

/* clang-format off */
static const char *const ignored[] = {
    /* How it is stored or computed, and who wrote it. */
    "_*", "dtype", "torch_dtype", "quantization", "quantization_config", "compression_config",
    "*_version", "name_or_path", "use_cache", "cache_implementation", "attn_implementation",
    "pretraining_tp", "output_attentions", "output_hidden_states", "output_router_logits",
    "return_dict", "torchscript", "transformers.js_config", "transformers_weights", "unsloth_*",
    /* Training. */
    "*dropout*", "*pdrop", "*layerdrop", "*drop_path*", "initializer_*", "init_std",
    "gradient_checkpointing", "*loss_coef", "*loss_weight",
    /* Other parts compare these. */
    "eos_token_id", "max_length", "do_sample", "temperature", "top_[kp]", "repetition_penalty", NULL,
};
/* clang-format on */

static const char *const rope_keys[] = {"rope_theta", "partial_rotary_factor",
                                        "rope_local_base_freq", NULL};

static void describe_rope_settings(rq_json_builder *json, cJSON *rope, const cJSON *settings) {
    const cJSON *item;
    cJSON_ArrayForEach(item, settings) {
        if (item->string && strcmp(item->string, "type") != 0)
            rq_describe_as(json, rope, item->string, item);
    }
    rq_json_add_string(json, rope, "rope_type", rq_rope_type(settings));
}

/* Older files give the sliding layers only a base, and no scaling. */
static void describe_other_layers(rq_json_builder *json, cJSON *rope, const cJSON *by_layer) {
    for (const cJSON *type = by_layer->child; type; type = type->next) {
        const bool slides = strcmp(type->string, "sliding_attention") == 0;
        if (slides)
            rq_describe_as(json, rope, "rope_local_base_freq", rq_json_get(type, "rope_theta"));
        const bool is_plain =
            cJSON_GetArraySize(type) <= 2 && strcmp(rq_rope_type(type), "default") == 0;
        if (strcmp(type->string, "full_attention") != 0 && !(slides && is_plain))
            rq_describe_as(json, rope, type->string, type);
    }
}

/* Transformers has spelt rope in three ways: as keys of the config, under one key, and under that
 * key once for each type of layer. */
static void describe_rope(rq_json_builder *json, cJSON *parent, const cJSON *section) {
    const cJSON *older = rq_json_get(section, "rope_scaling");
    const cJSON *newer = rq_json_get(section, "rope_parameters");
    const cJSON *full = rq_json_get(newer, "full_attention");
    if (!older && !newer && !rq_json_get(section, "rope_theta"))
        return;
    cJSON *rope = rq_json_add_object(json, parent, "rope");
    rq_json_add_number(json, rope, "partial_rotary_factor", 1);
    for (const char *const *key = rope_keys; *key; key++)
        rq_describe_as(json, rope, *key, rq_json_get(section, *key));
    describe_rope_settings(json, rope, older && older->child ? older : full ? full : newer);
    if (full)
        describe_other_layers(json, rope, newer);
}

static double number(const cJSON *section, const char *key) {
    return cJSON_GetNumberValue(rq_json_get(section, key));
}

static bool follows_pattern(const cJSON *layer_types, double pattern) {
    double layer = 0;
    const cJSON *type;
    cJSON_ArrayForEach(type, layer_types) {
        const bool is_full =
            cJSON_IsString(type) && strcmp(type->valuestring, "full_attention") == 0;
        if (is_full != (fmod(++layer, pattern) == 0))
            return false;
    }
    return layer > 0;
}

/* Whether a key only repeats what others say, as some do that mlx-lm needs. */
static bool is_implied(const cJSON *section, const cJSON *item) {
    const double value = cJSON_GetNumberValue(item);
    if (strcmp(item->string, "head_dim") == 0)
        return value ==
               floor(number(section, "hidden_size") / number(section, "num_attention_heads"));
    const rq_mlx_family family = rq_traits_of(section).mlx;
    if (family.required_key && strcmp(item->string, family.required_key) == 0)
        return value == family.derive(section);
    if (strcmp(item->string, "num_hidden_layers") == 0)
        return value == number(section, "encoder_layers");
    if (strcmp(item->string, "vocab_size") == 0)
        return value == number(rq_json_get(section, "text_config"), "vocab_size");
    return strcmp(item->string, "sliding_window_pattern") == 0 &&
           follows_pattern(rq_json_get(section, "layer_types"), value);
}

static void describe_section(rq_json_builder *json, cJSON *parent, const cJSON *section,
                             bool has_head) {
    const bool has_rope = rq_json_get(section, "rope_theta") ||
                          rq_json_get(section, "rope_parameters") ||
                          rq_json_get(section, "rope_scaling");
    for (const cJSON *item = section->child; item; item = item->next) {
        const char *key = item->string;
        if (is_implied(section, item) || (has_rope && rq_matches_any(key, rope_keys)) ||
            strcmp(key, "rope_scaling") == 0 || strcmp(key, "rope_parameters") == 0 ||
            (has_head && strcmp(key, "tie_word_embeddings") == 0))
            continue;
        if (cJSON_IsObject(item) && rq_ends_with(key, "_config"))
            describe_section(json, rq_json_add_object(json, parent, key), item, has_head);
        else
            rq_describe_as(json, parent,
                           strcmp(key, "num_local_experts") == 0 ? "num_experts" : key, item);
    }
    describe_rope(json, parent, section);
}

/* Where either side stores a head, comparing the tensors settles whether it is tied. */
static bool describe_keys(rq_comparison *comparison, const rq_compared *side, rq_json_builder *json,
                          rq_error *error) {
    (void)error;
    bool has_head = false;
    for (int i = 0; i < RQ_SIDES; i++)
        has_head |=
            rq_checkpoint_find_logical(comparison->sides[i].checkpoint, RQ_HEAD_NAME) != NULL;
    describe_section(json, json->root, side->checkpoint->config, has_head);
    return true;
}

/* Each version of transformers leaves out other keys, whose defaults we do not know. Between two
 * files of one version, a key that one lacks was taken out or put in. */
bool rq_compare_config_keys(rq_comparison *comparison, const char *const *only, rq_error *error) {
    const char *versions[RQ_SIDES];
    for (int side = 0; side < RQ_SIDES; side++)
        versions[side] =
            rq_json_string(comparison->sides[side].checkpoint->config, "transformers_version");
    const bool other_writers =
        comparison->sides[RQ_MODEL].from_gguf != comparison->sides[RQ_SOURCE].from_gguf ||
        strcmp(versions[RQ_MODEL] ? versions[RQ_MODEL] : "",
               versions[RQ_SOURCE] ? versions[RQ_SOURCE] : "") != 0;
    rq_json_rules rules = {"architecture", "config.json", ignored, .only = only};
    for (int side = 0; side < RQ_SIDES; side++)
        rules.may_lack[side] = other_writers || (only && comparison->sides[side].language_only);
    /* A version adds keys. Since it keeps those that it does not know, one that is gone was lost.
     */
    if (!comparison->across_gguf && !comparison->sides[RQ_MODEL].language_only)
        rules.may_lack[RQ_MODEL] = false;
    return rq_compare_descriptions(comparison, &rules, describe_keys, error);
}
