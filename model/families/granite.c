/* Granite is a Llama with four scales of its own. Its mixture has all experts in two tensors.
 * Granite 4 runs where it has neither Mamba layers nor experts. */
#include <math.h>
#include <string.h>

#include "model/config.h"
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming mixture_naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_ROUTER]          = {"block_sparse_moe.router.layer",  "ffn_gate_inp"},
        [RQ_EXPERTS_GATE_UP] = {"block_sparse_moe.input_linear",  "ffn_gate_up_exps", RQ_GGUF_PARTED},
        [RQ_EXPERTS_DOWN]    = {"block_sparse_moe.output_linear", "ffn_down_exps"},
    },
    .base = &rq_decoder_naming,
};

static const rq_naming granite4_naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_GATE_UP] = {"shared_mlp.input_linear",  "ffn_gate_up", RQ_GGUF_PARTED},
        [RQ_DOWN]    = {"shared_mlp.output_linear", "ffn_down"},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

static const rq_usual_sizes usual = {
    .intermediate = 11008, .max_context = 2048, .experts = 8, .routes = 2};

static void read_attention(rq_config_reader *config, rq_architecture *a) {
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
}

static void read_dense(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, usual);
    read_attention(config, a);
    a->feed_forward_bias = rq_read_flag(config, "mlp_bias", false);
}

static void read_mixture(rq_config_reader *config, rq_architecture *a) {
    rq_read_all_mixtures(config, a, usual);
    read_attention(config, a);
}

static void refuse_mamba(rq_config_reader *config, size_t layers) {
    const cJSON *types = rq_config_get(config->json, "layer_types"), *item;
    size_t attending = 0;
    cJSON_ArrayForEach(item, types) {
        attending += cJSON_IsString(item) &&
                     rq_matches_any(item->valuestring, RQ_PATTERNS("attention", "full_attention"));
    }
    if (attending != layers)
        rq_refuse(config,
                  "a Granite with Mamba layers in its layer_types converts, but does not run");
}

static void read_granite4(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, usual);
    read_attention(config, a);
    a->intermediate = rq_read_size(config, "shared_intermediate_size", 1024, RQ_MAX_WIDTH);
    refuse_mamba(config, a->layers);
    if (rq_read_count(config, "num_local_experts", usual.experts, RQ_MAX_EXPERTS))
        rq_refuse(config, "a Granite 4 with num_local_experts converts, but does not run");
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder_arithmetic(config, a);
    a->embedding_scale = (float)rq_read_positive(config, "embedding_multiplier", 1);
    a->attention_scale = (float)rq_read_positive(config, "attention_multiplier", 1);
    a->residual_scale = (float)rq_read_positive(config, "residual_multiplier", 1);
    a->logit_scale = (float)(1 / rq_read_positive(config, "logits_scaling", 1));
}

static void read_granite4_arithmetic(rq_config_reader *config, rq_architecture *a) {
    const cJSON *positions = rq_config_get(config->json, "position_embedding_type");
    read_arithmetic(config, a);
    if (!cJSON_IsString(positions) || strcmp(positions->valuestring, "rope") != 0)
        a->ropes[0] = (rq_rope){0};
}

/* llama.cpp turns its rope on and off by this key. */
#define HAS_ROPE "rope.scaling.finetuned"
/* A Granite 4 is written as a Granite, and has this key besides. */
#define SHARED_WIDTH "expert_shared_feed_forward_length"

static rq_gguf_entries entries(rq_config_reader *config, const rq_architecture *a) {
    rq_gguf_entries own = {{
        {"embedding_scale", RQ_GGUF_REAL, .value = a->embedding_scale},
        {"attention.scale", RQ_GGUF_REAL, .value = a->attention_scale},
        {"residual_scale", RQ_GGUF_REAL, .value = a->residual_scale},
        {"logit_scale", RQ_GGUF_REAL, .value = rq_read_positive(config, "logits_scaling", 1)},
    }};
    if (a->mixture.experts)
        rq_gguf_add_entries(&own, rq_all_mixtures_entries(config, a).rows);
    return own;
}

