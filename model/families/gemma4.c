/* Gemma 4 has Gemma 3's norms and sliding layers. Its full layers have wider heads, and its last
 * layers may borrow earlier ones' keys. The small models give each layer an input of its own, and
 * the mixture has experts beside each dense block. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "model/config.h"
#include "model/families/decoder.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_LAYER_INPUT_TABLE]      = {"embed_tokens_per_layer",       "per_layer_token_embd"},
        [RQ_LAYER_INPUT_PROJECTION] = {"per_layer_model_projection",   "per_layer_model_proj"},
        [RQ_LAYER_INPUT_NORM]       = {"per_layer_projection_norm",    "per_layer_proj_norm"},

        [RQ_ATTENTION_POST_NORM]    = {"post_attention_layernorm",     "post_attention_norm"},
        [RQ_FEED_FORWARD_NORM]      = {"pre_feedforward_layernorm",    "ffn_norm"},
        [RQ_FEED_FORWARD_POST_NORM] = {"post_feedforward_layernorm",   "post_ffw_norm"},

        [RQ_ROUTER]                 = {"router.proj",                  "ffn_gate_inp"},
        [RQ_ROUTER_NORM]            = {"router.scale",                 "ffn_gate_inp.scale"},
        [RQ_EXPERT_SCALES]          = {"router.per_expert_scale",      "ffn_down_exps.scale"},
        [RQ_EXPERTS_GATE_UP]        = {"experts.gate_up_proj",         "ffn_gate_up_exps"},
        [RQ_EXPERTS_DOWN]           = {"experts.down_proj",            "ffn_down_exps"},
        [RQ_EXPERTS_NORM]           = {"pre_feedforward_layernorm_2",  "pre_ffw_norm_2"},
        [RQ_EXPERTS_POST_NORM]      = {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
        [RQ_SHARED_POST_NORM]       = {"post_feedforward_layernorm_1", "post_ffw_norm_1"},

        [RQ_LAYER_INPUT_GATE]       = {"per_layer_input_gate",         "inp_gate"},
        [RQ_LAYER_INPUT_OUTPUT]     = {"per_layer_projection",         "proj"},
        [RQ_LAYER_INPUT_POST_NORM]  = {"post_per_layer_input_norm",    "post_norm"},
        [RQ_LAYER_SCALE]            = {"layer_scalar",                 "layer_output_scale.weight"},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

enum { PERIOD = 6, FULL = 0, SLIDING = 1 /* a layer's rope, and so its type */ };

static void read_layer_types(rq_config_reader *config, rq_architecture *a, size_t usual_window) {
    bool sliding[RQ_MAX_LAYERS];
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = (i + 1) % PERIOD;
    rq_slide_layers(config, a, rq_read_window(config, usual_window), sliding);
    sliding[a->layers - 1] = false; /* whatever the config says */
    a->kinds[a->layers - 1].window = 0;
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].rope = sliding[i] ? SLIDING : FULL;
}

static rq_heads read_overrides(rq_config_reader *config, const cJSON *overrides, rq_heads usual) {
    const cJSON *item;
    cJSON_ArrayForEach(item, overrides) {
        if (!item->string || (strcmp(item->string, "head_dim") != 0 &&
                              strcmp(item->string, "num_key_value_heads") != 0))
            rq_refuse(config, "a per_layer_config with %s converts, but does not run",
                      item->string ? item->string : "a list");
    }
    rq_config_reader own = {overrides, config->error, config->failed};
    const rq_heads heads = {rq_read_size(&own, "num_key_value_heads", usual.count, RQ_MAX_HEADS),
                            rq_read_size(&own, "head_dim", usual.dim, RQ_MAX_HEAD_DIM)};
    config->failed = own.failed;
    return heads;
}

/* `per_layer_config` is the newer spelling of the two keys that begin with "global". */
static void read_heads(rq_config_reader *config, rq_architecture *a) {
    const bool keys_are_values = rq_read_flag(config, "attention_k_eq_v", false);
    const cJSON *by_layer = rq_config_get(config->json, "per_layer_config"), *item;
    const rq_heads usual = {a->kv_heads, a->head_dim};
    rq_heads full = usual;
    if (!by_layer)
        full.dim = rq_read_size(config, "global_head_dim", 512, RQ_MAX_HEAD_DIM);
    if (!by_layer && keys_are_values)
        full.count = rq_read_size(config, "num_global_key_value_heads", usual.count, RQ_MAX_HEADS);
    for (rq_layer_kind *kind = a->kinds; kind < a->kinds + a->layers; kind++) {
        kind->kv = kind->rope == FULL ? full : usual;
        kind->keys_are_values = keys_are_values && kind->rope == FULL;
    }
    cJSON_ArrayForEach(item, by_layer) {
        const size_t layer = item->string ? strtoul(item->string, NULL, 10) : SIZE_MAX;
        if (layer < a->layers)
            a->kinds[layer].kv = read_overrides(config, item, usual);
        else
            rq_refuse(config, "per_layer_config must have layers' numbers as its keys");
    }
}

/* Of the layers before `end`. NULL if none is of that type. */
static const rq_layer_kind *last_of_type(const rq_architecture *a, size_t type, size_t end) {
    while (end && a->kinds[end - 1].rope != type)
        end--;
    return end ? &a->kinds[end - 1] : NULL;
}

