/* Gemma 4 has Gemma 3's norms and sliding layers. Its full layers have wider heads, and its last
 * layers may borrow earlier ones' keys. The small models give each layer an input of its own, and
 * the mixture has experts beside each dense block. */
#include <math.h>
#include <stdio.h>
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
        [RQ_EXPERTS_GATE_UP]        = {"experts.gate_up_proj",         "ffn_gate_up_exps.weight"},
        [RQ_EXPERTS_DOWN]           = {"experts.down_proj",            "ffn_down_exps.weight"},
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
    a->layer_input = rq_read_count(config, "hidden_size_per_layer_input",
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

#define PATTERN "attention.sliding_window_pattern"
#define LOGIT_CAP "final_logit_softcapping"

static size_t count_owners(const rq_architecture *a) {
    size_t owners = 0;
    while (owners < a->layers && !a->kinds[owners].borrows)
        owners++;
    return owners;
}

static const char *obstacle(const rq_architecture *a) {
    const size_t owners = count_owners(a);
    if (!rq_sliding_window(a))
        return "a Gemma 4 without sliding layers";
    for (const rq_layer_kind *kind = a->kinds + owners; kind < a->kinds + a->layers; kind++)
        if (kind->lender + (kind->rope == SLIDING ? 2U : 1U) != owners)
            return "a Gemma 4 whose num_kv_shared_layers do not follow a sliding and a full layer";
    const rq_rope *full = &a->ropes[FULL];
    return rq_rope_is(&a->ropes[SLIDING], "default") &&
                   (rq_rope_is(full, "default") || rq_rope_is(full, "proportional"))
               ? NULL
               : "a Gemma 4 with other rope scaling than proportional, in its full layers alone";
}

static double slides(const rq_layer_kind *kind) {
    return kind->rope == SLIDING;
}

static double kv_heads(const rq_layer_kind *kind) {
    return (double)kind->kv.count;
}

static double block_width(const rq_layer_kind *kind) {
    return kind->intermediate;
}

static rq_gguf_entries entries(rq_config_reader *config, const rq_architecture *a) {
    (void)config;
    const double full = (double)last_of_type(a, FULL, a->layers)->kv.dim;
    const double sliding = (double)last_of_type(a, SLIDING, a->layers)->kv.dim;
    return (rq_gguf_entries){{
        {PATTERN, RQ_GGUF_FLAG, .of_layer = slides},
        {"attention.head_count_kv", .of_layer = kv_heads},
        {"feed_forward_length", .of_layer = block_width},
        {"attention.key_length", .value = full},
        {"attention.value_length", .value = full},
        {"attention.key_length_swa", .value = sliding},
        {"attention.value_length_swa", .value = sliding},
        {"rope.dimension_count_swa", .value = sliding},
        {"attention.shared_kv_layers", .value = (double)(a->layers - count_owners(a))},
        {"embedding_length_per_layer_input", .value = (double)a->layer_input},
        {LOGIT_CAP, RQ_GGUF_REAL, .value = a->logit_cap}, /* without it, llama.cpp takes 30 */
    }};
}

/* Ollama's own files leave their ropes to its code, and hold the towers too. */
static bool is_ollamas(const rq_gguf_facts *facts) {
    return !rq_gguf_holds(facts, "rope_freqs.weight") ||
           !rq_gguf_holds(facts, "blk.0.layer_output_scale.weight");
}

static const rq_gguf_key keys[] = {
    {"attention.sliding_window", "sliding_window"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
    {"expert_used_count", "top_k_experts"},
    {"expert_shared_feed_forward_length", NULL},
    {0},
};

static size_t first_of_type(const rq_gguf_facts *facts, size_t type) {
    size_t layer = 0;
    while (rq_gguf_fact_at(facts, PATTERN, layer) == (double)(type == FULL) &&
           layer < RQ_MAX_LAYERS)
        layer++;
    return layer;
}

/* Only `per_layer_config` can give other counts to full layers that have values of their own. */
static void list_full_heads(rq_json_builder *config, double count, double dim) {
    const cJSON *types = rq_json_get(config->root, "layer_types"), *type;
    cJSON *by_layer = rq_json_add_object(config, config->root, "per_layer_config");
    size_t layer = 0;
    cJSON_ArrayForEach(type, types) {
        char key[24];
        snprintf(key, sizeof key, "%zu", layer++);
        if (strcmp(type->valuestring, "full_attention") != 0)
            continue;
        cJSON *own = rq_json_add_object(config, by_layer, key);
        rq_json_add_number(config, own, "num_key_value_heads", count);
        rq_json_add_number(config, own, "head_dim", dim);
    }
}

static void add_heads(rq_json_builder *config, const rq_gguf_facts *facts) {
    const char *counts = "attention.head_count_kv";
    const size_t full = first_of_type(facts, FULL);
    const double count = rq_gguf_fact_at(facts, counts, first_of_type(facts, SLIDING));
    const double full_count = rq_gguf_fact_at(facts, counts, full);
    const double full_dim = rq_gguf_fact(facts, "attention.key_length");
    rq_label values;
    snprintf(values.text, sizeof values.text, "blk.%zu.attn_v.weight", full);
    const bool keys_are_values = !rq_gguf_holds(facts, values.text);
    rq_config_put(config, "num_key_value_heads", count);
    rq_config_put(config, "head_dim", rq_gguf_fact(facts, "attention.key_length_swa"));
    rq_json_add_bool(config, config->root, "attention_k_eq_v", keys_are_values);
    if (keys_are_values)
        rq_config_put(config, "num_global_key_value_heads", full_count);
    if (keys_are_values || full_count == count)
        rq_config_put(config, "global_head_dim", full_dim);
    else
        list_full_heads(config, full_count, full_dim);
}

static void complete_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    cJSON *root = config->root;
    const double width = rq_gguf_fact(facts, "feed_forward_length");
    const double cap = rq_gguf_fact_or(facts, LOGIT_CAP, 30);
    const size_t last = (size_t)cJSON_GetArraySize(rq_json_get(root, "layer_types")) - 1;
    add_heads(config, facts);
    rq_config_put(config, "intermediate_size", width);
    rq_json_add_bool(config, root, "use_double_wide_mlp",
                     rq_gguf_fact_at(facts, "feed_forward_length", last) > width);
    rq_json_add_bool(config, root, "enable_moe_block", rq_gguf_fact(facts, "expert_count") > 0);
    rq_config_put(config, "vocab_size_per_layer_input",
                  cJSON_GetNumberValue(rq_json_get(root, "vocab_size")));
    if (cap > 0)
        rq_json_add_float(config, root, LOGIT_CAP, cap);
    rq_config_part_ropes(config, rq_gguf_fact_or(facts, "rope.freq_base", 1e4),
                         rq_gguf_fact_or(facts, "rope.freq_base_swa", 1e4));
}

/* Files of both are read as the first. */
#define GGUF                                                                                     \
    {                                                                                            \
        "gemma4", .disowns = is_ollamas, .proportional_rope = true, .window_period = PERIOD,     \
                  .lists_windows = true, .obstacle = obstacle, .entries = entries, .keys = keys, \
                  .complete_config = complete_config                                             \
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
    .gguf = GGUF,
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
    .gguf = GGUF,
};
