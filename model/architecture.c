#include "model/architecture.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "base/text.h"
#include "model/config.h"
#include "model/layers.h"
#include "model/rope.h"

enum { MAX_HEADS = 4096, MAX_WIDTH = 1 << 20, MAX_ITEMS = 1 << 30 };

/* What turns sliding attention on: nothing, use_sliding_window, or a sliding_window that is not
 * null. */
typedef enum windowing { NO_WINDOW, WINDOW_BY_FLAG, WINDOW_BY_SIZE } windowing;

/* What sets a family apart, and the defaults that transformers gives it. */
static const struct family {
    const char *name;
    bool qkv_bias, no_bias, head_norms, reads_mlp_bias, mixture, hybrid;
    windowing window;
    size_t kv_heads, head_dim, max_context; /* zero stands for heads, hidden / heads, and 32,768 */
} families[] = {
    {"llama", .reads_mlp_bias = true, .max_context = 2048},
    {"mistral", .no_bias = true, .window = WINDOW_BY_SIZE, .kv_heads = 8, .max_context = 131072},
    {"qwen2", .qkv_bias = true, .window = WINDOW_BY_FLAG},
    {"qwen3", .head_norms = true, .window = WINDOW_BY_FLAG, .head_dim = 128},
    {"qwen3_moe", .head_norms = true, .window = WINDOW_BY_FLAG, .mixture = true},
    {"qwen3_5", .head_norms = true, .hybrid = true, .head_dim = 256},
    {"qwen3_5_moe", .head_norms = true, .mixture = true, .hybrid = true, .head_dim = 256},
};

/* A multimodal model's language part has "_text" after its name. */
static bool is_named(const struct family *family, const char *name) {
    const char *rest = rq_starts_with(name, family->name) ? name + strlen(family->name) : NULL;
    return rest && (!*rest || (family->hybrid && strcmp(rest, "_text") == 0));
}

static const struct family *find_family(const cJSON *config, rq_error *error) {
    const char *name = rq_config_architecture(config);
    for (size_t i = 0; name && i < RQ_COUNT(families); i++)
        if (is_named(&families[i], name))
            return &families[i];
    if (name)
        rq_fail(error,
                "the architecture '%s' converts, but does not run (llama, mistral, qwen2, qwen3, "
                "qwen3_moe, qwen3_5 and qwen3_5_moe do)",
                name);
    else
        rq_fail(error, "it has no model_type");
    return NULL;
}

static bool is_null(const cJSON *config, const char *key) {
    return !rq_config_get(config, key) &&
           (cJSON_GetObjectItemCaseSensitive(config, key) ||
            cJSON_GetObjectItemCaseSensitive(rq_json_get(config, "text_config"), key));
}

static size_t usual_kv_heads(const struct family *family, const cJSON *config, size_t heads) {
    return family->kv_heads && !is_null(config, "num_key_value_heads") ? family->kv_heads : heads;
}

static bool read_sizes(rq_architecture *a, const struct family *family, const cJSON *config,
                       rq_error *error) {
    if (!rq_config_size(config, "num_hidden_layers", 0, RQ_MAX_LAYERS, &a->layers, error) ||
        !rq_config_size(config, "hidden_size", 0, MAX_WIDTH, &a->hidden, error) ||
        !rq_config_size(config, "vocab_size", 0, MAX_ITEMS, &a->vocabulary, error) ||
        !rq_config_size(config, "num_attention_heads", 0, MAX_HEADS, &a->heads, error) ||
        !rq_config_size(config, "num_key_value_heads", usual_kv_heads(family, config, a->heads),
                        MAX_HEADS, &a->kv_heads, error) ||
        !rq_config_size(config, "head_dim",
                        family->head_dim ? family->head_dim : a->hidden / a->heads, RQ_MAX_HEAD_DIM,
                        &a->head_dim, error) ||
        !rq_config_size(config, "max_position_embeddings",
                        family->max_context ? family->max_context : 32768, MAX_ITEMS,
                        &a->max_context, error))
        return false;
    if (a->heads % a->kv_heads)
        return rq_fail(error, "num_key_value_heads must divide num_attention_heads");
    a->candidates = a->vocabulary;
    return a->heads * a->head_dim <= MAX_WIDTH ||
           rq_fail(error, "all heads together must be at most %d wide", MAX_WIDTH);
}

static bool read_layers(rq_architecture *a, const struct family *family, const cJSON *config,
                        rq_error *error) {
    if ((family->mixture && !rq_read_mixtures(a, config, family->hybrid, error)) ||
        (family->hybrid && !rq_read_delta_nets(a, config, error)))
        return false;
    a->attention_layers = a->layers - a->delta.layers;
    for (size_t i = 0; i < a->layers; i++)
        if (!a->kinds[i].mixture)
            return rq_config_size(config, "intermediate_size", 0, MAX_WIDTH, &a->intermediate,
                                  error);
    return true;
}

