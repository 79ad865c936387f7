#include "model/families/decoder.h"

#include <math.h>

#include "base/arith.h"
#include "model/config.h"

/* clang-format off */
const rq_naming rq_decoder_naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_TOKEN_TABLE]       = {"embed_tokens",             "token_embd"},
        [RQ_FINAL_NORM]        = {"norm",                     "output_norm", RQ_GGUF_PLUS_ONE},
        [RQ_HEAD]              = {"lm_head",                  "output"},

        [RQ_ATTENTION_NORM]    = {"input_layernorm",          "attn_norm",   RQ_GGUF_PLUS_ONE},
        [RQ_QUERY]             = {"self_attn.q_proj",         "attn_q",      RQ_GGUF_QUERY_PAIRS},
        [RQ_KEY]               = {"self_attn.k_proj",         "attn_k",      RQ_GGUF_KEY_PAIRS},
        [RQ_VALUE]             = {"self_attn.v_proj",         "attn_v"},
        [RQ_QUERY_NORM]        = {"self_attn.q_norm",         "attn_q_norm", RQ_GGUF_PLUS_ONE},
        [RQ_KEY_NORM]          = {"self_attn.k_norm",         "attn_k_norm", RQ_GGUF_PLUS_ONE},
        [RQ_ATTENTION_OUTPUT]  = {"self_attn.o_proj",         "attn_output"},

        [RQ_FEED_FORWARD_NORM] = {"post_attention_layernorm", "ffn_norm",    RQ_GGUF_PLUS_ONE},
        [RQ_GATE]              = {"mlp.gate_proj",            "ffn_gate"},
        [RQ_UP]                = {"mlp.up_proj",              "ffn_up"},
        [RQ_DOWN]              = {"mlp.down_proj",            "ffn_down"},

        [RQ_ROUTER]            = {"mlp.gate",                    "ffn_gate_inp"},
        [RQ_EXPERTS_GATE]      = {"mlp.experts.gate_proj",       "ffn_gate_exps"},
        [RQ_EXPERTS_UP]        = {"mlp.experts.up_proj",         "ffn_up_exps"},
        [RQ_EXPERTS_DOWN]      = {"mlp.experts.down_proj",       "ffn_down_exps"},
        [RQ_SHARED_ROUTER]     = {"mlp.shared_expert_gate",      "ffn_gate_inp_shexp"},
        [RQ_SHARED_GATE]       = {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
        [RQ_SHARED_UP]         = {"mlp.shared_expert.up_proj",   "ffn_up_shexp"},
        [RQ_SHARED_DOWN]       = {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    },
};
/* clang-format on */

static void read_heads(rq_config_reader *config, rq_architecture *a, const rq_usual_sizes *usual) {
    a->heads = rq_read_size(config, "num_attention_heads", usual->heads, RQ_MAX_HEADS);
    const bool grouped = usual->kv_heads && !rq_is_null(config, "num_key_value_heads");
    a->kv_heads = rq_read_size(config, "num_key_value_heads", grouped ? usual->kv_heads : a->heads,
                               RQ_MAX_HEADS);
    a->head_dim =
        rq_read_size(config, "head_dim", usual->head_dim ? usual->head_dim : a->hidden / a->heads,
                     RQ_MAX_HEAD_DIM);
    if (a->heads % a->kv_heads)
        rq_refuse(config, "num_key_value_heads must divide num_attention_heads");
    if (a->heads * a->head_dim > RQ_MAX_WIDTH)
        rq_refuse(config, "all heads together must be at most %d wide", RQ_MAX_WIDTH);
}

static void read_trunk(rq_config_reader *config, rq_architecture *a, const rq_usual_sizes *usual) {
    a->layers = rq_read_size(config, "num_hidden_layers", usual->layers, RQ_MAX_LAYERS);
    a->hidden = rq_read_size(config, "hidden_size", usual->hidden, RQ_MAX_WIDTH);
    a->vocabulary = rq_read_size(config, "vocab_size", usual->vocabulary, RQ_MAX_ITEMS);
    read_heads(config, a, usual);
    a->max_context =
        rq_read_size(config, "max_position_embeddings", usual->max_context, RQ_MAX_ITEMS);
    a->gated_feed_forward = true;
}

void rq_read_decoder(rq_config_reader *config, rq_architecture *a, rq_usual_sizes usual) {
    read_trunk(config, a, &usual);
    a->intermediate = rq_read_size(config, "intermediate_size", usual.intermediate, RQ_MAX_WIDTH);
}

