#include "formats/gguf/conventions.h"

#include <math.h>
#include <string.h>

#include "formats/view.h"

enum { QWEN35 = RQ_GGUF_TILED | RQ_GGUF_PLUS_ONE | RQ_GGUF_NEGATED_EXP | RQ_GGUF_SQUEEZED };

/* clang-format off */
const rq_gguf_family rq_gguf_families[] = {
    {"llama",     "llama",            "LlamaForCausalLM",      false, false, RQ_GGUF_PAIRS},
    {"llama",     "mistral",          "MistralForCausalLM",    false, false, RQ_GGUF_PAIRS},
    {"llama",     "mixtral",          "MixtralForCausalLM",    true,  false, RQ_GGUF_PAIRS},
    {"qwen2",     "qwen2",            "Qwen2ForCausalLM",      false, false, 0},
    {"qwen3",     "qwen3",            "Qwen3ForCausalLM",      false, false, 0},
    {"qwen3moe",  "qwen3_moe",        "Qwen3MoeForCausalLM",   true,  false, 0},
    {"qwen35",    "qwen3_5_text",     "Qwen3_5ForCausalLM",    false, true,  QWEN35},
    {"qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", true,  true,  QWEN35},
    {0},
};

#define GLOBAL .scope = RQ_GGUF_GLOBAL
#define LAYER .scope = RQ_GGUF_LAYER
#define PREDICTOR .scope = RQ_GGUF_PREDICTOR

const rq_gguf_name rq_gguf_names[] = {
    {"token_embd",  "model.embed_tokens", GLOBAL},
    {"output_norm", "model.norm",         GLOBAL, RQ_GGUF_PLUS_ONE},
    {"output",      "lm_head",            GLOBAL},

    {"attn_norm",           "input_layernorm",          LAYER, RQ_GGUF_PLUS_ONE},
    {"ffn_norm",            "post_attention_layernorm", LAYER, .when = RQ_GGUF_WITHOUT_DELTA_NET},
    {"post_attention_norm", "post_attention_layernorm", LAYER, RQ_GGUF_PLUS_ONE,
     .when = RQ_GGUF_WITH_DELTA_NET},

    {"attn_q",      "self_attn.q_proj", LAYER, RQ_GGUF_QUERY_PAIRS},
    {"attn_k",      "self_attn.k_proj", LAYER, RQ_GGUF_KEY_PAIRS},
    {"attn_v",      "self_attn.v_proj", LAYER},
    {"attn_output", "self_attn.o_proj", LAYER},
    {"attn_q_norm", "self_attn.q_norm", LAYER, RQ_GGUF_PLUS_ONE},
    {"attn_k_norm", "self_attn.k_norm", LAYER, RQ_GGUF_PLUS_ONE},

    {"ffn_gate",           "mlp.gate_proj",               LAYER},
    {"ffn_up",             "mlp.up_proj",                 LAYER},
    {"ffn_down",           "mlp.down_proj",               LAYER},
    {"ffn_gate_inp",       "mlp.gate",                    LAYER, .weight_rank = 2},
    {"ffn_gate_exps",      "mlp.experts.gate_proj",       LAYER, .weight_rank = 3},
    {"ffn_up_exps",        "mlp.experts.up_proj",         LAYER, .weight_rank = 3},
    {"ffn_down_exps",      "mlp.experts.down_proj",       LAYER, .weight_rank = 3},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate",      LAYER, .weight_rank = 2},
    {"ffn_gate_shexp",     "mlp.shared_expert.gate_proj", LAYER},
    {"ffn_up_shexp",       "mlp.shared_expert.up_proj",   LAYER},
    {"ffn_down_shexp",     "mlp.shared_expert.down_proj", LAYER},

    {"attn_qkv",    "linear_attn.in_proj_qkv", LAYER, RQ_GGUF_VALUE_ROWS,
     .when = RQ_GGUF_WITH_DELTA_NET},
    {"attn_gate",   "linear_attn.in_proj_z",   LAYER, RQ_GGUF_VALUE_ROWS,
     .when = RQ_GGUF_WITH_DELTA_NET},
    {"ssm_alpha",   "linear_attn.in_proj_a",   LAYER, RQ_GGUF_VALUE_HEADS, .weight_rank = 2},
    {"ssm_beta",    "linear_attn.in_proj_b",   LAYER, RQ_GGUF_VALUE_HEADS, .weight_rank = 2},
    {"ssm_conv1d",  "linear_attn.conv1d",      LAYER, RQ_GGUF_VALUE_ROWS | RQ_GGUF_SQUEEZED},
    {"ssm_a",       "linear_attn.A_log",       LAYER, RQ_GGUF_VALUE_HEADS | RQ_GGUF_NEGATED_EXP},
    {"ssm_dt.bias", "linear_attn.dt_bias",     LAYER, RQ_GGUF_VALUE_HEADS},
    {"ssm_dt",      "linear_attn.dt_bias",     LAYER, RQ_GGUF_VALUE_HEADS}, /* Ollama's */
    {"ssm_norm",    "linear_attn.norm",        LAYER},
    {"ssm_out",     "linear_attn.out_proj",    LAYER, RQ_GGUF_VALUE_COLUMNS},

    {"nextn.eh_proj",          "fc",                    PREDICTOR},
    {"nextn.enorm",            "pre_fc_norm_embedding", PREDICTOR, RQ_GGUF_PLUS_ONE},
    {"nextn.hnorm",            "pre_fc_norm_hidden",    PREDICTOR, RQ_GGUF_PLUS_ONE},
    {"nextn.shared_head_norm", "norm",                  PREDICTOR, RQ_GGUF_PLUS_ONE},
    {0},
};
/* clang-format on */

