/* The architecture of a family that we run: what running it would use. */
#include <string.h>

#include "model/config.h"
#include "model/rope.h"
#include "verify/settings/comparison.h"

#define CHECK "architecture"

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
        {"the part of a head that rope turns", a->ropes[0].dim},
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
    if (!is_near(a->ropes[0].gain, b->ropes[0].gain) &&
        !rq_report_failure(report, failure, error,
                           "rope's attention_factor is %g, and %g in the source", a->ropes[0].gain,
                           b->ropes[0].gain))
        return false;
    for (size_t i = 0; a->ropes[0].dim == b->ropes[0].dim && i < a->ropes[0].dim / 2; i++) {
        if (is_near(a->ropes[0].frequencies[i], b->ropes[0].frequencies[i]))
            continue;
        if (a->ropes[0].theta != b->ropes[0].theta)
            return rq_report_failure(report, failure, error,
                                     "rope_theta is %.9g, and %.9g in the source",
                                     a->ropes[0].theta, b->ropes[0].theta);
        return rq_report_failure(
            report, failure, error,
            "rope_scaling gives pair %zu a frequency of %g, and %g in the source", i,
            a->ropes[0].frequencies[i], b->ropes[0].frequencies[i]);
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

bool rq_compare_running(rq_comparison *comparison, rq_error *error) {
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