void rq_read_experts(rq_config_reader *config, rq_architecture *a, const char *const *count_keys,
                     const char *routes_key, const rq_usual_sizes *usual) {
    rq_mixture_sizes *m = &a->mixture;
    while (count_keys[1] && !rq_config_get(config->json, *count_keys))
        count_keys++;
    m->experts = rq_read_size(config, *count_keys, usual->experts, RQ_MAX_EXPERTS);
    m->routes = rq_read_size(config, routes_key, usual->routes, rq_min(m->experts, RQ_MAX_ROUTES));
    if (m->width == 1 || a->hidden == 1)
        rq_refuse(config, "an expert's matrices need more than one row");
}

static const char *const expert_keys[] = {"num_local_experts", "num_experts", NULL};

void rq_read_all_mixtures(rq_config_reader *config, rq_architecture *a, rq_usual_sizes usual) {
    read_trunk(config, a, &usual);
    a->mixture.width = rq_read_size(config, "intermediate_size", usual.intermediate, RQ_MAX_WIDTH);
    a->mixture.renormalize = true;
    rq_read_experts(config, a, expert_keys, "num_experts_per_tok", &usual);
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].mixture = true;
}

rq_gguf_entries rq_all_mixtures_entries(rq_config_reader *config, const rq_architecture *a) {
    (void)config;
    return (rq_gguf_entries){{{"feed_forward_length", .value = (double)a->mixture.width}}};
}

void rq_read_mixture_decoder(rq_config_reader *config, rq_architecture *a, rq_usual_sizes usual,
                             size_t step, const cJSON *dense_layers) {
    read_trunk(config, a, &usual);
    a->mixture.width =
        rq_read_size(config, "moe_intermediate_size", usual.expert_width, RQ_MAX_WIDTH);
    rq_read_experts(config, a, expert_keys, "num_experts_per_tok", &usual);
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].mixture = (i + 1) % step == 0;
    const cJSON *item;
    cJSON_ArrayForEach(item, dense_layers) {
        uint64_t layer;
        if (rq_json_uint(item, &layer) && layer < a->layers)
            a->kinds[layer].mixture = false;
    }
    for (size_t i = 0; i < a->layers && !a->intermediate; i++)
        if (!a->kinds[i].mixture)
            a->intermediate =
                rq_read_size(config, "intermediate_size", usual.intermediate, RQ_MAX_WIDTH);
}

void rq_read_scales(rq_config_reader *config, rq_architecture *a, double usual_epsilon) {
    a->norm_epsilon = (float)rq_read_positive(config, "rms_norm_eps", usual_epsilon);
    a->attention_scale = 1 / sqrtf((float)a->head_dim);
}

void rq_read_only_rope(rq_config_reader *config, rq_architecture *a, rq_usual_rope usual) {
    usual.theta = rq_read_positive(config, "rope_theta", usual.theta);
    rq_read_rope(config, a, &a->ropes[0], rq_rope_settings(config->json), usual);
}

void rq_read_decoder_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-6);
    rq_read_only_rope(config, a, (rq_usual_rope){.theta = 10000});
}

uint32_t rq_read_window(rq_config_reader *config, size_t usual) {
    if (rq_is_null(config, "sliding_window") ||
        (!usual && !rq_config_get(config->json, "sliding_window")))
        return 0;
    return (uint32_t)rq_read_size(config, "sliding_window", usual, RQ_MAX_ITEMS);
}

void rq_slide_layers(rq_config_reader *config, rq_architecture *a, uint32_t window, bool *sliding) {
    rq_read_layer_types(config, "sliding_attention", a->layers, sliding);
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].window = sliding[i] ? window : 0;
}

/* The older spelling has `rope_scaling` for the full layers. Where a config has both spellings, as
 * mlx-lm needs, that scaling wins. */
void rq_read_ropes_by_type(rq_config_reader *config, rq_architecture *a, const bool *sliding,
                           double full_theta, double sliding_theta) {
    const cJSON *by_type = rq_config_get(config->json, "rope_parameters");
    const cJSON *older = rq_config_get(config->json, "rope_scaling");
    const cJSON *full = rq_json_get(by_type, "full_attention");
    if (by_type && by_type->child && !full)
        rq_refuse(config, "rope_parameters must have settings for full_attention");
    const double theta = rq_read_positive_in(config, full, "rope_theta", full_theta);
    rq_read_rope(config, a, &a->ropes[0], older && older->child ? older : full,
                 (rq_usual_rope){.theta = theta});
    rq_read_rope(config, a, &a->ropes[1], rq_json_get(by_type, "sliding_attention"),
                 (rq_usual_rope){.theta = sliding_theta});
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].rope = sliding[i];
}
