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
    m->renormalize =
        rq_read_flag(config, "norm_topk_prob", !rq_is_null(config, "norm_topk_prob"));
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
