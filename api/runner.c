/* A model for a program, which asks for one token at a time. */
#include <string.h>

#include "api/call.h"
#include "base/random.h"
#include "base/threads.h"
#include "runtime/generate.h"
#include "runtime/load_options.h"
#include "runtime/sampling_options.h"
#include "text/chat/chat.h"

struct rq_runner {
    rq_arena arena;
    rq_call call; /* the device keeps the address of its observer */
    uint64_t threads;
    rq_supplements supplements;
    rq_model *model;
    rq_tokenizer *tokenizer;
    rq_chat chat;
    rq_error why_no_tokenizer, why_no_chat; /* the second is RQ_OK where there is one */
    rq_sampling_defaults default_sampling;

    rq_request request; /* its prompt is the text so far, and empty where there is none */
    rq_tokens cached;
    int32_t newest; /* a token, or an end */
    bool newest_is_taken;
    bool prompt_has_begun;
};

static bool has_tokenizer(const rq_runner *runner, rq_error *error) {
    if (!runner->tokenizer)
        *error = runner->why_no_tokenizer;
    return runner->tokenizer || rq_fail_in(error, "text needs a tokenizer");
}

static bool has_chat(const rq_runner *runner, rq_error *error) {
    if (runner->why_no_chat.status != RQ_OK)
        *error = runner->why_no_chat;
    return runner->why_no_chat.status == RQ_OK;
}

/* Token ids need no tokenizer, so only one that was asked for has to open. */
static bool open_text(rq_runner *runner, const rq_load_choices *choices, rq_error *error) {
    const rq_checkpoint *checkpoint = runner->model->checkpoint;
    const rq_side_source *files = &runner->supplements.text_files;
    runner->tokenizer = rq_tokenizer_open(files, &runner->why_no_tokenizer);
    rq_chat_open(&runner->chat, files, runner->tokenizer, &runner->why_no_chat);
    return (!choices->tokenizer || has_tokenizer(runner, error)) &&
           rq_default_sampling(checkpoint, &runner->default_sampling, error) &&
           rq_stop_tokens(checkpoint, runner->tokenizer, &runner->arena, &runner->request.stops,
                          error);
}

static bool load(rq_runner *runner, const rq_checkpoint *checkpoint, const rq_load_choices *choices,
                 const char *device, rq_error *error) {
    if (!rq_supplements_open(&runner->supplements, choices, checkpoint, &runner->arena, error))
        return false;
    rq_model *model = runner->model = rq_model_open_with_experts(
        checkpoint, runner->supplements.experts, choices->context, error);
    if (!model || !open_text(runner, choices, error))
        return false;
    /* A full context still predicts one more token. */
    const size_t room = model->context + 1;
    return rq_load_as_chosen(model, choices, &runner->supplements, device, &runner->call.observer,
                             error) &&
           (runner->cached.ids = rq_arena_alloc(&runner->arena, room, sizeof(int32_t), error)) &&
           (runner->request.prompt.ids =
                rq_arena_alloc(&runner->arena, room, sizeof(int32_t), error));
}

rq_runner *rq_runner_open(const rq_checkpoint *checkpoint, const char *const *options,
                          rq_callback *callback, void *context, rq_error *error) {
    rq_runner *runner = calloc(1, sizeof *runner);
    if (!runner) {
        rq_fail_memory(error);
        return NULL;
    }
    runner->request = (rq_request){.max_tokens = 1, .cached = &runner->cached, .context = runner};
    rq_load_choices choices = {0};
    rq_hardware hardware = {0};
    rq_options table = {0};
    rq_load_options(&table, &choices);
    bool ok = rq_hardware_parse(&hardware, true, table, options, &runner->arena, error);
    if (ok) {
        const uint64_t threads = hardware.threads;
        runner->threads = threads ? threads : rq_threads();
        rq_call_begin(&runner->call, runner->threads, callback, context);
        ok = load(runner, checkpoint, &choices, hardware.device, error);
        rq_call_end(&runner->call);
    }
    if (!ok)
        rq_runner_close(runner);
    return ok ? runner : NULL;
}

void rq_runner_close(rq_runner *runner) {
    if (!runner)
        return;
    rq_chat_close(&runner->chat);
    rq_tokenizer_close(runner->tokenizer);
    rq_model_close(runner->model);
    rq_supplements_close(&runner->supplements);
    rq_arena_free(&runner->arena);
    free(runner);
}

char *rq_runner_describe(const rq_runner *runner, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "device", runner->model->backend->name);
    rq_json_add_uint(&json, json.root, "context", runner->model->context);
    rq_json_add_bool(&json, json.root, "tokenizer", runner->tokenizer);
    return rq_hand_over_json(&json, error);
}

char *rq_runner_chat_prompt(const rq_runner *runner, const char *const *messages, rq_error *error) {
    size_t count = 0;
    while (messages[2 * count] && messages[2 * count + 1])
        count++;
    rq_arena arena = {0};
    const char *prompt = NULL;
    rq_message *turns;
    bool ok = ((count && !messages[2 * count]) ||
               rq_fail_usage(error, "messages are pairs of a role and a content")) &&
              has_tokenizer(runner, error) && has_chat(runner, error) &&
              (turns = rq_arena_alloc(&arena, count, sizeof *turns, error));
    for (size_t i = 0; ok && i < count; i++)
        turns[i] = (rq_message){messages[2 * i], messages[2 * i + 1]};
    ok = ok && (prompt = rq_chat_prompt(&runner->chat, turns, count, &arena, error));
    char *copy = ok ? rq_hand_over(prompt, strlen(prompt), error) : NULL;
    rq_arena_free(&arena);
    return copy;
}