static rq_gguf_entries granite4_entries(rq_config_reader *config, const rq_architecture *a) {
    rq_gguf_entries own = {{{SHARED_WIDTH, .value = (double)a->intermediate},
                            {HAS_ROPE, RQ_GGUF_FLAG, .value = a->ropes[0].dim != 0}}};
    rq_gguf_add_entries(&own, entries(config, a).rows);
    return own;
}

static bool has_experts(const rq_gguf_facts *facts) {
    return rq_gguf_fact(facts, "expert_count") > 0;
}

static bool is_not_dense(const rq_gguf_facts *facts) {
    return has_experts(facts) || rq_gguf_fact(facts, HAS_ROPE) == 0;
}

static bool has_shared_expert(const rq_gguf_facts *facts) {
    return rq_gguf_fact(facts, SHARED_WIDTH) > 0;
}

static const rq_gguf_key keys[] = {RQ_ALL_MIXTURES_KEYS, {SHARED_WIDTH, NULL}, {0}};

/* In a GGUF, a scale of zero is none. */
static void add_scale(rq_json_builder *config, const char *key, double scale, double none) {
    rq_json_add_float(config, config->root, key, scale > 0 ? scale : none);
}

static void complete_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    add_scale(config, "embedding_multiplier", rq_gguf_fact(facts, "embedding_scale"), 1);
    add_scale(config, "attention_multiplier", rq_gguf_fact(facts, "attention.scale"),
              1 / sqrt(cJSON_GetNumberValue(rq_json_get(config->root, "head_dim"))));
    add_scale(config, "residual_multiplier", rq_gguf_fact(facts, "residual_scale"), 1);
    add_scale(config, "logits_scaling", rq_gguf_fact(facts, "logit_scale"), 1);
}

static void complete_granite4_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    complete_config(config, facts);
    rq_config_put(config, "shared_intermediate_size", rq_gguf_fact(facts, SHARED_WIDTH));
    rq_config_put(config, "num_local_experts", 0);
    rq_config_put(config, "mamba_n_heads", 1); /* which transformers checks, though none has any */
    rq_json_add_string(config, config->root, "position_embedding_type",
                       rq_gguf_fact(facts, HAS_ROPE) == 0 ? "nope" : "rope");
    const double layers = rq_gguf_fact(facts, "block_count");
    cJSON *types = rq_json_add_array(config, config->root, "layer_types");
    for (int i = 0; i < layers && i < RQ_MAX_LAYERS; i++)
        rq_json_add_string(config, types, NULL, "attention");
}

#define AS_LLAMA .changes = RQ_GGUF_PAIRS, .output_bias = true, .llama3_rope = true, .keys = keys

static const rq_traits traits = {.mlx = {RQ_MLX_AS_STORED, .scalings = {"linear", "yarn"}}};

const rq_family rq_granite = {
    .model_type = "granite",
    .model_class = "GraniteForCausalLM",
    .base_class = "GraniteModel",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_dense,
    .read_arithmetic = read_arithmetic,
    .gguf = {"granite", .disowns = is_not_dense, AS_LLAMA, .entries = entries,
             .complete_config = complete_config},
    .traits = &traits,
};

const rq_family rq_granite_moe = {
    .model_type = "granitemoe",
    .tried = "granite-3.1-1b-a400m-instruct",
    .model_class = "GraniteMoeForCausalLM",
    .base_class = "GraniteMoeModel",
    .naming = &mixture_naming,
    .activation_key = "hidden_act",
    .read_structure = read_mixture,
    .read_arithmetic = read_arithmetic,
    .gguf = {"granitemoe", .disowns = has_shared_expert, AS_LLAMA, .entries = entries,
             .complete_config = complete_config},
    .traits = &traits,
};

const rq_family rq_granite4 = {
    .model_type = "granitemoehybrid",
    .tried = "granite-4.0-350m",
    .model_class = "GraniteMoeHybridForCausalLM",
    .base_class = "GraniteMoeHybridModel",
    .naming = &granite4_naming,
    .activation_key = "hidden_act",
    .read_structure = read_granite4,
    .read_arithmetic = read_granite4_arithmetic,
    .gguf = {"granite", SHARED_WIDTH, has_experts, AS_LLAMA, .entries = granite4_entries,
             .complete_config = complete_granite4_config},
};
