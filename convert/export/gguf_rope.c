/* The keys and the tensors that describe the ropes. */
#include <math.h>
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/names.h"
#include "formats/view.h"
#include "model/config.h"
#include "model/rope.h"

#define ORIGINAL_CONTEXT ".rope.scaling.original_context_length"

static void add_axes(rq_gguf_export *job, const cJSON *rope) {
    static const double usual_sections[] = {11, 11, 10, 0};
    const cJSON *sections = rq_json_get(rope, "mrope_section");
    rq_gguf_add_array(&job->header, ".rope.dimension_sections", RQ_GGUF_I32, 4);
    for (int i = 0; i < 4; i++)
        rq_gguf_put_number(&job->header, RQ_GGUF_I32,
                           sections ? cJSON_GetNumberValue(cJSON_GetArrayItem(sections, i))
                                    : usual_sections[i]);
}

/* GGUF has some scalings as a tensor: what each frequency is divided by. It is read from `listed`,
 * unless that is NULL. */
static bool add_divisors(rq_gguf_export *job, const char *name, const cJSON *listed,
                         rq_error *error) {
    rq_export_plan *plan = job->plan;
    const rq_rope *rope = &job->model->architecture.ropes[0];
    const size_t pairs = rope->dim / 2;
    struct {
        rq_band band;
        rq_outcome outcome;
        float divisors[RQ_COUNT(rope->frequencies)];
    } *made = rq_arena_alloc(plan->arena, 1, sizeof *made, error);
    if (!made)
        return false;
    for (size_t i = 0; i < pairs; i++)
        made->divisors[i] = listed ? (float)cJSON_GetArrayItem(listed, (int)i)->valuedouble
                            : rope->frequencies[i] > 0
                                ? rq_rope_frequency(rope, i) / rope->frequencies[i]
                                : RQ_GGUF_STILL;
    made->band = (rq_band){rq_plain_encoding(RQ_F32), 0, 1, pairs, {made->divisors}};
    made->outcome.source = plan->source->tensors;
    rq_item item = {rq_tensor_in_memory(made->outcome.source, &made->band),
                    .outcome = &made->outcome};
    item.tensor.name = name;
    item.tensor.shape = (rq_shape){1, {pairs}};
    return rq_store_as(plan, &item, made->band.encoding, error) &&
           rq_export_add_item(plan, &item, NULL, error);
}

static bool add_longrope(rq_gguf_export *job, const rq_rope *rope, rq_error *error) {
    rq_gguf_add_size(job, ORIGINAL_CONTEXT, rope->short_context);
    rq_gguf_add_float(job, ".rope.scaling.attn_factor", rope->gain);
    return add_divisors(job, RQ_GGUF_LONG_FACTORS, rq_json_get(rope->settings, "long_factor"),
                        error) &&
           add_divisors(job, RQ_GGUF_SHORT_FACTORS, rq_json_get(rope->settings, "short_factor"),
                        error);
}

static double setting_or(const cJSON *rope, const char *key, double usual) {
    return rq_json_get(rope, key) ? cJSON_GetNumberValue(rq_json_get(rope, key)) : usual;
}

static bool is_untruncated(const cJSON *rope) {
    return cJSON_IsFalse(rq_json_get(rope, "truncate"));
}

static bool has_own_betas(const cJSON *rope) {
    return setting_or(rope, "beta_fast", 32) != 32 || setting_or(rope, "beta_slow", 1) != 1;
}

