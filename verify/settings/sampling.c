/* How a reply's tokens are chosen. */
#include <string.h>

#include "verify/settings/comparison.h"

#define GENERATION "generation_config.json"

/* Transformers' defaults. */
static const struct {
    const char *key;
    double usual;
    bool is_cutoff; /* greedy decoding has no use for these, and llama.cpp's converter keeps them */
} numbers[] = {
    /* clang-format off */
    {"temperature", 1, true}, {"top_k", 50, true}, {"top_p", 1, true}, {"min_p", 0, true},
    {"repetition_penalty", 1, false}, {"encoder_repetition_penalty", 1, false},
    {"no_repeat_ngram_size", 0, false}, {"encoder_no_repeat_ngram_size", 0, false},
    {"typical_p", 1, false}, {"epsilon_cutoff", 0, false}, {"eta_cutoff", 0, false},
    {"num_beams", 1, false}, {"num_beam_groups", 1, false}, {"diversity_penalty", 0, false},
    {"min_length", 0, false}, {"max_length", 20, false}, {"length_penalty", 1, false},
    {"num_return_sequences", 1, false},
    /* clang-format on */
};

static bool has_default(const char *key) {
    for (size_t i = 0; i < RQ_COUNT(numbers); i++)
        if (strcmp(key, numbers[i].key) == 0)
            return true;
    return false;
}

/* Without a file of their own, the settings lie among the config's. */
static const cJSON *settings_of(const rq_compared *side, const cJSON *file) {
    return file ? file : side->checkpoint->config;
}

static bool are_both_greedy(const rq_comparison *comparison, bool *greedy, rq_error *error) {
    *greedy = true;
    for (const rq_compared *side = comparison->sides; side < comparison->sides + RQ_SIDES; side++) {
        cJSON *file;
        if (!rq_side_json(&side->files, GENERATION, false, &file, error))
            return false;
        const cJSON *settings = settings_of(side, file);
        *greedy &= !cJSON_IsTrue(rq_json_get(settings, "do_sample")) ||
                   cJSON_GetNumberValue(rq_json_get(settings, "temperature")) == 0;
        cJSON_Delete(file);
    }
    return true;
}

static void describe_numbers(rq_json_builder *json, const cJSON *settings, bool with_cutoffs) {
    for (size_t i = 0; i < RQ_COUNT(numbers); i++) {
        const cJSON *item = rq_json_get(settings, numbers[i].key);
        const double value = item ? cJSON_GetNumberValue(item) : numbers[i].usual;
        if (numbers[i].is_cutoff && with_cutoffs) /* vLLM spells a top_k of 0 as -1 */
            rq_json_add_number(json, json->root, numbers[i].key, fmax(value, 0));
        else if (!numbers[i].is_cutoff && value != numbers[i].usual)
            rq_describe_as(json, json->root, numbers[i].key, item);
    }
}

/* A GGUF has no do_sample, and says that a model is greedy by its cutoffs, if at all. */
static bool describe(rq_comparison *comparison, const rq_compared *side, rq_json_builder *json,
                     rq_error *error) {
    bool greedy = false;
    cJSON *file;
    if ((comparison->across_gguf && !are_both_greedy(comparison, &greedy, error)) ||
        !rq_side_json(&side->files, GENERATION, false, &file, error))
        return false;
    const cJSON *settings = settings_of(side, file), *item;
    describe_numbers(json, settings, !greedy);
    cJSON_ArrayForEach(item, file) {
        if (!has_default(item->string) && !cJSON_IsFalse(item) &&
            strcmp(item->string, "do_sample") != 0)
            rq_describe_as(json, json->root, item->string, item);
    }
    if (!comparison->across_gguf)
        rq_json_add_bool(json, json->root, "do_sample",
                         cJSON_IsTrue(rq_json_get(settings, "do_sample")));
    cJSON_Delete(file);
    return true;
}

bool rq_compare_sampling(rq_comparison *comparison, rq_error *error) {
    /* clang-format off */
    static const char *const ignored[] = {
        "_*", "*_version", "[be]os_token_id", "pad_token_id", "use_cache", "cache_*", "output_*",
        "return_dict_in_generate", "*compile*", NULL,
    };
    /* clang-format on */
    rq_json_rules rules = {"sampling", .ignored = ignored};
    for (int side = 0; side < RQ_SIDES; side++)
        rules.may_lack[side] =
            comparison->sides[side].from_gguf && !comparison->sides[!side].from_gguf;
    return rq_compare_descriptions(comparison, &rules, describe, error);
}