const rq_gguf_key rq_gguf_common_keys[] = {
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

const rq_gguf_key rq_gguf_delta_net_keys[] = {
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {"nextn_predict_layers", "mtp_num_hidden_layers"},
    {0},
};

const rq_gguf_key rq_gguf_rope_scaling_keys[] = {
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {0},
};

const char *rq_gguf_key_for(const char *hf) {
    const rq_gguf_key *tables[] = {rq_gguf_common_keys, rq_gguf_delta_net_keys,
                                   rq_gguf_rope_scaling_keys};
    for (size_t i = 0; i < RQ_COUNT(tables); i++)
        for (const rq_gguf_key *key = tables[i]; key->gguf; key++)
            if (strcmp(key->hf, hf) == 0)
                return key->gguf;
    return hf;
}

double rq_gguf_yarn_gain(double factor) {
    return 1 + 0.1 * log(fmax(factor, 1));
}

const char *rq_gguf_suffix(const char *rest, const char *module) {
    if (!rq_starts_with(rest, module))
        return NULL;
    rest += strlen(module);
    return !*rest || strcmp(rest, ".weight") == 0 || strcmp(rest, ".bias") == 0 ? rest : NULL;
}

static float plus_one(float x) {
    return x + 1;
}

static float negated_exp(float x) {
    return (float)-exp((double)x);
}

static float log_of_negated(float x) {
    return (float)log(-(double)x);
}

const rq_gguf_folding *rq_gguf_folding_of(unsigned changes) {
    static const rq_gguf_folding one = {plus_one, rq_less_one},
                                 rate = {negated_exp, log_of_negated};
    return changes & RQ_GGUF_PLUS_ONE ? &one : changes & RQ_GGUF_NEGATED_EXP ? &rate : NULL;
}

bool rq_gguf_name_applies(const rq_gguf_name *name, const rq_gguf_family *family) {
    return name->when != (family->delta_net ? RQ_GGUF_WITHOUT_DELTA_NET : RQ_GGUF_WITH_DELTA_NET);
}

/* Element (i, j) of `rows` × `cols` runs of `run` places moves to (j, i). */
static void transpose(uint32_t *order, size_t first, size_t rows, size_t cols, size_t run) {
    for (size_t i = 0; i < rows * cols * run; i++) {
        const size_t row = i / run / cols, col = i / run % cols;
        order[first + i] = (uint32_t)(first + (col * rows + row) * run + i % run);
    }
}

bool rq_gguf_order(unsigned move, const rq_gguf_sizes *sizes, size_t count, uint32_t *order) {
    if (move & RQ_GGUF_PAIRS) {
        const size_t heads = move == RQ_GGUF_QUERY_PAIRS ? sizes->heads : sizes->kv_heads;
        if (!heads || count % (2 * heads))
            return false;
        for (size_t first = 0; first < count; first += count / heads)
            transpose(order, first, 2, count / heads / 2, 1);
        return true;
    }
    const size_t run = move == RQ_GGUF_VALUE_HEADS ? 1 : sizes->value_dim;
    const size_t moved = sizes->value_heads * run;
    if (!sizes->key_heads || sizes->value_heads % sizes->key_heads || !moved ||
        (move == RQ_GGUF_VALUE_ROWS ? moved > count : moved != count))
        return false;
    transpose(order, 0, 1, count - moved, 1);
    transpose(order, count - moved, sizes->key_heads, sizes->value_heads / sizes->key_heads, run);
    return true;
}
