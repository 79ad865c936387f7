/* GPT-2: LayerNorm, learned positions, biases everywhere, and one matrix for the query, key and
 * value. Its matrices are stored [in, out], and are turned as they are read. */
#include <math.h>

#include "model/families/others/traits.h"
#include "model/family.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "transformer.",
    .layers = "h.",
    .may_lack_prefix = true,
    .modules = {
        [RQ_TOKEN_TABLE]       = {"wte",         "token_embd"},
        [RQ_POSITION_TABLE]    = {"wpe",         "position_embd"},
        [RQ_FINAL_NORM]        = {"ln_f",        "output_norm"},
        [RQ_HEAD]              = {"lm_head",     "output"},
        [RQ_ATTENTION_NORM]    = {"ln_1",        "attn_norm"},
        [RQ_QUERY_KEY_VALUE]   = {"attn.c_attn", "attn_qkv"},
        [RQ_ATTENTION_OUTPUT]  = {"attn.c_proj", "attn_output"},
        [RQ_FEED_FORWARD_NORM] = {"ln_2",        "ffn_norm"},
        [RQ_UP]                = {"mlp.c_fc",    "ffn_up"},
        [RQ_DOWN]              = {"mlp.c_proj",  "ffn_down"},
    },
};
/* clang-format on */

/* transformers also takes the usual key for these, and lets it win. */
static size_t read_size(rq_config_reader *config, const char *key, const char *usual_key,
                        size_t usual, size_t limit) {
    return rq_read_size(config, usual_key, rq_read_size(config, key, usual, limit), limit);
}

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    a->layers = read_size(config, "n_layer", "num_hidden_layers", 12, RQ_MAX_LAYERS);
    a->hidden = read_size(config, "n_embd", "hidden_size", 768, RQ_MAX_WIDTH);
    a->heads = a->kv_heads = read_size(config, "n_head", "num_attention_heads", 12, RQ_MAX_HEADS);
    a->max_context = a->learned_positions =
        read_size(config, "n_positions", "max_position_embeddings", 1024, RQ_MAX_ITEMS);
    a->intermediate = rq_read_size(config, "n_inner", 4 * a->hidden, RQ_MAX_WIDTH);
    a->vocabulary = rq_read_size(config, "vocab_size", 50257, RQ_MAX_ITEMS);
    a->head_dim = a->hidden / a->heads;
    if (a->hidden % a->heads || a->head_dim > RQ_MAX_HEAD_DIM)
        rq_refuse(config, "n_head must divide n_embd into heads of at most %d", RQ_MAX_HEAD_DIM);
    a->norm_type = RQ_LAYER_NORM;
    a->qkv_bias = a->output_bias = a->feed_forward_bias = true;
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    a->norm_epsilon = (float)rq_read_positive(config, "layer_norm_epsilon", 1e-5);
    const bool scaled = rq_read_flag(config, "scale_attn_weights", true);
    a->attention_scale = scaled ? 1 / sqrtf((float)a->head_dim) : 1;
    rq_require_flag(config, "scale_attn_by_inverse_layer_idx", false);
    rq_require_flag(config, "add_cross_attention", false);
}

static const char *obstacle(const rq_architecture *a) {
    return a->attention_scale == 1 && a->head_dim > 1 ? "a GPT-2 without scale_attn_weights" : NULL;
}

static const rq_gguf_key keys[] = {
    {"block_count", "n_layer"},
    {"context_length", "n_positions"},
    {"embedding_length", "n_embd"},
    {"feed_forward_length", "n_inner"},
    {"attention.head_count", "n_head"},
    {"attention.layer_norm_epsilon", "layer_norm_epsilon"},
    {0},
};

static const rq_traits traits = {
    .has_conv1d = true,
    .foreign_names = RQ_PATTERNS("model.h.*"),
    .tokenizer_class = "GPT2Tokenizer",
};

const rq_family rq_gpt2 = {
    .model_type = "gpt2",
    .tried = "GPT-2",
    .model_class = "GPT2LMHeadModel",
    .base_class = "GPT2Model",
    .naming = &naming,
    .ties_embeddings = true,
    .activation_key = "activation_function",
    .activation = RQ_GELU_TANH,
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
    .gguf = {"gpt2", .output_bias = true, .obstacle = obstacle, .keys = keys},
    .traits = &traits,
};
