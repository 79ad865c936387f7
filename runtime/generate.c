#include "runtime/generate.h"

#include <string.h>

#include "base/random.h"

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

static bool contains(const rq_tokens *tokens, int32_t id) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] == id)
            return true;
    return false;
}

static float draw(rq_random *random) {
    return (float)(rq_random_bits(random) >> 40) * 0x1p-24f;
}

static void set_bit(uint32_t *bits, size_t index) {
    bits[index / 32] |= UINT32_C(1) << index % 32;
}

/* A partial head has one row for the end of text, and then a run of consecutive tokens. */
static void mark_seen(const rq_model *model, uint32_t *seen, int32_t id) {
    const int32_t *tokens = model->weights.candidates;
    const size_t rows = model->architecture.candidates;
    if (!tokens && (size_t)id < rows)
        set_bit(seen, (size_t)id);
    if (tokens && id == tokens[0])
        set_bit(seen, 0);
    if (tokens && id >= tokens[1] && id <= tokens[rows - 1])
        set_bit(seen, 1 + (size_t)(id - tokens[1]));
}

/* The rows of the head that the penalty applies to at first, or NULL where there is no penalty. */
static bool mark_prompt(const rq_model *model, const rq_request *request, rq_arena *arena,
                        uint32_t **seen, rq_error *error) {
    const float penalty = request->sampling.repetition_penalty;
    *seen = NULL;
    if (penalty == 0 || penalty == 1)
        return true;
    *seen = rq_arena_alloc(arena, (model->architecture.candidates + 31) / 32, sizeof **seen, error);
    for (size_t i = 0; *seen && i < request->prompt.count; i++)
        mark_seen(model, *seen, request->prompt.ids[i]);
    return *seen;
}

/* The prompt's last token always runs, for its logits. Attention can go back to any position, but a
 * delta net's state has all tokens mixed in, so it can only go on. */
static size_t count_reusable(const rq_model *model, const rq_request *request) {
    const rq_tokens *cached = request->cached;
    if (!cached || request->on_logits)
        return 0;
    size_t shared = 0;
    while (shared < cached->count && shared + 1 < request->prompt.count &&
           cached->ids[shared] == request->prompt.ids[shared])
        shared++;
    return model->architecture.delta.layers && shared < cached->count ? 0 : shared;
}

static bool run_batch(rq_model *model, rq_tokens *cached, const rq_batch *batch, rq_error *error) {
    const bool ok = rq_model_run(model, batch, error);
    if (cached)
        cached->count = ok ? batch->position + batch->count : 0;
    if (cached && ok)
        memcpy(cached->ids + batch->position, batch->tokens, batch->count * sizeof *cached->ids);
    return ok;
}

static bool is_stopped(const rq_request *request, rq_reply *reply) {
    if (request->is_stopped && request->is_stopped(request->context))
        reply->end = RQ_ENDED_BY_CALLER;
    return reply->end == RQ_ENDED_BY_CALLER;
}

static bool prefill(rq_model *model, const rq_request *request, rq_batch batch, rq_reply *reply,
                    rq_error *error) {
    const size_t total = request->prompt.count, vocabulary = model->architecture.vocabulary;
    const size_t step = rq_min(total, model->backend->max_batch);
    int32_t *next = batch.next;
    rq_scratch logits = {0};
    bool ok = !request->on_logits ||
              rq_scratch_reserve(&logits, step * vocabulary * sizeof(float), error);
    batch.logits = logits.data;
    for (; ok && batch.position < total && !is_stopped(request, reply); batch.position += step) {
        batch.tokens = request->prompt.ids + batch.position;
        batch.count = rq_min(step, total - batch.position);
        batch.next = batch.position + batch.count == total ? next : NULL;
        ok = run_batch(model, request->cached, &batch, error);
        if (ok && request->on_logits)
            request->on_logits(request->context, batch.logits, batch.count * vocabulary);
    }
    rq_scratch_free(&logits);
    return ok;
}

bool rq_generate(rq_model *model, const rq_request *request, rq_arena *arena, rq_reply *reply,
                 rq_error *error) {
    *reply = (rq_reply){.end = RQ_ENDED_BY_LENGTH, .reused = count_reusable(model, request)};
    rq_random random = {request->seed};
    int32_t last, next = -1;
    rq_batch batch = {.position = reply->reused,
                      .next = &next,
                      .sampling = request->sampling,
                      .draw = draw(&random)};
    uint32_t *seen;
    if (!mark_prompt(model, request, arena, &seen, error))
        return false;
    batch.sampling.seen = seen;
    const double started = rq_now();
    if (!prefill(model, request, batch, reply, error))
        return false;
    const double prefilled = rq_now();

    batch.tokens = &last;
    batch.count = 1;
    for (batch.position = request->prompt.count;
         reply->tokens.count < request->max_tokens && !is_stopped(request, reply);
         batch.position++) {
        if (contains(&request->stops, last = next)) {
            reply->end = RQ_ENDED_BY_TOKEN;
            break;
        }
        if (!append(&reply->tokens, last, arena, error))
            return false;
        if (request->on_token)
            request->on_token(request->context, last);
        if (reply->tokens.count == request->max_tokens)
            break;
        if (batch.position == model->context) {
            reply->end = RQ_ENDED_BY_CONTEXT;
            break;
        }
        if (seen)
            mark_seen(model, seen, last);
        batch.draw = draw(&random);
        if (!run_batch(model, request->cached, &batch, error))
            return false;
    }
    const size_t steps = batch.position - request->prompt.count;
    reply->prefill_rate = (double)(request->prompt.count - reply->reused) / (prefilled - started);
    reply->decode_rate = steps ? (double)steps / (rq_now() - prefilled) : NAN;
    return true;
}
