/* The architecture. Of a family that we run, that is what running it would use. Of any other, it is
 * every key of config.json but those known to change nothing. */
#include <string.h>

#include "formats/config.h"
#include "formats/names.h"
#include "runtime/model.h"
#include "runtime/rope.h"
#include "verify/settings/comparison.h"

#define CHECK "architecture"
#define CONFIG "config.json"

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
    "eos_token_id", "do_sample", "temperature", "top_[kp]", "repetition_penalty", NULL,
};

/* Of a family that we run, these are all that its description leaves out. */
static const char *const about_other_towers[] = {"*vision*", "*image*", "*video*", "*audio*", "id2label", NULL};
/* clang-format on */

static void describe_sizes(rq_json_builder *json, const rq_architecture *a) {
    const struct {
        const char *key;
        size_t size;
    } sizes[] = {
        {"num_hidden_layers", a->layers},
        {"hidden_size", a->hidden},
        {"intermediate_size", a->intermediate},
        {"vocab_size", a->vocabulary},
        {"num_attention_heads", a->heads},
        {"num_key_value_heads", a->kv_heads},
        {"head_dim", a->head_dim},
        {"the part of a head that rope turns", a->rotary_dim},
        {"num_experts", a->mixture.experts},
        {"num_experts_per_tok", a->mixture.routes},
        {"moe_intermediate_size", a->mixture.width},
        {"shared_expert_intermediate_size", a->mixture.shared_width},
        {"the number of linear attention layers", a->delta.layers},
        {"linear_num_key_heads", a->delta.key_heads},
        {"linear_num_value_heads", a->delta.value_heads},
        {"linear_key_head_dim", a->delta.key_dim},
        {"linear_value_head_dim", a->delta.value_dim},
        {"linear_conv_kernel_dim", a->delta.taps},
    };
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        rq_json_add_number(json, json->root, sizes[i].key, (double)sizes[i].size);
}

static void describe_features(rq_json_builder *json, const rq_architecture *a) {
    const struct {
        const char *key;
        bool on;
    } features[] = {
        {"a bias in q, k and v", a->qkv_bias},   {"a bias in o_proj", a->output_bias},
        {"mlp_bias", a->feed_forward_bias},      {"a norm for each head", a->head_norms},
        {"gated attention", a->gated_attention}, {"norm_topk_prob", a->mixture.renormalize},
    };
    for (size_t i = 0; i < RQ_COUNT(features); i++)
        rq_json_add_bool(json, json->root, features[i].key, features[i].on);
    rq_json_add_number(json, json->root, "rms_norm_eps", a->norm_epsilon);
}

/* What matters only past the lengths that we run, and that a GGUF cannot say. */
static void describe_long_texts(rq_json_builder *json, const rq_model *model) {
    const cJSON *config = model->checkpoint->config, *rope = rq_rope_settings(config);
    if (strcmp(rq_rope_type(rope), "dynamic") == 0)
        rq_describe_as(json, json->root, "dynamic rope's factor", rq_json_get(rope, "factor"));
    if (!model->architecture.is_windowed)
        return;
    rq_json_add_number(json, json->root, "sliding_window", (double)model->architecture.max_context);
    static const char *const keys[] = {"max_position_embeddings", "max_window_layers"};
    for (size_t i = 0; i < RQ_COUNT(keys); i++)
        rq_describe_as(json, json->root, keys[i], rq_config_get(config, keys[i]));
}

static bool is_near(float a, float b) {
    return fabsf(a - b) <= 1e-5f * fabsf(b);
}

