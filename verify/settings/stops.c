/* Where a reply ends. */
#include "formats/gguf/behaviour.h"
#include "runtime/generate.h"
#include "text/tokenizer/pipeline.h"
#include "verify/settings/comparison.h"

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
