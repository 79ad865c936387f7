#include "model/rope.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "base/text.h"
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

static bool divide_by_list(const struct scaling *scaling, const char *key, float *frequencies,
                           rq_error *error) {
    const cJSON *list = rq_json_get(scaling->settings, key), *item;
    const size_t pairs = scaling->rope->dim / 2;
    size_t i = 0;
    bool valid = cJSON_IsArray(list) && (size_t)cJSON_GetArraySize(list) == pairs;
    cJSON_ArrayForEach(item, list) {
        valid = valid && cJSON_GetNumberValue(item) > 0;
        if (valid)
            frequencies[i] = rq_rope_frequency(scaling->rope, i) / (float)item->valuedouble;
        i++;
    }
    return valid || rq_fail(error, "%s must list %zu numbers above zero", key, pairs);
}

static bool scale_longrope(const struct scaling *scaling, rq_error *error) {
    rq_rope *rope = scaling->rope;
    const double original = fmax(scaling->original_context, 2);
    double gain = sqrt(1 + log(fmax(scaling->factor, 1)) / log(original));
    const bool ok = rq_config_positive(scaling->settings, "attention_factor", &gain, error) &&
                    divide_by_list(scaling, "short_factor", rope->frequencies, error) &&
                    divide_by_list(scaling, "long_factor", rope->long_frequencies, error);
    rope->gain = (float)gain;
    rope->short_context = (size_t)fmin(original, RQ_MAX_ITEMS);
    return ok;
}

void rq_rope_fit_context(rq_rope *rope, size_t context) {
    if (rope->short_context && context > rope->short_context)
        memcpy(rope->frequencies, rope->long_frequencies, sizeof rope->frequencies);
}

double rq_rope_latent_gain(const rq_rope *rope) {
    const double factor = cJSON_GetNumberValue(rq_json_get(rope->settings, "factor"));
    const double share = cJSON_GetNumberValue(rq_json_get(rope->settings, "mscale_all_dim"));
    const bool applies = !rq_rope_is(rope, "default") && factor > 1 && isfinite(share);
    return applies ? pow(1 + 0.1 * share * log(factor), 2) : 1;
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

static bool apply_scaling(struct scaling *scaling, const char *type, rq_error *error) {
    static const struct {
        const char *name;
        bool (*scale)(const struct scaling *scaling, rq_error *error);
    } types[] = {{"linear", scale_linear},
                 {"llama3", scale_llama3},
                 {"yarn", scale_yarn},
                 {"longrope", scale_longrope},
                 {"proportional", scale_linear}};
    /* "dynamic" changes nothing within max_position_embeddings. */
    if (strcmp(type, "default") == 0 || strcmp(type, "dynamic") == 0)
        return true;
    size_t i = 0;
    while (i < RQ_COUNT(types) && strcmp(type, types[i].name) != 0)
        i++;
    if (i == RQ_COUNT(types))
        return rq_fail(error,
                       "the rope type '%s' does not run (default, linear, llama3, yarn, longrope "
                       "and proportional do)",
                       type);
    if (!rq_config_positive(scaling->context_from, ORIGINAL_CONTEXT, &scaling->original_context,
                            error))
        return false;
    if (types[i].scale == scale_longrope)
        scaling->factor = (double)*scaling->max_context / scaling->original_context;
    else if (strcmp(type, "proportional") == 0)
        scaling->factor = 1;
    return rq_config_positive(scaling->settings, "factor", &scaling->factor, error) &&
           types[i].scale(scaling, error);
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
    const char *type = rq_rope_type(settings);
    if (usual.yarn_is_longrope && rq_matches_any(type, (const char *[]){"su", "yarn", NULL}))
        type = "longrope";
    const double theta = rq_read_positive_in(config, settings, "rope_theta", usual.theta);
    const size_t head_dim = usual.head_dim ? usual.head_dim : a->head_dim;
    /* A proportional rope pairs a whole head, and leaves its slowest pairs still. */
    const bool whole = strcmp(type, "proportional") == 0;
    const size_t turning = read_dim(config, settings, head_dim, whole ? 1 : usual.share);
    *rope = (rq_rope){.dim = whole ? head_dim / 2 * 2 : turning,
                      .adjacent = usual.adjacent,
                      .gain = 1,
                      .theta = (float)theta,
                      .settings = settings};
    for (size_t i = 0; i < turning / 2; i++)
        rope->frequencies[i] = rq_rope_frequency(rope, i);

    struct scaling scaling = {
        rope,
        &a->max_context,
        settings,
        .context_from = usual.original_context || rq_config_get(config->json, ORIGINAL_CONTEXT)
                            ? config->json
                            : settings,
        .theta = theta,
        .original_context =
            (double)(usual.original_context ? usual.original_context : a->max_context)};
    config->failed = config->failed || !apply_scaling(&scaling, type, config->error);
}

void rq_rope_turns(const rq_rope *rope, size_t position, float *turns) {
    for (size_t i = 0; i < rope->dim / 2; i++) {
        const rq_rope_pair at = rq_rope_pair_of(rope, i);
        const float angle = (float)position * rope->frequencies[i];
        turns[at.first] = cosf(angle) * rope->gain;
        turns[at.second] = sinf(angle) * rope->gain;
    }
}
