/* A model for a program, which asks for one token at a time. */
#include <string.h>

#include "api/call.h"
#include "base/threads.h"
#include "runtime/engine.h"
#include "verify/integrity.h"

struct rq_runner {
    rq_call call; /* the device keeps the address of its observer */
    uint64_t threads;
    rq_engine engine;
    rq_sequence *sequence;
    size_t taken; /* of the reply's tokens */
};

static bool load(rq_runner *runner, const rq_checkpoint *checkpoint, const rq_load_choices *choices,
                 const char *device, rq_error *error) {
    if (!rq_engine_open(&runner->engine, checkpoint, choices, error) ||
        !rq_require_intact_ggufs(&runner->engine, &runner->call.observer, error) ||
        !rq_engine_load(&runner->engine, device, &runner->call.observer, error))
        return false;
    runner->sequence = rq_sequence_open(runner->engine.model, error);
    return runner->sequence;
}

rq_runner *rq_runner_open(const rq_checkpoint *checkpoint, const char *const *options,
                          rq_callback *callback, void *context, rq_error *error) {
    rq_runner *runner = calloc(1, sizeof *runner);
    if (!runner) {
        rq_fail_memory(error);
        return NULL;
    }
    rq_arena arena = {0};
    rq_load_choices choices = {0};
    rq_hardware hardware = {0};
    rq_options table = {0};
    rq_load_options(&table, &choices);
    bool ok = rq_hardware_parse(&hardware, true, table, options, &arena, error);
    if (ok) {
        const uint64_t threads = hardware.threads;
        runner->threads = threads ? threads : rq_threads();
        rq_call_begin(&runner->call, runner->threads, callback, context);
        ok = load(runner, checkpoint, &choices, hardware.device, error);
        rq_call_end(&runner->call);
    }
    rq_arena_free(&arena);
    if (!ok)
        rq_runner_close(runner);
    return ok ? runner : NULL;
}

void rq_runner_close(rq_runner *runner) {
    if (!runner)
        return;
    rq_sequence_close(runner->sequence);
    rq_engine_close(&runner->engine);
    free(runner);
}

char *rq_runner_describe(const rq_runner *runner, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "device", runner->engine.model->backend->name);
    rq_json_add_uint(&json, json.root, "context", runner->engine.model->context);
    rq_json_add_bool(&json, json.root, "tokenizer", runner->engine.tokenizer);
    return rq_hand_over_json(&json, error);
}

/* Frees the conversation. */
static char *render(const rq_runner *runner, rq_conversation *conversation, size_t *size,
                    rq_error *error) {
    const rq_chat *chat = rq_engine_chat(&runner->engine, error);
    rq_arena arena = {0};
    rq_string text = {0};
    const bool ok = chat && rq_chat_render(chat, conversation, &arena, &text, error);
    char *copy = ok ? rq_hand_over(text.data, text.size, error) : NULL;
    *size = copy ? text.size : 0;
    rq_arena_free(&arena);
    rq_conversation_free(conversation);
    return copy;
}

static bool add_pairs(rq_conversation *conversation, const char *const *words, rq_error *error) {
    for (; words[0] && words[1]; words += 2)
        if (!rq_conversation_add(conversation, words[0], words[1], error))
            return false;
    return (conversation->count && !*words) ||
           rq_fail_usage(error, "messages are pairs of a role and a content");
}

char *rq_runner_chat_prompt(const rq_runner *runner, const char *const *messages, rq_error *error) {
    rq_conversation conversation = {0};
    if (add_pairs(&conversation, messages, error) && rq_engine_tokenizer(&runner->engine, error))
        return render(runner, &conversation, &(size_t){0}, error);
    rq_conversation_free(&conversation);
    return NULL;
}

char *rq_runner_chat_prompt_json(const rq_runner *runner, const char *json, size_t *size,
                                 rq_error *error) {
    rq_conversation conversation;
    *size = 0;
    if (!rq_conversation_parse(&conversation, rq_string_of(json), "the conversation", error))
        return NULL;
    return render(runner, &conversation, size, error);
}