/* Within its window, sliding attention is full attention. */
static bool limit_to_window(rq_architecture *a, windowing kind, const cJSON *config,
                            rq_error *error) {
    if (kind == NO_WINDOW || is_null(config, "sliding_window") ||
        (kind == WINDOW_BY_FLAG && !cJSON_IsTrue(rq_config_get(config, "use_sliding_window"))))
        return true;
    size_t window;
    if (!rq_config_size(config, "sliding_window", 4096, MAX_ITEMS, &window, error))
        return false;
    a->is_windowed = window < a->max_context;
    a->max_context = rq_min(a->max_context, window);
    return true;
}

/* A switch that we run in one position only. */
struct fixed {
    const char *key;
    bool value;
};

static bool check_fixed(const cJSON *config, const struct fixed *settings, size_t count,
                        rq_error *error) {
    for (const struct fixed *setting = settings; setting < settings + count; setting++) {
        const cJSON *places[] = {rq_json_get(config, setting->key),
                                 rq_config_get(config, setting->key)};
        for (size_t i = 0; i < RQ_COUNT(places); i++)
            if (cJSON_IsBool(places[i]) && cJSON_IsTrue(places[i]) != setting->value)
                return rq_fail(error, "a model whose %s is %s converts, but does not run",
                               setting->key, setting->value ? "false" : "true");
    }
    return true;
}

static bool read_blocks(rq_architecture *a, const struct family *family, const cJSON *config,
                        rq_error *error) {
    static const struct fixed hybrid[] = {
        {"attn_output_gate", true}, {"use_qk_norm", true}, {"shared_expert_gate", true}};
    const cJSON *by_layer = rq_config_get(config, "per_layer_config");
    if (by_layer && by_layer->child)
        return rq_fail(error, "a model with a per_layer_config converts, but does not run");
    a->head_norms = family->head_norms;
    a->embedding_scale = 1;
    a->attention_scale = 1 / sqrtf((float)a->head_dim);
    a->gated_feed_forward = true;
    a->gated_attention = a->centred_norms = family->hybrid;
    a->output_bias = !family->qkv_bias && !family->no_bias &&
                     cJSON_IsTrue(rq_config_get(config, "attention_bias"));
    a->qkv_bias = family->qkv_bias || a->output_bias;
    a->feed_forward_bias =
        family->reads_mlp_bias && cJSON_IsTrue(rq_config_get(config, "mlp_bias"));
    return !family->hybrid || check_fixed(config, hybrid, RQ_COUNT(hybrid), error);
}

bool rq_architecture_read_sizes(rq_architecture *a, const cJSON *config, rq_error *error) {
    *a = (rq_architecture){0};
    const struct family *family = find_family(config, error);
    return family && read_sizes(a, family, config, error) &&
           read_layers(a, family, config, error) && read_blocks(a, family, config, error);
}

static bool refuse_other_arithmetic(const cJSON *config, rq_error *error) {
    static const struct fixed common[] = {
        {"is_causal", true},
        {"rope_traditional", false}, /* mlx-lm's, and the rest Drama's */
        {"rotary_interleaved", false},
        {"layernorm_zero_centered_gamma", true},
    };
    const char *activation = cJSON_GetStringValue(rq_config_get(config, "hidden_act"));
    if (activation && strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return rq_fail(error, "the activation '%s' does not run (silu does)", activation);
    return check_fixed(config, common, RQ_COUNT(common), error) &&
           rq_config_refuse_additions(config, error);
}

bool rq_architecture_read(rq_architecture *a, const cJSON *config, rq_error *error) {
    const struct family *family = find_family(config, error);
    double epsilon = 1e-6;
    if (!family || !rq_architecture_read_sizes(a, config, error) ||
        !rq_config_positive(config, "rms_norm_eps", &epsilon, error))
        return false;
    a->norm_epsilon = (float)fmin(epsilon, 1e30);
    return rq_rope_read(a, config, family->hybrid, error) &&
           limit_to_window(a, family->window, config, error) &&
           refuse_other_arithmetic(config, error);
}

size_t rq_attention_interval(const rq_architecture *a) {
    size_t interval = 1;
    while (interval <= a->layers && a->kinds[interval - 1].delta)
        interval++;
    for (size_t i = 0; i < a->layers; i++)
        if (a->kinds[i].delta != ((i + 1) % interval != 0))
            return 0;
    return interval;
}
