#include "runtime/sampling_options.h"

#include <math.h>
#include <sys/random.h>

static const double max_temperature = 1e6;

void rq_sampling_options(rq_options *table, rq_sampling_choices *choices) {
    *choices = (rq_sampling_choices){NAN, NAN, UINT64_MAX, 0};
    if (getrandom(&choices->seed, sizeof choices->seed, 0) < 0)
        choices->seed = 0;
    const rq_option options[] = {
        {"temperature", "T", "0 is greedy; this and the next two default to the model's own",
         .number = &choices->temperature, .max = max_temperature},
        {"top-p", "P", "keep the fewest tokens that hold this probability",
         .number = &choices->top_p, .max = 1},
        {"top-k", "K", "keep the K likeliest tokens; 0 keeps all", .count = &choices->top_k,
         .max = UINT32_MAX},
        {"seed", "S", "default: a random one", .count = &choices->seed},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

rq_sampling rq_sampling_choose(const rq_sampling_choices *choices, rq_sampling defaults) {
    return (rq_sampling){
        isnan(choices->temperature) ? defaults.temperature : (float)choices->temperature,
        choices->top_k > UINT32_MAX ? defaults.top_k : (uint32_t)choices->top_k,
        isnan(choices->top_p) ? defaults.top_p : (float)choices->top_p,
    };
}

/* Leaves `*value` as it is where the key is absent. */
static bool read_setting(const cJSON *config, const char *key, double max, double *value,
                         rq_error *error) {
    const cJSON *item = rq_json_get(config, key);
    if (item)
        *value = cJSON_GetNumberValue(item);
    return (*value >= 0 && *value <= max) ||
           rq_fail(error, "%s must be a number from 0 to %.0f", key, max);
}

bool rq_default_sampling(const rq_checkpoint *checkpoint, rq_sampling *sampling, rq_error *error) {
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    cJSON *config;
    if (!rq_side_json(&sides, "generation_config.json", false, &config, error))
        return false;
    const bool samples = cJSON_IsTrue(rq_json_get(config, "do_sample"));
    double temperature = 1, top_k = samples ? 50 : 0, top_p = 1;
    /* vLLM's word for keeping all tokens. */
    const bool keeps_all = cJSON_GetNumberValue(rq_json_get(config, "top_k")) == -1;
    const bool ok = read_setting(config, "temperature", max_temperature, &temperature, error) &&
                    (keeps_all || read_setting(config, "top_k", UINT32_MAX, &top_k, error)) &&
                    read_setting(config, "top_p", 1, &top_p, error);
    cJSON_Delete(config);
    if (ok)
        *sampling = (rq_sampling){samples ? (float)temperature : 0, keeps_all ? 0 : (uint32_t)top_k,
                                  (float)top_p};
    return ok || rq_fail_in_side_file(&sides, "generation_config.json", error);
}
