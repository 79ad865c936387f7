#include "runtime/generate.h"

static bool append(rq_tokens *tokens, int32_t id, rq_arena *arena, rq_error *error) {
    tokens->ids = rq_arena_grow(arena, tokens->ids, tokens->count, sizeof id, error);
    if (tokens->ids)
        tokens->ids[tokens->count++] = id;
    return tokens->ids;
}

static bool add_stops(rq_tokens *stops, const cJSON *config, const char *file, rq_arena *arena,
                      rq_error *error) {
    const cJSON *ids = rq_json_get(config, "eos_token_id");
    const bool list = cJSON_IsArray(ids);
    for (const cJSON *item = list ? ids->child : ids; item; item = list ? item->next : NULL) {
        if (!cJSON_IsNumber(item) && !cJSON_IsNull(item))
            return rq_fail(error, "%s: eos_token_id must be a number, or a list of them", file);
        uint64_t id;
        if (rq_json_uint(item, &id) && id <= INT32_MAX && !append(stops, (int32_t)id, arena, error))
            return false;
    }
    return true;
}

bool rq_stop_tokens(const rq_checkpoint *checkpoint, const rq_tokenizer *tokenizer, rq_arena *arena,
                    rq_tokens *stops, rq_error *error) {
    *stops = (rq_tokens){0};
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    const cJSON *text_config = rq_json_get(checkpoint->config, "text_config");
    cJSON *generation = NULL;
    const bool ok = rq_side_json(&sides, "generation_config.json", false, &generation, error) &&
                    add_stops(stops, checkpoint->config, "config.json", arena, error) &&
                    add_stops(stops, text_config, "config.json", arena, error) &&
                    add_stops(stops, generation, "generation_config.json", arena, error) &&
                    (!tokenizer || append(stops, rq_tokenizer_eos(tokenizer), arena, error));
    cJSON_Delete(generation);
    return ok;
}

static bool step(rq_sequence *sequence, const rq_listener *listener, rq_error *error) {
    if (listener->is_stopped && listener->is_stopped(listener->context)) {
        sequence->end = RQ_ENDED_EARLY;
        return true;
    }
    const size_t before = sequence->tokens.count;
    if (!rq_sequences_step(&sequence, 1, error))
        return false;
    if (listener->on_token && sequence->tokens.count > before)
        listener->on_token(listener->context, sequence->tokens.ids[before]);
    return true;
}

/* Steps until the cache holds `limit` tokens, or the text ends. */
static bool run_until(rq_sequence *sequence, size_t limit, const rq_listener *listener,
                      double *rate, rq_error *error) {
    const size_t first = sequence->cached;
    const double started = rq_now();
    while (sequence->end == RQ_NOT_ENDED && sequence->cached < limit)
        if (!step(sequence, listener, error))
            return false;
    const size_t count = sequence->cached - first;
    *rate = count ? (double)count / (rq_now() - started) : NAN;
    return true;
}

bool rq_generate(rq_sequence *sequence, const rq_request *request, const rq_listener *listener,
                 rq_rates *rates, rq_error *error) {
    return rq_sequence_start(sequence, request, error) &&
           run_until(sequence, request->prompt.count, listener, &rates->prefill, error) &&
           run_until(sequence, SIZE_MAX, listener, &rates->decode, error);
}
