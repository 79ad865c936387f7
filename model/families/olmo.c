/* OLMo 2 norms each block's result instead of its input, and its queries and keys across all heads.
 * OLMo 3 adds sliding layers, which have a rope of their own. */
#include "model/config.h"
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_ATTENTION_POST_NORM]    = {"post_attention_layernorm",   "post_attention_norm"},
        [RQ_FEED_FORWARD_POST_NORM] = {"post_feedforward_layernorm", "post_ffw_norm"},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

enum { OLMO3_PERIOD = 4, OLMO3_THETA = 500000 };

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.max_context = 2048});
    a->raw_inputs = a->post_norms = a->head_norms = a->whole_norms = true;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
}

static void read_olmo2_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-5);
    rq_read_only_rope(config, a, (rq_usual_rope){.theta = 10000});
}

static void read_olmo3_arithmetic(rq_config_reader *config, rq_architecture *a) {
    const double usual_theta = OLMO3_THETA,
                 theta = rq_read_positive(config, "rope_theta", usual_theta);
    bool sliding[RQ_MAX_LAYERS];
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = (i + 1) % OLMO3_PERIOD;
    rq_read_scales(config, a, 1e-5);
    rq_slide_layers(config, a, rq_read_window(config, 4096), sliding);
    rq_read_ropes_by_type(config, a, sliding, theta, theta);

    /* transformers gives the sliding layers its default, and other engines give them this key. */
    const cJSON *by_type = rq_config_get(config->json, "rope_parameters");
    if (theta != usual_theta &&
        !rq_json_get(rq_json_get(by_type, "sliding_attention"), "rope_theta"))
        rq_refuse(config, "an OLMo 3 with its own rope_theta must give one for sliding_attention "
                          "in rope_parameters");
}

static const char *obstacle(const rq_architecture *a) {
    if (a->heads * a->head_dim != a->hidden)
        return "an OLMo whose heads do not add up to hidden_size";
    for (size_t i = 0; i < a->layers; i++)
        if (a->kinds[i].rope && !a->kinds[i].window)
            return "an OLMo 3 whose sliding layers have no sliding_window";
    const rq_rope *sliding = &a->ropes[1];
    return rq_sliding_window(a) &&
                   (sliding->theta != a->ropes[0].theta || !rq_rope_is(sliding, "default"))
               ? "an OLMo 3 whose sliding layers have their own rope_theta, or rope scaling"
               : NULL;
}

static const rq_traits olmo2_traits = {.mlx = {RQ_MLX_AS_STORED, .scalings = {"linear", "yarn"}}};

const rq_family rq_olmo2 = {
    .model_type = "olmo2",
    .tried = "OLMo-2-0425-1B-Instruct",
    .model_class = "Olmo2ForCausalLM",
    .base_class = "Olmo2Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_olmo2_arithmetic,
    .gguf = {"olmo2", .needs_own_head = true, .obstacle = obstacle},
    .traits = &olmo2_traits,
};

static const rq_gguf_key olmo3_keys[] = {{"attention.sliding_window", "sliding_window"}, {0}};

static void complete_olmo3_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    const double theta = rq_gguf_fact_or(facts, "rope.freq_base", 1e4);
    if (theta != OLMO3_THETA)
        rq_config_part_ropes(config, theta, theta);
}

static const rq_traits olmo3_traits = {
    .mlx = {RQ_MLX_AS_STORED, .scalings = {"yarn"}, .slides = true},
};

const rq_family rq_olmo3 = {
    .model_type = "olmo3",
    .model_class = "Olmo3ForCausalLM",
    .base_class = "Olmo3Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_olmo3_arithmetic,
    .gguf = {"olmo2", .telling_key = "attention.sliding_window", .needs_own_head = true,
             .window_period = OLMO3_PERIOD, .obstacle = obstacle, .keys = olmo3_keys,
             .complete_config = complete_olmo3_config},
    .traits = &olmo3_traits,
};