static void add_ramp(rq_gguf_export *job, const cJSON *rope) {
    const double fast = setting_or(rope, "beta_fast", 32), slow = setting_or(rope, "beta_slow", 1);
    if (is_untruncated(rope)) {
        rq_gguf_add_number(&job->header, ".rope.scaling.yarn_truncate", RQ_GGUF_BOOL, false);
        rq_warn(job->plan->observer,
                "llama.cpp ignores YaRN's truncate, as it does in every GGUF of this model, so its "
                "logits differ a little from transformers'");
    }
    if (!has_own_betas(rope))
        return;
    rq_gguf_add_float(job, ".rope.scaling.yarn_beta_fast", fast);
    rq_gguf_add_float(job, ".rope.scaling.yarn_beta_slow", slow);
    rq_warn(job->plan->observer,
            "llama.cpp takes YaRN's betas from no file; run it with --yarn-beta-fast %g "
            "--yarn-beta-slow %g",
            fast, slow);
}

static void add_yarn(rq_gguf_export *job, const rq_architecture *a, const cJSON *rope,
                     double factor) {
    const cJSON *config = job->plan->source->config;
    const char *key = "original_max_position_embeddings";
    size_t limit = 0, original = 0;
    rq_config_size(config, "max_position_embeddings", a->max_context, UINT32_MAX, &limit,
                   &(rq_error){0});
    original = (size_t)setting_or(rope, key, (double)limit);
    rq_config_size(config, key, original, UINT32_MAX, &original, &(rq_error){0});
    rq_gguf_add_size(job, ORIGINAL_CONTEXT, original);

    /* Latent attention has its gain in the scores' scale. */
    const double ratio = a->ropes[0].gain / rq_gguf_yarn_gain(factor);
    if (fabs(ratio - 1) > 1e-6 && !a->latent.rank)
        rq_gguf_add_float(job, ".rope.scaling.attn_factor", ratio);
    add_ramp(job, rope);
}

bool rq_gguf_add_rope(rq_gguf_export *job, rq_error *error) {
    const rq_architecture *a = &job->model->architecture;
    const cJSON *rope = a->ropes[0].settings;
    const char *type = rq_rope_type(rope);
    const double factor = cJSON_GetNumberValue(rq_json_get(rope, "factor"));
    if (job->family->rope_axes)
        add_axes(job, rope);
    rq_gguf_add_float(job, ".rope.freq_base", a->ropes[0].theta);
    if (a->ropes[1].dim)
        rq_gguf_add_float(job, ".rope.freq_base_swa", a->ropes[1].theta);
    rq_gguf_add_size(job, ".rope.dimension_count", a->ropes[0].dim);
    if (a->ropes[0].short_context)
        return add_longrope(job, &a->ropes[0], error);
    if (job->family->proportional_rope)
        return add_divisors(job, RQ_ROPE_DIVISORS_NAME, NULL, error);
    if (strcmp(type, "linear") == 0 || strcmp(type, "yarn") == 0) {
        rq_gguf_add_text(&job->header, ".rope.scaling.type", type);
        rq_gguf_add_float(job, ".rope.scaling.factor", factor);
    }
    if (strcmp(type, "yarn") == 0)
        add_yarn(job, a, rope, factor);
    return strcmp(type, "llama3") != 0 ||
           rq_checkpoint_find_logical(job->plan->source, RQ_ROPE_DIVISORS_NAME) ||
           add_divisors(job, RQ_ROPE_DIVISORS_NAME, NULL, error);
}

const char *rq_gguf_rope_obstacle(const rq_gguf_export *job) {
    const rq_gguf_family *family = job->family;
    const rq_rope *rope = &job->model->architecture.ropes[0];
    if (rope->short_context)
        return family->longrope ? NULL : "LongRoPE in this family";
    if (rq_rope_is(rope, "llama3") && !family->llama3_rope)
        return "Llama 3's rope scaling in another family";
    if (rq_rope_is(rope, "proportional") && !family->proportional_rope)
        return "a proportional rope in this family";
    if (!rq_rope_is(rope, "yarn") || family->states_yarn_ramp)
        return NULL;
    if (is_untruncated(rope->settings))
        return "YaRN without truncation";
    return has_own_betas(rope->settings)
               ? "YaRN with another beta_fast than 32, or beta_slow than 1"
               : NULL;
}
