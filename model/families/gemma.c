/* Gemma 2 has a norm before and after each block, scaled embeddings, sliding layers between its
 * full ones, and caps on its scores and logits. Gemma 3 has a norm for each head instead of the
 * first cap, and a rope of their own for the sliding layers. */
#include <math.h>

#include "model/config.h"
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_ATTENTION_POST_NORM]    = {"post_attention_layernorm",   "post_attention_norm", RQ_GGUF_PLUS_ONE},
        [RQ_FEED_FORWARD_NORM]      = {"pre_feedforward_layernorm",  "ffn_norm",            RQ_GGUF_PLUS_ONE},
        [RQ_FEED_FORWARD_POST_NORM] = {"post_feedforward_layernorm", "post_ffw_norm",       RQ_GGUF_PLUS_ONE},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

enum { GEMMA2_PERIOD = 2, GEMMA3_PERIOD = 6 };
enum { GEMMA2_27B_LAYERS = 46, GEMMA3_27B_LAYERS = 62 };

/* A multimodal config states only the sizes that differ from these. */
static void read_structure(rq_config_reader *config, rq_architecture *a, size_t vocabulary,
                           size_t max_context) {
    rq_read_decoder(config, a,
                    (rq_usual_sizes){.layers = 26,
                                     .hidden = 2304,
                                     .intermediate = 9216,
                                     .vocabulary = vocabulary,
                                     .heads = 8,
                                     .kv_heads = 4,
                                     .head_dim = 256,
                                     .max_context = max_context});
    a->centred_norms = a->post_norms = true;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
}

static float scale_of(double query_pre_attn_scalar) {
    return (float)(1 / sqrt(query_pre_attn_scalar));
}

/* Sets `sliding` for each layer. */
static void read_arithmetic(rq_config_reader *config, rq_architecture *a, size_t period,
                            bool *sliding) {
    a->embedding_scale = sqrtf((float)a->hidden);
    a->attention_scale = scale_of(rq_read_positive(config, "query_pre_attn_scalar", 256));
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = (i + 1) % period;
    rq_slide_layers(config, a, rq_read_window(config, 4096), sliding);
    /* PaliGemma reads its prompt in both directions unless it says otherwise. */
    const bool is_paligemma = rq_json_string_is(config->json, "model_type", "paligemma");
    if (rq_read_flag(config, "use_bidirectional_attention", is_paligemma))
        rq_refuse(config, "a model with use_bidirectional_attention converts, but does not run");
}

/* 0 stands for none. */
static float read_cap(rq_config_reader *config, const char *key, double usual) {
    const bool has_one =
        rq_config_get(config->json, key) || (usual > 0 && !rq_is_null(config, key));
    return has_one ? (float)rq_read_positive(config, key, usual) : 0;
}

/* A GGUF has no key for query_pre_attn_scalar. llama.cpp knows the one model in which that is not
 * head_dim by its number of layers. */
static double gguf_scalar(bool is_27b, double hidden, double heads, double head_dim) {
    return is_27b ? floor(hidden / heads) : head_dim;
}

static const char *scalar_obstacle(const rq_architecture *a, size_t layers_of_27b) {
    const double scalar = gguf_scalar(a->layers == layers_of_27b, (double)a->hidden,
                                      (double)a->heads, (double)a->head_dim);
    return a->attention_scale != scale_of(scalar)
               ? "a Gemma whose query_pre_attn_scalar is not the usual one for its sizes"
               : NULL;
}

static double number(const rq_json_builder *config, const char *key) {
    return cJSON_GetNumberValue(rq_json_get(config->root, key));
}

static void add_scalar(rq_json_builder *config, double layers_of_27b) {
    rq_json_add_number(config, config->root, "query_pre_attn_scalar",
                       gguf_scalar(number(config, "num_hidden_layers") == layers_of_27b,
                                   number(config, "hidden_size"),
                                   number(config, "num_attention_heads"),
                                   number(config, "head_dim")));
}

static void read_gemma2_structure(rq_config_reader *config, rq_architecture *a) {
    read_structure(config, a, 256000, 8192);
}

static void read_gemma2_arithmetic(rq_config_reader *config, rq_architecture *a) {
    bool sliding[RQ_MAX_LAYERS];
    rq_read_decoder_arithmetic(config, a);
    read_arithmetic(config, a, GEMMA2_PERIOD, sliding);
    a->attention_cap = read_cap(config, "attn_logit_softcapping", 50);
    a->logit_cap = read_cap(config, "final_logit_softcapping", 30);
}

static const char *gemma2_obstacle(const rq_architecture *a) {
    if (a->attention_cap == 0 || a->logit_cap == 0)
        return "a Gemma 2 without both of its caps";
    if (!rq_sliding_window(a))
        return "a Gemma 2 without sliding layers";
    return scalar_obstacle(a, GEMMA2_27B_LAYERS);
}

