/* The architecture of a family that we run: what running it would use. */
#include <math.h>

#include "model/family.h"
#include "model/rope.h"
#include "verify/settings/comparison.h"

#define CHECK "architecture"

static void describe_sizes(rq_json_builder *json, const rq_architecture *a) {
    const bool drops_groups = a->mixture.kept_groups < a->mixture.groups;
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
        {"the number of learned positions", a->learned_positions},
        {"n_group", drops_groups ? a->mixture.groups : 1},
        {"topk_group", drops_groups ? a->mixture.kept_groups : 1},
        {"q_lora_rank", a->latent.query_rank},
        {"kv_lora_rank", a->latent.rank},
        {"qk_nope_head_dim", a->latent.plain_dim},
        {"v_head_dim", a->latent.value_dim},
        {"hidden_size_per_layer_input", a->layer_input},
        {"LongRoPE's original_max_position_embeddings", a->ropes[0].short_context},
    };
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        rq_json_add_number(json, json->root, sizes[i].key, (double)sizes[i].size);
}

static void describe_features(rq_json_builder *json, const rq_architecture *a) {
    const struct {
        const char *key;
        bool on;
    } features[] = {
        {"a bias in q, k and v", a->qkv_bias},
        {"a bias in o_proj", a->output_bias},
        {"mlp_bias", a->feed_forward_bias},
        {"a norm for each head", a->head_norms},
        {"norms across all heads", a->whole_norms},
        {"a norm for each value head", a->value_norms},
        {"a norm after each block", a->post_norms},
        {"no norm before a block", a->raw_inputs},
        {"norms that are stored less one", a->centred_norms},
        {"gated attention", a->gated_attention},
        {"attention sinks", a->sinks},
        {"rope_interleave", a->ropes[0].adjacent},
        {"a scale for each layer", a->layer_scales},
        {"norm_topk_prob", a->mixture.renormalize},
        {"a sigmoid in the router", a->mixture.sigmoid},
        {"a gate for the shared expert", a->mixture.shared_gate},
        {"a bias in the experts", a->mixture.biased},
        {"enable_moe_block", a->mixture.beside_dense},
    };
    for (size_t i = 0; i < RQ_COUNT(features); i++)
        rq_json_add_bool(json, json->root, features[i].key, features[i].on);
    rq_json_add_string(json, json->root, "the activation", rq_activation_name(a->activation));
}

static void describe_constants(rq_json_builder *json, const rq_architecture *a) {
    const struct {
        const char *key;
        float value;
    } constants[] = {
        {a->norm_type == RQ_LAYER_NORM ? "layer_norm_epsilon" : "rms_norm_eps", a->norm_epsilon},
        {"attn_logit_softcapping", a->attention_cap},
        {"final_logit_softcapping", a->logit_cap},
        /* Over what the sizes give by themselves, so that a size is named once. */
        {"the scale of attention's scores", a->attention_scale / (1 / sqrtf((float)a->head_dim))},
        {"the embedding's scale", a->embedding_scale},
        {"residual_multiplier", a->residual_scale},
        {"logits_scaling", 1 / a->logit_scale},
        {"routed_scaling_factor", a->mixture.scale},
        {"swiglu_limit", a->swiglu_limit},
        {"swiglu_alpha", a->swiglu_alpha},
    };
    for (size_t i = 0; i < RQ_COUNT(constants); i++)
        rq_json_add_number(json, json->root, constants[i].key, constants[i].value);
}

/* The window, where a text can be longer than that, and otherwise 0. */
static size_t felt_window(const rq_architecture *a) {
    const size_t window = rq_sliding_window(a);
    return window < a->max_context ? window : 0;
}

static void describe_layers(rq_json_builder *json, const rq_architecture *a, bool windows) {
    if (windows && felt_window(a))
        rq_json_add_number(json, json->root, "sliding_window", (double)felt_window(a));
    cJSON *sliding = rq_json_add_array(json, json->root, "the sliding layers");
    cJSON *second =
        rq_json_add_array(json, json->root, "the layers that have another rope, or none");
    for (size_t i = 0; i < a->layers; i++) {
        if (windows && felt_window(a) && a->kinds[i].window)
            rq_json_add_number(json, sliding, NULL, (double)i);
        if (a->kinds[i].rope)
            rq_json_add_number(json, second, NULL, (double)i);
    }
}

