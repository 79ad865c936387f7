#include "model/rope.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "model/config.h"

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

struct scaling {
    rq_rope *rope;
    size_t *max_context;
    const cJSON *settings;
    const cJSON *context_from; /* the top of the config wins over the settings */
    double theta, factor, original_context;
};

static double clamp_to_unit(double x) {
    return fmin(fmax(x, 0), 1);
}

/* Slows a pair by the factor, in full where `share` is 1. */
static void stretch(const struct scaling *scaling, size_t pair, double share) {
    scaling->rope->frequencies[pair] *= (float)(1 - share + share / scaling->factor);
}

static bool scale_linear(const struct scaling *scaling, rq_error *error) {
    (void)error;
    for (size_t i = 0; i < scaling->rope->dim / 2; i++)
        stretch(scaling, i, 1);
    return true;
}

static bool scale_llama3(const struct scaling *scaling, rq_error *error) {
    double low = 0, high = 0;
    if (!rq_config_positive(scaling->settings, "low_freq_factor", &low, error) ||
        !rq_config_positive(scaling->settings, "high_freq_factor", &high, error))
        return false;
    for (size_t i = 0; i < scaling->rope->dim / 2; i++) {
        const double turns = scaling->original_context * scaling->rope->frequencies[i] / (2 * M_PI);
        stretch(scaling, i, 1 - clamp_to_unit((turns - low) / (high - low)));
    }
    return true;
}

/* The pair that makes this many turns over the original context. */
static double pair_with_turns(const struct scaling *scaling, double turns) {
    return (double)scaling->rope->dim * log(scaling->original_context / (2 * M_PI * turns)) /
           (2 * log(scaling->theta));
}

static double yarn_gain(const struct scaling *scaling) {
    const double step = 0.1 * log(fmax(scaling->factor, 1));
    const double above = cJSON_GetNumberValue(rq_json_get(scaling->settings, "mscale"));
    const double below = cJSON_GetNumberValue(rq_json_get(scaling->settings, "mscale_all_dim"));
    return above > 0 && below > 0 ? (1 + above * step) / (1 + below * step) : 1 + step;
}

static bool scale_yarn(const struct scaling *scaling, rq_error *error) {
    double fast = 32, slow = 1, gain = yarn_gain(scaling);
    if (!rq_config_positive(scaling->settings, "beta_fast", &fast, error) ||
        !rq_config_positive(scaling->settings, "beta_slow", &slow, error) ||
        !rq_config_positive(scaling->settings, "attention_factor", &gain, error))
        return false;
    double low = pair_with_turns(scaling, fast), high = pair_with_turns(scaling, slow);
    if (!cJSON_IsFalse(rq_json_get(scaling->settings, "truncate"))) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, (double)scaling->rope->dim - 1);
    for (size_t i = 0; i < scaling->rope->dim / 2; i++)
        stretch(scaling, i, clamp_to_unit(((double)i - low) / (high == low ? 1e-3 : high - low)));
    scaling->rope->gain = (float)gain;
    *scaling->max_context = rq_max(
        *scaling->max_context, (size_t)fmin(scaling->factor * scaling->original_context, 1 << 30));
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

bool rq_rope_is(const rq_rope *rope, const char *type) {
    return strcmp(rq_rope_type(rope->settings), type) == 0;
}

static bool apply_scaling(struct scaling *scaling, rq_error *error) {
    static const struct {
        const char *name;
        bool (*scale)(const struct scaling *scaling, rq_error *error);
    } types[] = {{"linear", scale_linear}, {"llama3", scale_llama3}, {"yarn", scale_yarn}};
    /* "dynamic" changes nothing within max_position_embeddings. */
    if (rq_rope_is(scaling->rope, "default") || rq_rope_is(scaling->rope, "dynamic"))
        return true;
    for (size_t i = 0; i < RQ_COUNT(types); i++)
        if (rq_rope_is(scaling->rope, types[i].name))
            return rq_config_positive(scaling->settings, "factor", &scaling->factor, error) &&
                   rq_config_positive(scaling->context_from, ORIGINAL_CONTEXT,
                                      &scaling->original_context, error) &&
                   types[i].scale(scaling, error);
    return rq_fail(error, "the rope type '%s' does not run (default, linear, llama3 and yarn do)",
                   rq_rope_type(scaling->settings));
}

static size_t read_dim(rq_config_reader *config, const cJSON *settings, size_t head_dim,
                       double usual_share) {
    const char *key = "partial_rotary_factor";
    const double share = rq_read_positive_in(
        config, settings, key, rq_read_positive(config, key, usual_share > 0 ? usual_share : 1));
    if (share > 1 || (share < 1 && usual_share == 0))
        rq_refuse(config, "a partial_rotary_factor of %g does not run", share);
    const size_t dim = (size_t)((double)head_dim * fmin(share, 1));
    if (dim % 2)
        rq_refuse(config, "the part of head_dim that rope turns must be even");
    return dim;
}

void rq_read_rope(rq_config_reader *config, rq_architecture *a, rq_rope *rope,
                  const cJSON *settings, rq_usual_rope usual) {
    const cJSON *item;
    cJSON_ArrayForEach(item, settings) {
        if (cJSON_IsObject(item))
            rq_refuse(config, "rope settings for each type of layer do not run in this family");
    }
    const double theta = rq_read_positive_in(config, settings, "rope_theta", usual.theta);
    *rope = (rq_rope){.dim = read_dim(config, settings, a->head_dim, usual.share),
                      .gain = 1,
                      .theta = (float)theta,
                      .settings = settings};
    for (size_t i = 0; i < rope->dim / 2; i++)
        rope->frequencies[i] = rq_rope_frequency(rope, i);

    struct scaling scaling = {
        rope,
        &a->max_context,
        settings,
        .context_from = rq_config_get(config->json, ORIGINAL_CONTEXT) ? config->json : settings,
        .theta = theta,
        .original_context = (double)a->max_context};
    config->failed = config->failed || !apply_scaling(&scaling, config->error);
}

void rq_rope_turns(const rq_rope *rope, size_t position, float *turns) {
    for (size_t i = 0; i < rope->dim / 2; i++) {
        const rq_rope_pair at = rq_rope_pair_of(rope, i);
        const float angle = (float)position * rope->frequencies[i];
        turns[at.first] = cosf(angle) * rope->gain;
        turns[at.second] = sinf(angle) * rope->gain;
    }
}