static void complete_gemma2_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    (void)facts;
    add_scalar(config, GEMMA2_27B_LAYERS);
}

static const rq_gguf_key gemma2_keys[] = {
    {"attention.sliding_window", "sliding_window"},
    {"attn_logit_softcapping", "attn_logit_softcapping"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {0},
};

static const rq_traits gemma2_traits = {.mlx = {RQ_MLX_AS_STORED}};

const rq_family rq_gemma2 = {
    .model_type = "gemma2",
    .model_class = "Gemma2ForCausalLM",
    .base_class = "Gemma2Model",
    .naming = &naming,
    .ties_embeddings = true,
    .activation_key = "hidden_activation",
    .activation = RQ_GELU_TANH,
    .read_structure = read_gemma2_structure,
    .read_arithmetic = read_gemma2_arithmetic,
    .gguf = {"gemma2", .changes = RQ_GGUF_PLUS_ONE, .needs_tied_head = true,
             .window_period = GEMMA2_PERIOD, .obstacle = gemma2_obstacle, .keys = gemma2_keys,
             .complete_config = complete_gemma2_config},
    .traits = &gemma2_traits,
};

static void read_gemma3_structure(rq_config_reader *config, rq_architecture *a) {
    read_structure(config, a, 262208, 131072);
    a->head_norms = true;
}

static void read_gemma3_arithmetic(rq_config_reader *config, rq_architecture *a) {
    bool sliding[RQ_MAX_LAYERS];
    rq_read_scales(config, a, 1e-6);
    read_arithmetic(config, a,
                    rq_read_size(config, "sliding_window_pattern", GEMMA3_PERIOD, SIZE_MAX),
                    sliding);
    rq_read_ropes_by_type(config, a, sliding, rq_read_positive(config, "rope_theta", 1e6),
                          rq_read_positive(config, "rope_local_base_freq", 1e4));

    /* transformers ignores these where other engines do not, so neither result is the right one. */
    if (rq_config_get(config->json, "attn_logit_softcapping"))
        rq_refuse(config, "a Gemma 3 with attn_logit_softcapping converts, but does not run");
    a->logit_cap = read_cap(config, "final_logit_softcapping", 0);
    if (a->logit_cap != 0 && rq_json_get(config->json, "text_config"))
        rq_refuse(config,
                  "a multimodal Gemma 3 with final_logit_softcapping converts, but does not run");
}

static const char *gemma3_obstacle(const rq_architecture *a) {
    const rq_rope *full = &a->ropes[0], *sliding = &a->ropes[1];
    if (!rq_rope_is(sliding, "default") ||
        !(rq_rope_is(full, "default") || rq_rope_is(full, "linear")))
        return "a Gemma 3 with other rope scaling than linear, in its full layers alone";
    for (size_t i = 0; i < a->layers; i++)
        if (a->kinds[i].rope && !a->kinds[i].window)
            return "a Gemma 3 whose sliding layers have no sliding_window";
    return scalar_obstacle(a, GEMMA3_27B_LAYERS);
}

static void complete_gemma3_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    add_scalar(config, GEMMA3_27B_LAYERS);
    if (isnan(rq_gguf_fact(facts, "attention.sliding_window")))
        rq_json_add_number(config, config->root, "sliding_window_pattern", 1);
}

static const rq_gguf_key gemma3_keys[] = {
    {"attention.sliding_window", "sliding_window"},
    {"rope.freq_base_swa", "rope_local_base_freq"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {0},
};

static const rq_traits gemma3_traits = {
    .mlx = {RQ_MLX_AS_STORED, .scalings = {"linear", "yarn"}, .slides = true,
            .slides_regularly = true},
};

const rq_family rq_gemma3 = {
    .model_type = "gemma3_text",
    .wrapper = "gemma3",
    .model_class = "Gemma3ForCausalLM",
    .other_classes = {"Gemma3ForConditionalGeneration"},
    .base_class = "Gemma3*Model",
    .naming = &naming,
    .ties_embeddings = true,
    .spare_tokens = 1, /* the image token, in a model without a vision tower */
    .activation_key = "hidden_activation",
    .activation = RQ_GELU_TANH,
    .read_structure = read_gemma3_structure,
    .read_arithmetic = read_gemma3_arithmetic,
    /* Ollama's own files lack that key, and leave their ropes to its code. */
    .gguf = {"gemma3", .telling_key = "rope.freq_base", .changes = RQ_GGUF_PLUS_ONE,
             .window_period = GEMMA3_PERIOD, .obstacle = gemma3_obstacle, .keys = gemma3_keys,
             .complete_config = complete_gemma3_config},
    .traits = &gemma3_traits,
};
