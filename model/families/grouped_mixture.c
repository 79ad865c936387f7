#include "model/families/grouped_mixture.h"

/* clang-format off */
const rq_naming rq_grouped_mixture_naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_CHOICE_BIAS] = {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
        [RQ_SHARED_GATE] = {"mlp.shared_experts.gate_proj",     "ffn_gate_shexp"},
        [RQ_SHARED_UP]   = {"mlp.shared_experts.up_proj",       "ffn_up_shexp"},
        [RQ_SHARED_DOWN] = {"mlp.shared_experts.down_proj",     "ffn_down_shexp"},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

static void read_routing(rq_config_reader *config, rq_mixture_sizes *m, rq_usual_groups usual) {
    m->sigmoid = true;
    m->renormalize = rq_read_flag(config, "norm_topk_prob", !rq_is_null(config, "norm_topk_prob"));
    m->scale = (float)rq_read_positive(config, "routed_scaling_factor", usual.scale);
    m->groups = rq_read_size(config, "n_group", usual.groups, m->experts);
    m->kept_groups = rq_read_size(config, "topk_group", usual.kept_groups, m->groups);
    const size_t members = m->experts / m->groups;
    if (m->experts % m->groups || members < 2)
        rq_refuse(config, "n_group must part the experts into equal groups of at least 2");
    if (m->kept_groups * members < m->routes)
        rq_refuse(config, "topk_group leaves fewer experts than num_experts_per_tok");

    /* transformers ignores these, where the models' own code and other engines follow them. */
    rq_require_text(config, "scoring_func", "sigmoid");
    rq_require_text(config, "topk_method", "noaux_tc");
    if (rq_read_size(config, "moe_layer_freq", 1, SIZE_MAX) != 1)
        rq_refuse(config, "a model whose moe_layer_freq is not 1 converts, but does not run");
}

void rq_read_grouped_mixture(rq_config_reader *config, rq_architecture *a,
                             const rq_usual_sizes *sizes, rq_usual_groups usual) {
    static const char *const count_keys[] = {"num_local_experts", "n_routed_experts", NULL};
    const size_t dense =
        rq_read_count(config, "first_k_dense_replace", usual.dense_layers, RQ_MAX_LAYERS);
    if (dense >= a->layers)
        return;
    for (size_t i = dense; i < a->layers; i++)
        a->kinds[i].mixture = true;
    a->intermediate = dense ? a->intermediate : 0;

    rq_mixture_sizes *m = &a->mixture;
    m->width = rq_read_size(config, "moe_intermediate_size", sizes->expert_width, RQ_MAX_WIDTH);
    m->shared_width =
        m->width * rq_read_count(config, "n_shared_experts", 1, RQ_MAX_WIDTH / m->width);
    rq_read_experts(config, a, count_keys, "num_experts_per_tok", sizes);
    read_routing(config, m, usual);
}

enum { GGUF_SIGMOID = 2 };

bool rq_is_no_grouped_mixture(const rq_gguf_facts *facts, bool is_usual) {
    const double gating = rq_gguf_fact(facts, "expert_gating_func");
    return !(gating > 0 ? gating == GGUF_SIGMOID : is_usual) ||
           !rq_gguf_holds(facts, "blk.0.attn_norm.weight");
}

const char *rq_grouped_mixture_obstacle(const rq_architecture *a) {
    if (!a->mixture.experts)
        return "a mixture whose first_k_dense_replace leaves it no experts";
    return a->mixture.shared_width ? NULL : "a mixture without n_shared_experts";
}

rq_gguf_entries rq_grouped_mixture_entries(rq_config_reader *config, const rq_architecture *a) {
    (void)config;
    const rq_mixture_sizes *m = &a->mixture;
    const bool drops_groups = m->kept_groups < m->groups; /* llama.cpp asserts that it does */
    const size_t shared = m->shared_width / m->width;
    size_t dense = 0;
    while (!a->kinds[dense].mixture)
        dense++;
    return (rq_gguf_entries){{
        {"leading_dense_block_count", .value = (double)dense},
        {"expert_shared_count", .value = (double)shared},
        {"expert_group_count", .value = drops_groups ? (double)m->groups : 1},
        {"expert_group_used_count", .value = drops_groups ? (double)m->kept_groups : 1},
        {"expert_gating_func", .value = GGUF_SIGMOID},
        {"expert_weights_scale", RQ_GGUF_REAL, .value = m->scale},
        {"expert_weights_norm", RQ_GGUF_FLAG, .value = m->renormalize},
    }};
}

const rq_gguf_key rq_grouped_mixture_keys[] = {
    {"expert_count", "n_routed_experts"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_shared_feed_forward_length", NULL},
    {"nextn_predict_layers", "num_nextn_predict_layers"},
    {0},
};

/* Where a key is absent, llama.cpp's defaults are not transformers'. */
void rq_complete_grouped_mixture(rq_json_builder *config, const rq_gguf_facts *facts) {
    const double groups = rq_gguf_fact(facts, "expert_group_count");
    const double scale = rq_gguf_fact(facts, "expert_weights_scale");
    rq_config_put(config, "first_k_dense_replace",
                  rq_gguf_fact_or(facts, "leading_dense_block_count", 0));
    rq_config_put(config, "n_group", groups > 1 ? groups : 1);
    rq_config_put(config, "topk_group",
                  groups > 1 ? rq_gguf_fact(facts, "expert_group_used_count") : 1);
    rq_json_add_float(config, config->root, "routed_scaling_factor", scale > 0 ? scale : 1);
    rq_json_add_bool(config, config->root, "norm_topk_prob",
                     rq_gguf_fact(facts, "expert_weights_norm") > 0);
}
