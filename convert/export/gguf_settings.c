/* The metadata that describes the model. */
#include <math.h>
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/names.h"
#include "formats/view.h"
#include "model/config.h"
#include "model/rope.h"

static void add_size(rq_gguf_export *job, const char *key, size_t size) {
    rq_gguf_add_number(&job->header, key, RQ_GGUF_U32, (double)size);
}

/* Under GGUF's name for one of Hugging Face's keys. Zero stands for a setting that is absent. */
static void add_setting(rq_gguf_export *job, const char *hf, rq_gguf_kind kind, double value) {
    char key[64];
    snprintf(key, sizeof key, ".%s", rq_gguf_key_for(hf));
    if (value > 0)
        rq_gguf_add_number(&job->header, key, kind, value);
}

static void add_sizes(rq_gguf_export *job, const rq_architecture *a) {
    const struct {
        const char *hf;
        size_t size;
    } sizes[] = {
        {"max_position_embeddings", a->max_context},
        {"hidden_size", a->hidden},
        {"intermediate_size", a->intermediate},
        {"num_attention_heads", a->heads},
        {"num_experts", a->mixture.experts},
        {"num_experts_per_tok", a->mixture.routes},
        {"moe_intermediate_size", a->mixture.width},
        {"shared_expert_intermediate_size", a->mixture.shared_width},
        {"linear_conv_kernel_dim", a->delta.taps},
        {"linear_key_head_dim", a->delta.key_dim},
        {"linear_num_key_heads", a->delta.key_heads},
        {"linear_num_value_heads", a->delta.value_heads},
    };
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        add_setting(job, sizes[i].hf, RQ_GGUF_U32, (double)sizes[i].size);
    add_setting(job, "rms_norm_eps", RQ_GGUF_F32, a->norm_epsilon);
    add_size(job, ".block_count", a->layers);
    add_size(job, ".vocab_size", a->vocabulary);
    add_size(job, ".attention.head_count_kv", a->kv_heads);
    add_size(job, ".attention.key_length", a->head_dim);
    add_size(job, ".attention.value_length", a->head_dim);
}

static void add_delta_net(rq_gguf_export *job, const rq_architecture *a, const cJSON *rope) {
    add_size(job, ".ssm.inner_size", a->delta.value_heads * a->delta.value_dim);
    if (rq_attention_interval(a)) {
        add_size(job, ".full_attention_interval", rq_attention_interval(a));
    } else {
        rq_gguf_add_array(&job->header, ".attention.recurrent_layers", RQ_GGUF_BOOL, a->layers);
        for (size_t i = 0; i < a->layers; i++)
            rq_gguf_put_number(&job->header, RQ_GGUF_BOOL, a->kinds[i].delta);
    }

    static const double usual_sections[] = {11, 11, 10, 0};
    const cJSON *sections = rq_json_get(rope, "mrope_section");
    rq_gguf_add_array(&job->header, ".rope.dimension_sections", RQ_GGUF_I32, 4);
    for (int i = 0; i < 4; i++)
        rq_gguf_put_number(&job->header, RQ_GGUF_I32,
                           sections ? cJSON_GetNumberValue(cJSON_GetArrayItem(sections, i))
                                    : usual_sections[i]);
}

/* GGUF has Llama 3's scaling as a tensor: what each frequency is divided by. */
static bool ship_divisors(rq_gguf_export *job, const rq_architecture *a, rq_error *error) {
    rq_shipment *shipment = job->shipment;
    const size_t pairs = a->ropes[0].dim / 2;
    struct {
        rq_band band;
        rq_outcome outcome;
        float divisors[RQ_COUNT(a->ropes[0].frequencies)];
    } *made = rq_arena_alloc(shipment->arena, 1, sizeof *made, error);
    if (!made)
        return false;
    for (size_t i = 0; i < pairs; i++)
        made->divisors[i] = rq_rope_frequency(&a->ropes[0], i) / a->ropes[0].frequencies[i];
    made->band = (rq_band){rq_plain_encoding(RQ_F32), 0, 1, pairs, {made->divisors}};
    made->outcome.source = shipment->source->tensors;
    rq_item item = {rq_tensor_in_memory(made->outcome.source, &made->band),
                    .outcome = &made->outcome};
    item.tensor.name = RQ_ROPE_DIVISORS_NAME;
    item.tensor.shape = (rq_shape){1, {pairs}};
    return rq_store_as(shipment, &item, made->band.encoding, error) &&
           rq_ship_item(shipment, &item, NULL, error);
}

