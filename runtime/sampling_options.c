#include "runtime/sampling_options.h"

#include <math.h>
#include <sys/random.h>

static const double max_temperature = 1e6, min_penalty = 1e-3, max_penalty = 1e3;

static const rq_sampling_defaults no_defaults = {
    .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1}};

void rq_unseeded_sampling_options(rq_options *table, rq_sampling_choices *choices) {
    *choices = (rq_sampling_choices){NAN, NAN, NAN, NAN, .top_k = UINT64_MAX};
    const rq_option options[] = {
        {"temperature", "T", "0 is greedy; this and the next four default to the model's own",
         .number = &choices->temperature, .max = max_temperature},
        {"top-p", "P", "sample from the fewest tokens that hold this probability",
         .number = &choices->top_p, .max = 1},
        {"top-k", "K", "sample from the K likeliest tokens; 0 keeps all", .count = &choices->top_k,
         .max = UINT32_MAX},
        {"min-p", "P", "sample from tokens at least P times as likely as the likeliest",
         .number = &choices->min_p, .max = 1},
        {"repetition-penalty", "R", "above 1, shun the tokens that the text already has",
         .number = &choices->repetition_penalty, .min = min_penalty, .max = max_penalty},
        {"no-model-sampling", NULL, "ignore the model's own settings for sampling",
         .flag = &choices->no_model_sampling},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

void rq_sampling_options(rq_options *table, rq_sampling_choices *choices) {
    rq_unseeded_sampling_options(table, choices);
    if (getrandom(&choices->seed, sizeof choices->seed, 0) < 0)
        choices->seed = 0;
    rq_options_add(table,
                   (rq_option){"seed", "S", "default: a random one", .count = &choices->seed});
}

/* A setting of transformers, and the numbers at which it does nothing. */
typedef struct lacking {
    const char *key;
    double least, most;
} lacking;

#define NO_NUMBER NAN, NAN

static const lacking any_text[] = {
    {"num_beams", 0, 1},
    {"penalty_alpha", 0, 0},
    {"dola_layers", NO_NUMBER},
    {"guidance_scale", 1, 1},
    {"no_repeat_ngram_size", 0, 0},
    {"encoder_no_repeat_ngram_size", 0, 0},
    {"encoder_repetition_penalty", 1, 1},
    {"sequence_bias", NO_NUMBER},
    {"bad_words_ids", NO_NUMBER},
    {"force_words_ids", NO_NUMBER},
    {"suppress_tokens", NO_NUMBER},
    {"begin_suppress_tokens", NO_NUMBER},
    {"forced_bos_token_id", NO_NUMBER},
    {"forced_eos_token_id", NO_NUMBER},
    {"min_length", 0, 1},
    {"min_new_tokens", 0, 0},
    {"exponential_decay_length_penalty", NO_NUMBER},
    {"stop_strings", NO_NUMBER},
    {"token_healing", NO_NUMBER},
    {"watermarking_config", NO_NUMBER},
    {0},
};

static const lacking cutoffs[] = {
    {"typical_p", 1, INFINITY},
    {"epsilon_cutoff", 0, 0},
    {"eta_cutoff", 0, 0},
    {"top_h", NO_NUMBER},
    {0},
};

static bool has_effect(const cJSON *item, const lacking *setting) {
    if (cJSON_IsNumber(item))
        return !(item->valuedouble >= setting->least && item->valuedouble <= setting->most);
    return item && (item->child || cJSON_IsString(item) || cJSON_IsTrue(item));
}

static const char *first_in_effect(const cJSON *config, const lacking *settings) {
    while (settings->key && !has_effect(rq_json_get(config, settings->key), settings))
        settings++;
    return settings->key;
}

/* Leaves `*value` as it is where the key is absent. */
static bool read_number(const cJSON *config, const char *key, double min, double max, float *value,
                        rq_error *error) {
    const cJSON *item = rq_json_get(config, key);
    const double number = item ? cJSON_GetNumberValue(item) : *value;
    if (!(number >= min && number <= max))
        return rq_fail(error, "%s must be a number from %.15g to %.15g", key, min, max);
    *value = (float)number;
    return true;
}

static bool read_settings(const cJSON *config, rq_sampling_defaults *defaults, rq_error *error) {
    defaults->samples = cJSON_IsTrue(rq_json_get(config, "do_sample"));
    defaults->unsupported = first_in_effect(config, any_text);
    defaults->unsupported_cutoff = first_in_effect(config, cutoffs);

    float top_k = defaults->samples ? 50 : 0;
    if (!read_number(config, "top_k", -1, INT32_MAX, &top_k, error))
        return false;
    rq_sampling *sampling = &defaults->sampling;
    sampling->top_k = top_k < 0 ? 0 : (uint32_t)top_k; /* -1 is vLLM's word for keeping all */
    return read_number(config, "temperature", 0, max_temperature, &sampling->temperature, error) &&
           read_number(config, "top_p", 0, 1, &sampling->top_p, error) &&
           read_number(config, "min_p", 0, 1, &sampling->min_p, error) &&
           read_number(config, "repetition_penalty", min_penalty, max_penalty,
                       &sampling->repetition_penalty, error);
}

bool rq_default_sampling(const rq_checkpoint *checkpoint, rq_sampling_defaults *defaults,
                         rq_error *error) {
    *defaults = no_defaults;
    defaults->files = rq_checkpoint_sides(checkpoint);
    cJSON *generation;
    if (!rq_side_json(&defaults->files, "generation_config.json", false, &generation, error))
        return false;
    defaults->file = generation ? "generation_config.json" : "config.json";
    const bool ok = read_settings(generation ? generation : checkpoint->config, defaults, error);
    cJSON_Delete(generation);
    return ok || rq_fail_in_side_file(&defaults->files, defaults->file, error);
}

static float chosen_or(double choice, float fallback) {
    return isnan(choice) ? fallback : (float)choice;
}

static float usual_temperature(const rq_sampling_choices *choices,
                               const rq_sampling_defaults *defaults) {
    const float own = defaults->sampling.temperature;
    if (choices->top_k <= UINT32_MAX || !isnan(choices->top_p) || !isnan(choices->min_p))
        return own > 0 ? own : 1;
    return defaults->samples ? own : 0;
}

bool rq_sampling_choose(const rq_sampling_choices *choices, const rq_sampling_defaults *defaults,
                        rq_sampling *sampling, rq_error *error) {
    if (choices->no_model_sampling)
        defaults = &no_defaults;
    const rq_sampling *own = &defaults->sampling;
    *sampling = (rq_sampling){
        .temperature = chosen_or(choices->temperature, usual_temperature(choices, defaults)),
        .top_k = choices->top_k > UINT32_MAX ? own->top_k : (uint32_t)choices->top_k,
        .top_p = chosen_or(choices->top_p, own->top_p),
        .min_p = chosen_or(choices->min_p, own->min_p),
        .repetition_penalty = chosen_or(choices->repetition_penalty, own->repetition_penalty),
    };
    const char *unsupported = defaults->unsupported;
    if (!unsupported && sampling->temperature > 0)
        unsupported = defaults->unsupported_cutoff;
    if (!unsupported)
        return true;
    rq_fail(error, "%s is not supported; --no-model-sampling does without the model's settings",
            unsupported);
    return rq_fail_in_side_file(&defaults->files, defaults->file, error);
}
