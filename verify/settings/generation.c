/* Where a reply ends, and how its tokens are chosen. */
#include <string.h>

#include "formats/config.h"
#include "formats/gguf/behaviour.h"
#include "runtime/generate.h"
#include "runtime/text/pipeline.h"
#include "verify/settings/comparison.h"

#define GENERATION "generation_config.json"

/* Engines differ: transformers stops at the ids of one file, and others at those of every file. */
struct stops {
    rq_tokens strict, all;
};

static bool read_stops(rq_comparison *comparison, const rq_compared *side, struct stops *stops,
                       rq_error *error) {
    rq_checkpoint without_config = *side->checkpoint;
    without_config.config = NULL;
    rq_arena *arena = &comparison->arena;
    if (!rq_stop_tokens(side->checkpoint, side->tokenizer, arena, &stops->all, error) ||
        !rq_stop_tokens(&without_config, NULL, arena, &stops->strict, error))
        return false;
    return stops->strict.count ||
           rq_stop_tokens(side->checkpoint, NULL, arena, &stops->strict, error);
}

static int by_id(const void *a, const void *b) {
    return (*(const int32_t *)a > *(const int32_t *)b) -
           (*(const int32_t *)a < *(const int32_t *)b);
}

static void sort_ids(rq_tokens tokens) {
    if (tokens.count)
        qsort(tokens.ids, tokens.count, sizeof *tokens.ids, by_id);
}

static bool contains(rq_tokens sorted, int32_t id) {
    return sorted.count && bsearch(&id, sorted.ids, sorted.count, sizeof id, by_id);
}

static const char *spelling(const rq_comparison *comparison, int32_t id) {
    const rq_tokenizer *tokenizer = comparison->sides[RQ_SOURCE].tokenizer;
    tokenizer = tokenizer ? tokenizer : comparison->sides[RQ_MODEL].tokenizer;
    const rq_token *token = tokenizer ? rq_vocabulary_token(&tokenizer->vocabulary, id) : NULL;
    return token ? token->spelling.data : NULL;
}

/* The first id at which `side` stops and the other does not, or -1. */
static int32_t find_own_stop(const rq_comparison *comparison, const struct stops stops[RQ_SIDES],
                             int side) {
    const rq_compared *own = &comparison->sides[side];
    for (size_t i = 0; i < stops[side].all.count; i++) {
        const int32_t id = stops[side].all.ids[i];
        const bool strict = contains(stops[side].strict, id);
        if (id < 0 ||
            contains(strict && !comparison->across_gguf ? stops[!side].strict : stops[!side].all,
                     id))
            continue;
        if (!comparison->across_gguf)
            return id;
        /* llama.cpp also stops at the endings that it knows by sight, whatever a file says. */
        const char *text = spelling(comparison, id);
        if (own->from_gguf ? text && !rq_matches_any(text, rq_gguf_stops_by_sight) &&
                                 !rq_matches_any(text, rq_gguf_other_stops)
                           : strict || (own->tokenizer && id == own->tokenizer->eos))
            return id;
    }
    return -1;
}

bool rq_compare_stops(rq_comparison *comparison, rq_error *error) {
    struct stops stops[RQ_SIDES];
    for (int side = 0; side < RQ_SIDES; side++) {
        if (!read_stops(comparison, &comparison->sides[side], &stops[side], error))
            return false;
        sort_ids(stops[side].all);
        sort_ids(stops[side].strict);
    }
    if (!stops[RQ_SOURCE].all.count && !comparison->sides[RQ_SOURCE].has_tokenizer)
        return true;
    for (int side = 0; side < RQ_SIDES; side++) {
        const int32_t id = find_own_stop(comparison, stops, side);
        const char *text = spelling(comparison, id);
        if (id >= 0 && !rq_report_failure(comparison->report, (rq_failure){.check = "stop-tokens"},
                                          error, "only the %s stops at token %d%s%s%s",
                                          side == RQ_MODEL ? "model" : "source", id,
                                          text ? ", '" : "", text ? text : "", text ? "'" : ""))
            return false;
    }
    return true;
}