int32_t *rq_runner_tokenize(const rq_runner *runner, const char *text, size_t size,
                            bool add_specials, size_t *count, rq_error *error) {
    rq_arena arena = {0};
    rq_tokens tokens = {0};
    const bool ok = rq_engine_tokenizer(&runner->engine, error) &&
                    rq_tokenize_prompt(runner->engine.tokenizer, text, size, add_specials, &arena,
                                       &tokens, error);
    int32_t *ids = ok ? rq_hand_over(tokens.ids, tokens.count * sizeof *ids, error) : NULL;
    *count = ids ? tokens.count : 0;
    rq_arena_free(&arena);
    return ids;
}

const char *rq_runner_token_bytes(const rq_runner *runner, int32_t token, bool starts_text,
                                  size_t *size, rq_error *error) {
    if (!rq_engine_tokenizer(&runner->engine, error) ||
        !rq_model_accepts(runner->engine.model, &token, 1, 0, error))
        return NULL;
    return (starts_text ? rq_first_token_bytes : rq_token_bytes)(runner->engine.tokenizer, token,
                                                                 size);
}

static bool parse_request(const rq_runner *runner, const char *const *options, rq_request *request,
                          rq_error *error) {
    rq_sampling_choices choices;
    rq_options table = {0};
    rq_sampling_options(&table, &choices);
    rq_arena arena = {0};
    const bool ok = rq_options_parse(&table, options, &arena, error);
    rq_arena_free(&arena);
    return ok && rq_engine_request(&runner->engine, &choices, request, error);
}

static bool run_prompt(rq_sequence *sequence, const rq_observer *observer, rq_error *error) {
    const size_t total = sequence->request.prompt.count;
    for (size_t done = 0;; done = sequence->cached) {
        if (observer->progress)
            observer->progress(observer->context, "prompt", done, total);
        if (!rq_proceed(observer, error))
            return false;
        if (done == total)
            return true;
        if (!rq_sequences_step(&sequence, 1, error))
            return false;
    }
}

bool rq_runner_start(rq_runner *runner, const int32_t *tokens, size_t count,
                     const char *const *options, rq_callback *callback, void *context,
                     rq_error *error) {
    rq_sequence *sequence = runner->sequence;
    sequence->end = RQ_ENDED_EARLY;
    runner->taken = 0;
    rq_request request;
    if (!parse_request(runner, options, &request, error))
        return false;
    request.prompt = (rq_tokens){(int32_t *)tokens, count};
    if (!rq_sequence_start(sequence, &request, error))
        return false;

    rq_call_begin(&runner->call, runner->threads, callback, context);
    const bool ok = run_prompt(sequence, &runner->call.observer, error);
    rq_call_end(&runner->call);
    if (!ok)
        sequence->end = RQ_ENDED_EARLY;
    return ok;
}

bool rq_runner_next(rq_runner *runner, int32_t *token, rq_error *error) {
    rq_sequence *sequence = runner->sequence;
    if (sequence->end == RQ_ENDED_EARLY)
        return rq_fail_usage(error, "no text is started");
    if (runner->taken == rq_sequence_reply(sequence).count) {
        rq_call_begin(&runner->call, runner->threads, NULL, NULL);
        const bool ok = rq_sequences_step(&sequence, 1, error);
        rq_call_end(&runner->call);
        if (!ok) {
            sequence->end = RQ_ENDED_EARLY;
            return false;
        }
    }
    const rq_tokens reply = rq_sequence_reply(sequence);
    if (runner->taken < reply.count)
        *token = reply.ids[runner->taken++];
    else
        *token = sequence->end == RQ_ENDED_BY_CONTEXT ? RQ_END_OF_CONTEXT : RQ_END_OF_TEXT;
    return true;
}