static void add_yarn(rq_gguf_export *job, const rq_architecture *a, const cJSON *rope,
                     double factor) {
    size_t original = 0;
    rq_config_size(job->shipment->source->config, "max_position_embeddings", a->max_context,
                   UINT32_MAX, &original, &(rq_error){0});
    const char *key = "original_max_position_embeddings";
    add_setting(job, key, RQ_GGUF_U32,
                rq_json_get(rope, key) ? rq_json_get(rope, key)->valuedouble : (double)original);

    const double ratio = a->ropes[0].gain / rq_gguf_yarn_gain(factor);
    if (fabs(ratio - 1) > 1e-6)
        rq_gguf_add_number(&job->header, ".rope.scaling.attn_factor", RQ_GGUF_F32, ratio);
}

static bool add_rope(rq_gguf_export *job, const rq_architecture *a, const cJSON *rope,
                     rq_error *error) {
    const char *type = rq_rope_type(rope);
    const double factor = cJSON_GetNumberValue(rq_json_get(rope, "factor"));
    add_setting(job, "rope_theta", RQ_GGUF_F32, a->ropes[0].theta);
    add_size(job, ".rope.dimension_count", a->ropes[0].dim);
    if (strcmp(type, "linear") == 0 || strcmp(type, "yarn") == 0) {
        rq_gguf_add_text(&job->header, ".rope.scaling.type", type);
        rq_gguf_add_number(&job->header, ".rope.scaling.factor", RQ_GGUF_F32, factor);
    }
    if (strcmp(type, "yarn") == 0)
        add_yarn(job, a, rope, factor);
    return strcmp(type, "llama3") != 0 ||
           rq_checkpoint_find_logical(job->shipment->source, RQ_ROPE_DIVISORS_NAME) ||
           ship_divisors(job, a, error);
}

static bool differs(const cJSON *rope, const char *key, double usual) {
    return rq_json_get(rope, key) && cJSON_GetNumberValue(rq_json_get(rope, key)) != usual;
}

/* What llama.cpp would ignore in the rope's settings, or NULL. */
static const char *rope_obstacle(const rq_gguf_export *job, const cJSON *rope) {
    const char *type = rq_rope_type(rope);
    if (strcmp(type, "llama3") == 0 && strcmp(job->family->architecture, "llama") != 0)
        return "Llama 3's rope scaling in another family";
    if (strcmp(type, "yarn") != 0)
        return NULL;
    if (cJSON_IsFalse(rq_json_get(rope, "truncate")))
        return "YaRN without truncation";
    return differs(rope, "beta_fast", 32) || differs(rope, "beta_slow", 1)
               ? "YaRN with another beta_fast than 32, or beta_slow than 1"
               : NULL;
}

/* What llama.cpp would refuse, or run as another model, or NULL. */
static const char *obstacle(const rq_gguf_export *job, const rq_architecture *a,
                            const cJSON *rope) {
    const char *architecture = job->family->architecture;
    if (job->model->weights.candidates)
        return "a head for only some of the tokens";
    if (a->mixture.experts && !a->mixture.renormalize)
        return "experts without norm_topk_prob";
    if (a->mixture.experts && a->intermediate)
        return "dense layers among those with experts";
    if (a->delta.key_dim != a->delta.value_dim)
        return "a delta net whose keys and values differ in size";
    if (strcmp(architecture, "qwen2") == 0 && a->heads * a->head_dim != a->hidden)
        return "a Qwen2 whose heads do not add up to hidden_size";
    if (a->output_bias && strcmp(architecture, "llama") != 0)
        return "a Qwen with attention_bias";
    return rope_obstacle(job, rope);
}

bool rq_gguf_add_settings(rq_gguf_export *job, rq_error *error) {
    const rq_checkpoint *source = job->shipment->source;
    const rq_architecture *a = &job->model->architecture;
    const cJSON *rope = rq_rope_settings(source->config);
    if (obstacle(job, a, rope))
        return rq_fail(error, "%s: llama.cpp does not run %s; " RQ_OTHER_TARGETS, source->path,
                       obstacle(job, a, rope));
    add_sizes(job, a);
    if (job->family->delta_net)
        add_delta_net(job, a, rope);
    return add_rope(job, a, rope, error);
}
