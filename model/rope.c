#include "model/rope.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "model/config.h"

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

struct rope {
    const cJSON *settings;
    const cJSON *context_from; /* the top of the config wins over the settings */
    double theta, factor, original_context;
};

static double clamp_to_unit(double x) {
    return fmin(fmax(x, 0), 1);
}

/* Slows a pair by the factor, in full where `share` is 1. */
static void stretch(rq_architecture *a, const struct rope *rope, size_t pair, double share) {
    a->ropes[0].frequencies[pair] *= (float)(1 - share + share / rope->factor);
}

static bool scale_linear(rq_architecture *a, const struct rope *rope, rq_error *error) {
    (void)error;
    for (size_t i = 0; i < a->ropes[0].dim / 2; i++)
        stretch(a, rope, i, 1);
    return true;
}

static bool scale_llama3(rq_architecture *a, const struct rope *rope, rq_error *error) {
    double low = 0, high = 0;
    if (!rq_config_positive(rope->settings, "low_freq_factor", &low, error) ||
        !rq_config_positive(rope->settings, "high_freq_factor", &high, error))
        return false;
    for (size_t i = 0; i < a->ropes[0].dim / 2; i++) {
        const double turns = rope->original_context * a->ropes[0].frequencies[i] / (2 * M_PI);
        stretch(a, rope, i, 1 - clamp_to_unit((turns - low) / (high - low)));
    }
    return true;
}

/* The pair that makes this many turns over the original context. */
static double pair_with_turns(const rq_architecture *a, const struct rope *rope, double turns) {
    return (double)a->ropes[0].dim * log(rope->original_context / (2 * M_PI * turns)) /
           (2 * log(rope->theta));
}

static double yarn_gain(const struct rope *rope) {
    const double step = 0.1 * log(fmax(rope->factor, 1));
    const double above = cJSON_GetNumberValue(rq_json_get(rope->settings, "mscale"));
    const double below = cJSON_GetNumberValue(rq_json_get(rope->settings, "mscale_all_dim"));
    return above > 0 && below > 0 ? (1 + above * step) / (1 + below * step) : 1 + step;
}

static bool scale_yarn(rq_architecture *a, const struct rope *rope, rq_error *error) {
    double fast = 32, slow = 1, gain = yarn_gain(rope);
    if (!rq_config_positive(rope->settings, "beta_fast", &fast, error) ||
        !rq_config_positive(rope->settings, "beta_slow", &slow, error) ||
        !rq_config_positive(rope->settings, "attention_factor", &gain, error))
        return false;
    double low = pair_with_turns(a, rope, fast), high = pair_with_turns(a, rope, slow);
    if (!cJSON_IsFalse(rq_json_get(rope->settings, "truncate"))) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, (double)a->ropes[0].dim - 1);
    for (size_t i = 0; i < a->ropes[0].dim / 2; i++)
        stretch(a, rope, i, clamp_to_unit(((double)i - low) / (high == low ? 1e-3 : high - low)));
    a->ropes[0].gain = (float)gain;
    a->max_context =
        rq_max(a->max_context, (size_t)fmin(rope->factor * rope->original_context, 1 << 30));
    return true;
}

const cJSON *rq_rope_settings(const cJSON *config) {
    const cJSON *older = rq_config_get(config, "rope_scaling");
    return older && older->child ? older : rq_config_get(config, "rope_parameters");
}

const char *rq_rope_type(const cJSON *settings) {
    const char *type = rq_json_string(settings, "rope_type");
    type = type ? type : rq_json_string(settings, "type");
    return type ? type : "default";
}

/* In f32, as in transformers: at far positions, the last bit of a frequency shows. */
float rq_rope_frequency(const rq_rope *rope, size_t pair) {
    return 1 / powf(rope->theta, (float)(2 * pair) / (float)rope->dim);
}

static bool apply_scaling(rq_architecture *a, struct rope *rope, rq_error *error) {
    static const struct {
        const char *name;
        bool (*scale)(rq_architecture *a, const struct rope *rope, rq_error *error);
    } types[] = {{"linear", scale_linear}, {"llama3", scale_llama3}, {"yarn", scale_yarn}};
    const char *type = rq_rope_type(rope->settings);
    /* "dynamic" changes nothing within max_position_embeddings. */
    if (strcmp(type, "default") == 0 || strcmp(type, "dynamic") == 0)
        return true;
    for (size_t i = 0; i < RQ_COUNT(types); i++)
        if (strcmp(type, types[i].name) == 0)
            return rq_config_positive(rope->settings, "factor", &rope->factor, error) &&
                   rq_config_positive(rope->context_from, ORIGINAL_CONTEXT, &rope->original_context,
                                      error) &&
                   types[i].scale(a, rope, error);
    return rq_fail(error, "the rope type '%s' does not run (default, linear, llama3 and yarn do)",
                   type);
}

bool rq_rope_read(rq_architecture *a, const cJSON *config, bool partial, rq_error *error) {
    const cJSON *settings = rq_rope_settings(config), *item;
    struct rope rope = {settings, rq_config_get(config, ORIGINAL_CONTEXT) ? config : settings,
                        10000, 0, (double)a->max_context};
    cJSON_ArrayForEach(item, settings) {
        if (cJSON_IsObject(item))
            return rq_fail(error, "rope settings for each type of layer do not run");
    }
    double share = partial ? 0.25 : 1;
    const cJSON *places[] = {config, rope.settings};
    for (size_t i = 0; i < RQ_COUNT(places); i++)
        if (!rq_config_positive(places[i], "rope_theta", &rope.theta, error) ||
            !rq_config_positive(places[i], "partial_rotary_factor", &share, error))
            return false;
    if (share > 1 || (share < 1 && !partial))
        return rq_fail(error, "a partial_rotary_factor of %g does not run", share);
    a->ropes[0].dim = (size_t)((double)a->head_dim * share);
    if (a->ropes[0].dim % 2)
        return rq_fail(error, "the part of head_dim that rope turns must be even");

    a->ropes[0].theta = (float)rope.theta;
    for (size_t i = 0; i < a->ropes[0].dim / 2; i++)
        a->ropes[0].frequencies[i] = rq_rope_frequency(&a->ropes[0], i);
    a->ropes[0].gain = 1;
    return apply_scaling(a, &rope, error);
}

void rq_rope_turns(const rq_rope *rope, size_t position, float *turns) {
    const size_t half = rope->dim / 2;
    for (size_t i = 0; i < half; i++) {
        const float angle = (float)position * rope->frequencies[i];
        turns[i] = cosf(angle) * rope->gain;
        turns[half + i] = sinf(angle) * rope->gain;
    }
}