static void check_heads(rq_config_reader *config, const rq_architecture *a) {
    for (const rq_layer_kind *kind = a->kinds; kind < a->kinds + a->layers; kind++) {
        const rq_heads kv = last_of_type(a, kind->rope, a->layers)->kv;
        if (kind->kv.count != kv.count || kind->kv.dim != kv.dim)
            rq_refuse(config, "per_layer_config must give all layers of a type the same heads");
        if (a->heads % kv.count)
            rq_refuse(config, "num_key_value_heads must divide num_attention_heads");
    }
}

static void read_borrowers(rq_config_reader *config, rq_architecture *a) {
    const size_t owners =
        a->layers - rq_read_count(config, "num_kv_shared_layers", 0, a->layers - 1);
    const bool doubles = rq_read_flag(config, "use_double_wide_mlp", false);
    for (rq_layer_kind *kind = a->kinds + owners; kind < a->kinds + a->layers; kind++) {
        const rq_layer_kind *lender = last_of_type(a, kind->rope, owners);
        if (!lender)
            rq_refuse(config, "num_kv_shared_layers leaves a type of layer with no keys");
        kind->borrows = lender;
        kind->lender = (uint16_t)(lender ? lender - a->kinds : 0);
        kind->intermediate = (uint32_t)(a->intermediate * (doubles ? 2 : 1));
    }
}

static void read_trunk(rq_config_reader *config, rq_architecture *a, size_t max_context,
                       size_t window) {
    rq_read_decoder(config, a,
                    (rq_usual_sizes){.layers = 30,
                                     .hidden = 2304,
                                     .intermediate = 9216,
                                     .vocabulary = 262144,
                                     .heads = 8,
                                     .kv_heads = 4,
                                     .head_dim = 256,
                                     .max_context = max_context});
    a->post_norms = a->head_norms = a->value_norms = a->layer_scales = true;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
    read_layer_types(config, a, window);
    read_heads(config, a);
    check_heads(config, a);
    read_borrowers(config, a);
}

static void read_mixture(rq_config_reader *config, rq_architecture *a) {
    rq_mixture_sizes *m = &a->mixture;
    m->width = rq_read_size(config, "moe_intermediate_size", 0, RQ_MAX_WIDTH);
    rq_read_experts(config, a, (const char *[]){"num_experts", NULL}, "top_k_experts",
                    &(rq_usual_sizes){0});
    m->renormalize = m->beside_dense = true;
    for (rq_layer_kind *kind = a->kinds; kind < a->kinds + a->layers; kind++) {
        kind->mixture = true;
        m->shared_width = rq_max(m->shared_width, rq_max(kind->intermediate, a->intermediate));
    }
}

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    read_trunk(config, a, 131072, 512);
    if (rq_read_flag(config, "enable_moe_block", false))
        read_mixture(config, a);
    a->layer_input =
        rq_read_count(config, "hidden_size_per_layer_input",
                      rq_is_null(config, "hidden_size_per_layer_input") ? 0 : 256,
                      RQ_MAX_WIDTH / a->layers);
    if (a->layer_input &&
        rq_read_size(config, "vocab_size_per_layer_input", 262144, RQ_MAX_ITEMS) != a->vocabulary)
        rq_refuse(config, "vocab_size_per_layer_input must equal vocab_size");
}

static void read_unified(rq_config_reader *config, rq_architecture *a) {
    read_trunk(config, a, 262144, 1024);
}

static void read_rope(rq_config_reader *config, rq_architecture *a, size_t type, const char *name) {
    const rq_layer_kind *kind = last_of_type(a, type, a->layers);
    const cJSON *settings = rq_json_get(rq_config_get(config->json, "rope_parameters"), name);
    if (kind && !rq_json_get(settings, "rope_theta"))
        rq_refuse(config, "rope_parameters must have a rope_theta for %s", name);
    else if (kind)
        rq_read_rope(config, a, &a->ropes[type], settings,
                     (rq_usual_rope){.head_dim = kind->kv.dim});
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-6);
    a->attention_scale = 1;
    a->embedding_scale = sqrtf((float)a->hidden);
    read_rope(config, a, FULL, "full_attention");
    read_rope(config, a, SLIDING, "sliding_attention");
    if (rq_config_get(config->json, "final_logit_softcapping"))
        a->logit_cap = (float)rq_read_positive(config, "final_logit_softcapping", 0);
    /* That one concerns only the tokens of images. */
    rq_require_text(config, "use_bidirectional_attention", "vision");
}

const rq_family rq_gemma4 = {
    .model_type = "gemma4_text",
    .wrapper = "gemma4",
    .model_class = "Gemma4ForCausalLM",
    .other_classes = {"Gemma4ForConditionalGeneration"},
    .base_class = "Gemma4*Model",
    .naming = &naming,
    .ties_embeddings = true,
    .reads_per_layer_config = true,
    .activation_key = "hidden_activation",
    .activation = RQ_GELU_TANH,
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
};

const rq_family rq_gemma4_unified = {
    .model_type = "gemma4_unified_text",
    .wrapper = "gemma4_unified",
    .model_class = "Gemma4UnifiedForCausalLM",
    .other_classes = {"Gemma4UnifiedForConditionalGeneration"},
    .base_class = "Gemma4Unified*Model",
    .naming = &naming,
    .ties_embeddings = true,
    .reads_per_layer_config = true,
    .activation_key = "hidden_activation",
    .activation = RQ_GELU_TANH,
    .read_structure = read_unified,
    .read_arithmetic = read_arithmetic,
};