/* Scaling has several spellings, and in a GGUF may be a tensor, so the frequencies decide. */
static bool compare_rope(rq_report *report, const rq_architecture *a, const rq_architecture *b,
                         rq_error *error) {
    const rq_failure failure = {.check = CHECK};
    if (!is_near(a->rope_gain, b->rope_gain) &&
        !rq_report_failure(report, failure, error,
                           "rope's attention_factor is %g, and %g in the source", a->rope_gain,
                           b->rope_gain))
        return false;
    for (size_t i = 0; a->rotary_dim == b->rotary_dim && i < a->rotary_dim / 2; i++) {
        if (is_near(a->rope_frequencies[i], b->rope_frequencies[i]))
            continue;
        if (a->rope_theta != b->rope_theta)
            return rq_report_failure(report, failure, error,
                                     "rope_theta is %.9g, and %.9g in the source", a->rope_theta,
                                     b->rope_theta);
        return rq_report_failure(
            report, failure, error,
            "rope_scaling gives pair %zu a frequency of %g, and %g in the source", i,
            a->rope_frequencies[i], b->rope_frequencies[i]);
    }
    return true;
}

/* The side that has a sliding window, or NULL. */
static const rq_architecture *windowed(const rq_comparison *comparison) {
    for (int side = 0; side < RQ_SIDES; side++)
        if (comparison->sides[side].running->architecture.is_windowed)
            return &comparison->sides[side].running->architecture;
    return NULL;
}

static bool describe_running(rq_comparison *comparison, const rq_compared *side,
                             rq_json_builder *json, rq_error *error) {
    (void)error;
    const rq_architecture *a = &side->running->architecture;
    describe_sizes(json, a);
    describe_features(json, a);
    if (comparison->across_gguf ? !windowed(comparison) : !a->is_windowed)
        rq_json_add_number(json, json->root, "max_position_embeddings", (double)a->max_context);
    if (!comparison->across_gguf)
        describe_long_texts(json, side->running);
    return true;
}

static bool compare_running(rq_comparison *comparison, rq_error *error) {
    if (comparison->across_gguf && windowed(comparison) &&
        !rq_report_gap(comparison->report, error,
                       "attention past the sliding window of %zu tokens, which a GGUF of this "
                       "family does not state",
                       windowed(comparison)->max_context))
        return false;
    return rq_compare_descriptions(comparison, &(rq_json_rules){.check = CHECK}, describe_running,
                                   error) &&
           compare_rope(comparison->report, &comparison->sides[RQ_MODEL].running->architecture,
                        &comparison->sides[RQ_SOURCE].running->architecture, error);
}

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

/* Transformers has spelt rope in three ways: as keys of the config, under one key, and under that
 * key once for each type of layer. */
static void describe_rope(rq_json_builder *json, cJSON *parent, const cJSON *section) {
    const cJSON *older = rq_json_get(section, "rope_scaling");
    const cJSON *settings = older && older->child ? older : rq_json_get(section, "rope_parameters");
    if (!settings && !rq_json_get(section, "rope_theta"))
        return;
    cJSON *rope = rq_json_add_object(json, parent, "rope");
    rq_json_add_number(json, rope, "partial_rotary_factor", 1);
    for (const char *const *key = rope_keys; *key; key++)
        rq_describe_as(json, rope, *key, rq_json_get(section, *key));
    const cJSON *full = rq_json_get(settings, "full_attention");
    const cJSON *sliding = rq_json_get(settings, "sliding_attention");
    const bool by_layer = full && cJSON_GetArraySize(settings) == 2 &&
                          cJSON_GetArraySize(sliding) == 2 &&
                          strcmp(rq_rope_type(sliding), "default") == 0;
    describe_rope_settings(json, rope, by_layer ? full : settings);
    if (by_layer)
        rq_describe_as(json, rope, "rope_local_base_freq", rq_json_get(sliding, "rope_theta"));
}

