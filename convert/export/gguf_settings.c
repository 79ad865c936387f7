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

static void add_float(rq_gguf_export *job, const char *key, double value) {
    rq_gguf_add_number(&job->header, key, RQ_GGUF_F32, value);
}

/* Where llama.cpp has no window, it runs the model rightly only within that. */
static size_t context_length(const rq_gguf_export *job, const rq_architecture *a) {
    const size_t window = rq_sliding_window(a);
    return window && !job->family->window_period ? rq_min(window, a->max_context) : a->max_context;
}

static void add_sizes(rq_gguf_export *job, const rq_architecture *a) {
    const struct {
        const char *key;
        size_t size; /* 0 leaves it out */
    } sizes[] = {
        {".context_length", context_length(job, a)},
        {".embedding_length", a->hidden},
        {".feed_forward_length", a->intermediate},
        {".attention.head_count", a->heads},
        {".expert_count", a->mixture.experts},
        {".expert_used_count", a->mixture.routes},
        {".expert_feed_forward_length", a->mixture.width},
        {".expert_shared_feed_forward_length", a->mixture.shared_width},
        {".ssm.conv_kernel", a->delta.taps},
        {".ssm.state_size", a->delta.key_dim},
        {".ssm.group_count", a->delta.key_heads},
        {".ssm.time_step_rank", a->delta.value_heads},
        {".block_count", a->layers},
        {".vocab_size", a->vocabulary},
        {".attention.head_count_kv", a->kv_heads},
        {".attention.key_length", a->head_dim},
        {".attention.value_length", a->head_dim},
        {".attention.sliding_window", job->family->window_period ? rq_sliding_window(a) : 0},
    };
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        if (sizes[i].size)
            add_size(job, sizes[i].key, sizes[i].size);
}