/* Transformers' defaults. llama.cpp's converter carries the first four. */
enum { GGUF_CUTOFFS = 4 };
static const struct {
    const char *key;
    double usual;
} numbers[] = {
    {"temperature", 1},
    {"top_k", 50},
    {"top_p", 1},
    {"min_p", 0},
    {"repetition_penalty", 1},
    {"typical_p", 1},
    {"num_beams", 1},
    {"length_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"min_length", 0},
    {"max_length", 20},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"num_beam_groups", 1},
    {"diversity_penalty", 0},
    {"num_return_sequences", 1},
    {"encoder_repetition_penalty", 1},
    {"encoder_no_repeat_ngram_size", 0},
};

static bool is_usual(const cJSON *item) {
    for (size_t i = 0; i < RQ_COUNT(numbers); i++)
        if (strcmp(item->string, numbers[i].key) == 0)
            return cJSON_GetNumberValue(item) == numbers[i].usual;
    return cJSON_IsFalse(item);
}

static bool is_greedy(const cJSON *settings) {
    return !cJSON_IsTrue(rq_json_get(settings, "do_sample")) ||
           cJSON_GetNumberValue(rq_json_get(settings, "temperature")) == 0;
}

/* Without a file of their own, the settings lie among the config's. */
static void describe_sampling(rq_json_builder *json, const cJSON *file, const cJSON *settings) {
    for (const cJSON *item = file ? file->child : NULL; item; item = item->next)
        if (!is_usual(item))
            rq_describe_as(json, json->root, item->string, item);
    for (size_t i = 0; i < RQ_COUNT(numbers); i++) {
        const cJSON *item = rq_json_get(settings, numbers[i].key);
        /* A top_k of -1 is vLLM's 0. */
        if (i < GGUF_CUTOFFS)
            rq_json_add_number(json, json->root, numbers[i].key,
                               item ? fmax(cJSON_GetNumberValue(item), 0) : numbers[i].usual);
        else if (item && !is_usual(item))
            rq_describe_as(json, json->root, numbers[i].key, item);
    }
    rq_json_add_bool(json, json->root, "do_sample",
                     cJSON_IsTrue(rq_json_get(settings, "do_sample")));
}

bool rq_compare_sampling(rq_comparison *comparison, rq_error *error) {
    /* llama.cpp's converter has no do_sample, and greedy decoding has no use for the cutoffs. */
    static const char *const ignored[] = {
        "temperature", "top_[kp]",  "min_p",           "do_sample",
        "_*",          "*_version", "[be]os_token_id", "pad_token_id",
        "use_cache",   "cache_*",   "output_*",        "return_dict_in_generate",
        "*compile*",   NULL};
    enum { UNLESS_GREEDY = 3, UNLESS_GGUF = 4 };
    rq_json_rules rules = {.check = "sampling"};
    rq_json_builder json[RQ_SIDES] = {rq_json_begin(), rq_json_begin()};
    bool ok = true, both_greedy = true;
    for (int side = 0; ok && side < RQ_SIDES; side++) {
        const rq_compared *own = &comparison->sides[side];
        cJSON *file;
        ok = rq_side_json(&own->files, GENERATION, false, &file, error);
        const cJSON *settings = file ? file : own->checkpoint->config;
        describe_sampling(&json[side], file, settings);
        both_greedy &= is_greedy(settings);
        rules.may_lack[side] = own->from_gguf && !comparison->sides[!side].from_gguf;
        cJSON_Delete(file);
        ok = ok && (!json[side].failed || rq_fail_memory(error));
    }
    rules.ignored = ignored + (!comparison->across_gguf ? UNLESS_GGUF
                               : both_greedy            ? 0
                                                        : UNLESS_GREEDY);
    ok =
        ok && rq_compare_json(comparison, &rules, json[RQ_MODEL].root, json[RQ_SOURCE].root, error);
    cJSON_Delete(json[RQ_MODEL].root);
    cJSON_Delete(json[RQ_SOURCE].root);
    return ok;
}