static void describe_section(rq_json_builder *json, cJSON *parent, const cJSON *section,
                             bool has_head) {
    const bool has_rope = rq_json_get(section, "rope_theta") ||
                          rq_json_get(section, "rope_parameters") ||
                          rq_json_get(section, "rope_scaling");
    for (const cJSON *item = section->child; item; item = item->next) {
        const char *key = item->string;
        if ((has_rope && rq_matches_any(key, rope_keys)) || strcmp(key, "rope_scaling") == 0 ||
            strcmp(key, "rope_parameters") == 0 ||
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
static bool compare_keys(rq_comparison *comparison, const char *const *only, rq_error *error) {
    const char *versions[RQ_SIDES];
    for (int side = 0; side < RQ_SIDES; side++)
        versions[side] =
            rq_json_string(comparison->sides[side].checkpoint->config, "transformers_version");
    const bool other_writers =
        comparison->sides[RQ_MODEL].from_gguf != comparison->sides[RQ_SOURCE].from_gguf ||
        strcmp(versions[RQ_MODEL] ? versions[RQ_MODEL] : "",
               versions[RQ_SOURCE] ? versions[RQ_SOURCE] : "") != 0;
    rq_json_rules rules = {CHECK, CONFIG, ignored, .only = only};
    for (int side = 0; side < RQ_SIDES; side++)
        rules.may_lack[side] = other_writers || (only && comparison->sides[side].language_only);
    return rq_compare_descriptions(comparison, &rules, describe_keys, error);
}

/* Text has the same position on each of rope's axes, so these matter only with images. */
static bool compare_rope_axes(rq_comparison *comparison, rq_error *error) {
    static const char *const keys[] = {"mrope_section", NULL};
    const rq_json_rules rules = {CHECK, CONFIG, .only = keys, .may_lack = {true, true}};
    return rq_compare_json(
        comparison, &rules, rq_rope_settings(comparison->sides[RQ_MODEL].checkpoint->config),
        rq_rope_settings(comparison->sides[RQ_SOURCE].checkpoint->config), error);
}

static bool compare(rq_comparison *comparison, const rq_error *why_not, rq_error *error) {
    const rq_compared *model = &comparison->sides[RQ_MODEL],
                      *source = &comparison->sides[RQ_SOURCE];
    const bool both_run = model->running && source->running;
    const bool has_own_code = rq_json_get(model->checkpoint->config, "auto_map") ||
                              rq_json_get(source->checkpoint->config, "auto_map");
    if (both_run && comparison->across_gguf)
        return compare_running(comparison, error);
    if (both_run && !has_own_code)
        return compare_running(comparison, error) &&
               compare_keys(comparison, about_other_towers, error) &&
               compare_rope_axes(comparison, error);

    rq_report *report = comparison->report;
    const size_t earlier = report->failure_count;
    if (!(comparison->both_gguf
              ? rq_compare_descriptions(comparison, &(rq_json_rules){.check = CHECK},
                                        rq_describe_gguf_architecture, error)
              : compare_keys(comparison, NULL, error)))
        return false;
    return report->failure_count > earlier || model->running || !source->running ||
           rq_report_failure(report, (rq_failure){.check = CHECK}, error,
                             "the source runs, and the model does not: %s", why_not->message);
}

/* An engine rounds these too where the config says so, and nothing here does. */
static bool rounds_activations(const cJSON *config) {
    const cJSON *settings = rq_config_get(config, "quantization_config"), *group;
    cJSON_ArrayForEach(group, rq_json_get(settings, "config_groups")) {
        if (rq_json_get(group, "input_activations") || rq_json_get(group, "output_activations"))
            return true;
    }
    return rq_json_get(settings, "activation_scheme") || rq_json_get(settings, "kv_cache_scheme");
}

bool rq_compare_configs(rq_comparison *comparison, rq_error *error) {
    const rq_checkpoint *model = comparison->sides[RQ_MODEL].checkpoint;
    const rq_checkpoint *source = comparison->sides[RQ_SOURCE].checkpoint;
    if (!source->config)
        return !model->config ||
               rq_report_gap(comparison->report, error, "the config, since the source has none");
    if (!model->config)
        return rq_report_failure(comparison->report, (rq_failure){CHECK, .file = CONFIG}, error,
                                 "the source has a " CONFIG ", and the model has none");
    if (rounds_activations(model->config) &&
        !rq_report_gap(comparison->report, error,
                       "the rounding of activations that quantization_config asks for"))
        return false;
    rq_error why_not;
    comparison->sides[RQ_MODEL].running = rq_model_open(model, 0, &why_not);
    comparison->sides[RQ_SOURCE].running = rq_model_open(source, 0, &(rq_error){0});
    return compare(comparison, &why_not, error);
}