char *rq_runner_chat_templates(const rq_runner *runner, rq_error *error) {
    if (!has_chat(runner, error))
        return NULL;
    const rq_chat_templates *templates = &runner->chat.templates;
    const rq_tokenizer_settings *settings = &runner->chat.settings;
    rq_json_builder json = rq_json_begin();
    cJSON *sources = rq_json_add_object(&json, json.root, "templates");
    for (size_t i = 0; i < templates->count; i++)
        rq_json_add_string(&json, sources, templates->items[i].name, templates->items[i].source);
    cJSON *tokens = rq_json_add_object(&json, json.root, "tokens");
    for (size_t i = 0; i < settings->special_count && settings->specials[i].role; i++)
        rq_json_add_string(&json, tokens, settings->specials[i].role,
                           settings->specials[i].content);
    return rq_hand_over_json(&json, error);
}

char *rq_runner_escape(const rq_runner *runner, const char *role, const char *text,
                       rq_error *error) {
    rq_arena arena = {0};
    const char *marked =
        has_chat(runner, error) ? rq_chat_escape(&runner->chat, role, text, &arena, error) : NULL;
    char *copy = marked ? rq_hand_over(marked, strlen(marked), error) : NULL;
    rq_arena_free(&arena);
    return copy;
}

int32_t *rq_runner_tokenize(const rq_runner *runner, const char *text, size_t size,
                            bool add_specials, size_t *count, rq_error *error) {
    rq_arena arena = {0};
    rq_tokens tokens = {0};
    const bool ok =
        has_tokenizer(runner, error) &&
        rq_tokenize_prompt(runner->tokenizer, text, size, add_specials, &arena, &tokens, error);
    int32_t *ids = ok ? rq_hand_over(tokens.ids, tokens.count * sizeof *ids, error) : NULL;
    *count = ids ? tokens.count : 0;
    rq_arena_free(&arena);
    return ids;
}

const char *rq_runner_token_bytes(const rq_runner *runner, int32_t token, bool starts_text,
                                  size_t *size, rq_error *error) {
    if (!has_tokenizer(runner, error) || !rq_model_accepts(runner->model, &token, 1, 0, error))
        return NULL;
    return (starts_text ? rq_first_token_bytes : rq_token_bytes)(runner->tokenizer, token, size);
}

static bool report_prompt(void *context) {
    rq_runner *runner = context;
    const rq_observer *observer = &runner->call.observer;
    /* Before the first batch, the cache is still the last text's. */
    const size_t done = runner->prompt_has_begun ? runner->cached.count : 0;
    runner->prompt_has_begun = true;
    observer->progress(observer->context, "prompt", done, runner->request.prompt.count);
    return observer->cancelled(observer->context);
}

/* Continues the text by one token. All but its last are in the cache, unless it is new. */
static bool step(rq_runner *runner, rq_callback *callback, void *context, rq_error *error) {
    rq_request *request = &runner->request;
    rq_arena arena = {0};
    rq_reply reply;
    request->is_stopped = callback ? report_prompt : NULL;
    runner->prompt_has_begun = false;
    rq_call_begin(&runner->call, runner->threads, callback, context);
    const bool ok = rq_generate(runner->model, request, &arena, &reply, error) &&
                    rq_proceed(&runner->call.observer, error);
    rq_call_end(&runner->call);

    runner->newest = ok && reply.tokens.count ? reply.tokens.ids[0] : RQ_END_OF_TEXT;
    runner->newest_is_taken = false;
    if (runner->newest >= 0)
        request->prompt.ids[request->prompt.count++] = runner->newest;
    if (!ok)
        request->prompt.count = 0;
    /* Past the draw that was used, so that a seed gives the text that it gives requant-run. */
    rq_random random = {request->seed};
    rq_random_bits(&random);
    request->seed = random.state;
    rq_arena_free(&arena);
    return ok;
}

static bool parse_sampling(rq_runner *runner, const char *const *options, rq_error *error) {
    rq_sampling_choices choices;
    rq_options table = {0};
    rq_sampling_options(&table, &choices);
    if (!rq_options_parse(&table, options, &runner->arena, error))
        return false;
    runner->request.seed = choices.seed;
    return rq_sampling_choose(&choices, &runner->default_sampling, &runner->request.sampling,
                              error);
}

bool rq_runner_start(rq_runner *runner, const int32_t *tokens, size_t count,
                     const char *const *options, rq_callback *callback, void *context,
                     rq_error *error) {
    rq_tokens *text = &runner->request.prompt;
    text->count = 0;
    if (!count)
        return rq_fail_usage(error, "the prompt is empty");
    if (!rq_model_accepts(runner->model, tokens, count, 0, error) ||
        !parse_sampling(runner, options, error))
        return false;
    memcpy(text->ids, tokens, count * sizeof *tokens);
    text->count = count;
    return step(runner, callback, context, error);
}

bool rq_runner_next(rq_runner *runner, int32_t *token, rq_error *error) {
    const size_t count = runner->request.prompt.count;
    if (!count)
        return rq_fail_usage(error, "no text is started");
    if (runner->newest_is_taken && runner->newest >= 0) {
        if (count > runner->model->context)
            runner->newest = RQ_END_OF_CONTEXT;
        else if (!step(runner, NULL, NULL, error))
            return false;
    }
    runner->newest_is_taken = true;
    *token = runner->newest;
    return true;
}