static void add_arithmetic(rq_gguf_export *job, const rq_architecture *a) {
    add_float(job,
              a->norm_type == RQ_LAYER_NORM ? ".attention.layer_norm_epsilon"
                                            : ".attention.layer_norm_rms_epsilon",
              a->norm_epsilon);
    if (a->attention_cap != 0)
        add_float(job, ".attn_logit_softcapping", a->attention_cap);
    if (a->logit_cap != 0)
        add_float(job, ".final_logit_softcapping", a->logit_cap);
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
static bool add_divisors(rq_gguf_export *job, const rq_architecture *a, rq_error *error) {
    rq_export_plan *plan = job->plan;
    const size_t pairs = a->ropes[0].dim / 2;
    struct {
        rq_band band;
        rq_outcome outcome;
        float divisors[RQ_COUNT(a->ropes[0].frequencies)];
    } *made = rq_arena_alloc(plan->arena, 1, sizeof *made, error);
    if (!made)
        return false;
    for (size_t i = 0; i < pairs; i++)
        made->divisors[i] = rq_rope_frequency(&a->ropes[0], i) / a->ropes[0].frequencies[i];
    made->band = (rq_band){rq_plain_encoding(RQ_F32), 0, 1, pairs, {made->divisors}};
    made->outcome.source = plan->source->tensors;
    rq_item item = {rq_tensor_in_memory(made->outcome.source, &made->band),
                    .outcome = &made->outcome};
    item.tensor.name = RQ_ROPE_DIVISORS_NAME;
    item.tensor.shape = (rq_shape){1, {pairs}};
    return rq_store_as(plan, &item, made->band.encoding, error) &&
           rq_export_add_item(plan, &item, NULL, error);
}

static void add_yarn(rq_gguf_export *job, const rq_architecture *a, const cJSON *rope,
                     double factor) {
    size_t original = 0;
    rq_config_size(job->plan->source->config, "max_position_embeddings", a->max_context, UINT32_MAX,
                   &original, &(rq_error){0});
    const char *key = "original_max_position_embeddings";
    rq_gguf_add_number(&job->header, ".rope.scaling.original_context_length", RQ_GGUF_U32,
                       rq_json_get(rope, key) ? rq_json_get(rope, key)->valuedouble
                                              : (double)original);

    const double ratio = a->ropes[0].gain / rq_gguf_yarn_gain(factor);
    if (fabs(ratio - 1) > 1e-6)
        add_float(job, ".rope.scaling.attn_factor", ratio);
}

static bool add_rope(rq_gguf_export *job, const rq_architecture *a, const cJSON *rope,
                     rq_error *error) {
    const char *type = rq_rope_type(rope);
    const double factor = cJSON_GetNumberValue(rq_json_get(rope, "factor"));
    add_float(job, ".rope.freq_base", a->ropes[0].theta);
    if (a->ropes[1].dim)
        add_float(job, ".rope.freq_base_swa", a->ropes[1].theta);
    add_size(job, ".rope.dimension_count", a->ropes[0].dim);
    if (strcmp(type, "linear") == 0 || strcmp(type, "yarn") == 0) {
        rq_gguf_add_text(&job->header, ".rope.scaling.type", type);
        add_float(job, ".rope.scaling.factor", factor);
    }
    if (strcmp(type, "yarn") == 0)
        add_yarn(job, a, rope, factor);
    return strcmp(type, "llama3") != 0 ||
           rq_checkpoint_find_logical(job->plan->source, RQ_ROPE_DIVISORS_NAME) ||
           add_divisors(job, a, error);
}

static bool differs(const cJSON *rope, const char *key, double usual) {
    return rq_json_get(rope, key) && cJSON_GetNumberValue(rq_json_get(rope, key)) != usual;
}

/* What llama.cpp would ignore in the rope's settings, or NULL. */
static const char *rope_obstacle(const rq_gguf_export *job, const cJSON *rope) {
    const char *type = rq_rope_type(rope);
    if (strcmp(type, "llama3") == 0 && !job->family->llama3_rope)
        return "Llama 3's rope scaling in another family";
    if (strcmp(type, "yarn") != 0)
        return NULL;
    if (cJSON_IsFalse(rq_json_get(rope, "truncate")))
        return "YaRN without truncation";
    return differs(rope, "beta_fast", 32) || differs(rope, "beta_slow", 1)
               ? "YaRN with another beta_fast than 32, or beta_slow than 1"
               : NULL;
}

/* Only its newer versions read a pattern, so the family's own is the one that we write. */
static bool has_usual_windows(const rq_architecture *a, size_t period) {
    for (size_t i = 0; period && rq_sliding_window(a) && i < a->layers; i++)
        if (!a->kinds[i].window != ((i + 1) % period == 0))
            return false;
    return true;
}

/* What llama.cpp would refuse, or run as another model, or NULL. */
static const char *obstacle(const rq_gguf_export *job, const rq_architecture *a) {
    const rq_gguf_family *family = job->family;
    if (job->model->weights.candidates)
        return "a head for only some of the tokens";
    if (a->mixture.experts && !a->mixture.renormalize)
        return "experts without norm_topk_prob";
    if (a->mixture.experts && a->intermediate)
        return "dense layers among those with experts";
    if (a->output_bias && !family->output_bias)
        return "attention_bias in this family";
    if (!has_usual_windows(a, family->window_period))
        return "another pattern of sliding layers than the family's";
    const char *own = family->obstacle ? family->obstacle(a) : NULL;
    return own ? own : rope_obstacle(job, a->ropes[0].settings);
}

bool rq_gguf_add_settings(rq_gguf_export *job, rq_error *error) {
    const rq_architecture *a = &job->model->architecture;
    const cJSON *rope = a->ropes[0].settings;
    if (obstacle(job, a))
        return rq_fail(error, "%s: llama.cpp does not run %s; " RQ_OTHER_TARGETS,
                       job->plan->source->path, obstacle(job, a));
    add_sizes(job, a);
    add_arithmetic(job, a);
    if (a->delta.taps)
        add_delta_net(job, a, rope);
    return !a->ropes[0].dim || add_rope(job, a, rope, error);
}