/* Only the layers that are unlike the rest are named, so that one setting is one difference. */
static void describe_exceptions(rq_json_builder *json, const rq_architecture *a) {
    cJSON *dense = rq_json_add_array(json, json->root, "the layers without experts");
    cJSON *delta = rq_json_add_array(json, json->root, "the linear attention layers");
    cJSON *borrowers = rq_json_add_array(json, json->root, "the layers that borrow keys");
    cJSON *alike = rq_json_add_array(json, json->root, "the layers whose keys are their values");
    cJSON *wide = rq_json_add_array(json, json->root, "the layers with a wider block");
    for (size_t i = 0; i < a->layers; i++) {
        const rq_layer_kind *kind = &a->kinds[i];
        const struct {
            cJSON *list;
            bool has_it;
        } traits[] = {{dense, a->mixture.experts && !kind->mixture},
                      {delta, kind->delta},
                      {borrowers, kind->borrows},
                      {alike, kind->keys_are_values && !kind->borrows},
                      {wide, kind->intermediate != a->intermediate}};
        for (size_t j = 0; j < RQ_COUNT(traits); j++)
            if (traits[j].has_it)
                rq_json_add_number(json, traits[j].list, NULL, (double)i);
    }
    const rq_heads last = a->kinds[a->layers - 1].kv;
    if (last.count != a->kv_heads)
        rq_json_add_number(json, json->root, "num_global_key_value_heads", (double)last.count);
    if (last.dim != a->head_dim)
        rq_json_add_number(json, json->root, "global_head_dim", (double)last.dim);
}

static bool is_near(float a, float b) {
    return fabsf(a - b) <= 1e-5f * fabsf(b);
}

/* Scaling has several spellings, and in a GGUF may be a tensor, so the frequencies decide. */
static bool compare_rope(rq_report *report, const char *whose, const rq_rope *a, const rq_rope *b,
                         rq_error *error) {
    const rq_failure failure = {.check = CHECK};
    if (a->dim != b->dim)
        return true;
    if (!is_near(a->gain, b->gain) &&
        !rq_report_failure(report, failure, error,
                           "%srope's attention_factor is %g, and %g in the source", whose, a->gain,
                           b->gain))
        return false;
    for (size_t i = 0; i < a->dim / 2; i++) {
        const bool long_differs = a->short_context && b->short_context &&
                                  !is_near(a->long_frequencies[i], b->long_frequencies[i]);
        if (is_near(a->frequencies[i], b->frequencies[i]) && !long_differs)
            continue;
        if (a->theta != b->theta)
            return rq_report_failure(report, failure, error,
                                     "%srope_theta is %.9g, and %.9g in the source", whose,
                                     a->theta, b->theta);
        if (long_differs)
            return rq_report_failure(
                report, failure, error,
                "long_factor gives pair %zu a frequency of %g, and %g in the source", i,
                a->long_frequencies[i], b->long_frequencies[i]);
        return rq_report_failure(
            report, failure, error,
            "%srope_scaling gives pair %zu a frequency of %g, and %g in the source", whose, i,
            a->frequencies[i], b->frequencies[i]);
    }
    return true;
}

/* The window of either side that a GGUF between them could not state, or 0. */
static size_t unstated_window(const rq_comparison *comparison) {
    for (int side = 0; comparison->across_gguf && side < RQ_SIDES; side++) {
        const rq_architecture *a = &comparison->sides[side].running->architecture;
        if (felt_window(a) && !a->family->gguf.window_period)
            return felt_window(a);
    }
    return 0;
}

static bool describe_running(rq_comparison *comparison, const rq_compared *side,
                             rq_json_builder *json, rq_error *error) {
    (void)error;
    const rq_architecture *a = &side->running->architecture;
    describe_sizes(json, a);
    describe_features(json, a);
    describe_constants(json, a);
    describe_exceptions(json, a);
    describe_layers(json, a, !unstated_window(comparison));
    if (!unstated_window(comparison))
        rq_json_add_number(json, json->root, "max_position_embeddings", (double)a->max_context);
    /* It matters only past the lengths that we run, and a GGUF cannot say it. */
    if (!comparison->across_gguf && rq_rope_is(&a->ropes[0], "dynamic"))
        rq_describe_as(json, json->root, "dynamic rope's factor",
                       rq_json_get(a->ropes[0].settings, "factor"));
    return true;
}

bool rq_compare_running(rq_comparison *comparison, rq_error *error) {
    const rq_architecture *model = &comparison->sides[RQ_MODEL].running->architecture;
    const rq_architecture *source = &comparison->sides[RQ_SOURCE].running->architecture;
    rq_report *report = comparison->report;
    if (unstated_window(comparison) &&
        !rq_report_gap(report, error,
                       "attention past the sliding window of %zu tokens, which a GGUF of this "
                       "family does not state",
                       unstated_window(comparison)))
        return false;
    return rq_compare_descriptions(comparison, &(rq_json_rules){.check = CHECK}, describe_running,
                                   error) &&
           compare_rope(report, "", &model->ropes[0], &source->ropes[0], error) &&
           compare_rope(report, "the sliding layers' ", &model->ropes[1], &source->ropes[1], error);
}
