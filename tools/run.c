/* requant-run: answers a prompt, holds a chat, or measures how fast it would. */
#include <ctype.h>
#include <string.h>
#include <unistd.h>

#include "formats/npy.h"
#include "tools/chat.h"
#include "tools/conversation.h"
#include "tools/placement.h"
#include "tools/speech.h"
#include "tools/stop.h"
#include "verify/integrity.h"

enum { DEFAULT_LENGTH = 256, MAX_PIPED_BYTES = 16 << 20 };
enum { BENCH_WARM_UP = 16, BENCH_PREFILL = 512, BENCH_DECODE = 128 };

static const char *prompt, *token_list, *logits_path;
static bool raw, bench;
static uint64_t max_tokens = UINT64_MAX;
static cli_conversation_choices talk;
static rq_load_choices loading;
static rq_sampling_choices sampling;
static cli_speech_choices speech;

static rq_options options = {{
    {"prompt", "TEXT", "the question, or with --raw the text to continue", 'p', .text = &prompt},
    {"tokens", "1,2,3", "the prompt as token ids; needs no tokenizer", .text = &token_list},
    {"raw", NULL, "skip the chat template, and take control tokens as they are written",
     .flag = &raw},
    {"length", "N", "generate at most this many tokens (default 256, and no limit in a chat)", 'n',
     .count = &max_tokens},
    {"logits", "X.npy", "write the prompt's logits as f32 [tokens, vocabulary]",
     .text = &logits_path},
    {"no-verify", NULL, "do not check the hashes of the weights as they load",
     .flag = &loading.no_verify},
    {"bench", NULL, "time a 512-token prefill and 128 decoded tokens", .flag = &bench},
}};

struct session {
    cli *tool;
    rq_checkpoint *checkpoint;
    rq_engine engine;
    rq_sequence *sequence;
    rq_conversation conversation;
    cli_editor *editor; /* of a chat: open while the weights load, since a user may type ahead */
    rq_request request;
    rq_tokens reply;
    rq_output logits;
    cli_answer answer;
};

static bool is_chat(void) {
    return !prompt && !talk.file && !token_list && !bench;
}

static bool read_piped_prompt(rq_arena *arena, rq_error *error) {
    static const char name[] = "standard input";
    char *text = rq_arena_alloc(arena, MAX_PIPED_BYTES + 1, 1, error);
    if (!text)
        return false;
    size_t size = fread(text, 1, MAX_PIPED_BYTES + 1, stdin);
    if (ferror(stdin))
        return rq_fail_errno(error, name, "read");
    if (size > MAX_PIPED_BYTES)
        return rq_fail(error, "%s: a prompt is at most %d MiB", name, MAX_PIPED_BYTES >> 20);
    if (!rq_text_make_plain(text, &size, name, error))
        return false;
    if (size && text[size - 1] == '\n')
        text[size - 1] = 0;
    prompt = text;
    return *text || rq_fail_usage(error, "%s is empty; give -p, --tokens or --bench", name);
}

static bool settle_usage(cli *tool, rq_error *error) {
    if (!!prompt + !!token_list + bench > 1)
        return rq_fail_usage(error, "give only one of -p, --tokens and --bench");
    const char *option = cli_conversation_option_given(&talk);
    if (option && (raw || token_list || bench))
        return rq_fail_usage(error, "%s needs a text prompt and the chat template", option);
    if (bench && logits_path)
        return rq_fail_usage(error, "--bench writes no --logits");
    if (!cli_speech_check_usage(&speech, &sampling, !raw && !token_list, error))
        return false;
    if (speech.frames_path && (bench || option || (is_chat() && isatty(STDIN_FILENO))))
        return rq_fail_usage(error, "--frames takes a prompt, with no chat and no --bench");
    if (is_chat() && !isatty(STDIN_FILENO))
        return read_piped_prompt(&tool->arena, error);
    return !is_chat() || !(raw || logits_path || tool->wants_json) ||
           rq_fail_usage(error, "a chat takes no --raw, --logits or --json; give a prompt with -p");
}

static bool parse_tokens(rq_tokens *tokens, const char *list, rq_arena *arena, rq_error *error) {
    if (!(tokens->ids = rq_arena_alloc(arena, strlen(list), sizeof(int32_t), error)))
        return false;
    for (char *end = (char *)list;; end++) {
        const char *start = end + strspn(end, " ");
        const unsigned long id = strtoul(start, &end, 10);
        if (!isdigit((unsigned char)*start) || id > INT32_MAX || (*end && *end != ','))
            return rq_fail_usage(error, "--tokens takes ids with commas between, as in 1,2,3");
        tokens->ids[tokens->count++] = (int32_t)id;
        if (!*end)
            return true;
    }
}

/* The conversation is left as it was. Without a question, it is answered as it stands. */
static bool ask(struct session *session, const char *question, rq_error *error) {
    rq_conversation *conversation = &session->conversation;
    const size_t opening = conversation->count;
    if (question && !rq_conversation_add(conversation, "user", question, error))
        return false;
    if (!conversation->count)
        return rq_fail_usage(error, "%s has no messages; give one with -p", talk.file);
    if (!rq_engine_prompt(&session->engine, conversation, &session->tool->arena,
                          &session->request.prompt, error)) {
        const rq_error cause = *error;
        rq_error_set(error, cause.status, "%s; with --raw, you can write the prompt in full",
                     cause.message);
        return false;
    }
    rq_conversation_truncate(conversation, opening);
    session->answer.starts_text = !rq_continued_field(conversation);
    return true;
}

static bool tokenize_prompt(struct session *session, rq_error *error) {
    const rq_engine *engine = &session->engine;
    if (!rq_engine_tokenizer(engine, error))
        return false;
    if (!raw) {
        if (!rq_engine_chat(engine, error))
            return rq_fail_in(error, "without --raw, a prompt needs the chat template");
        /* A chat tries a question, so that it finds a bad template before the weights load. */
        if (engine->chat.templates.count)
            return ask(session, is_chat() ? "Hello" : prompt, error);
        if (is_chat())
            return rq_fail_usage(error,
                                 "%s has no chat template, so give a text to continue with -p",
                                 engine->chat.path);
        const char *option = cli_conversation_option_given(&talk);
        if (option)
            return rq_fail_usage(error, "%s has no chat template, so %s has no place",
                                 engine->chat.path, option);
        cli_note(session->tool, "the model has no chat template, so the prompt is taken as it is");
    }
    return rq_tokenize(engine->tokenizer, prompt, strlen(prompt), true, &session->tool->arena,
                       &session->request.prompt, error);
}

static void save_logits(void *file, const float *logits, size_t count) {
    fwrite(logits, sizeof *logits, count, file);
}

static bool begin_logits(struct session *session, rq_error *error) {
    rq_request *request = &session->request;
    const rq_shape shape = {
        2, {request->prompt.count, session->engine.model->architecture.vocabulary}};
    if (!rq_npy_begin(&session->logits, logits_path, RQ_F32, &shape, error))
        return false;
    request->logit_rows = request->prompt.count;
    request->on_logits = save_logits;
    request->context = session->logits.file;
    return true;
}

/* All that can be wrong with the request, before the weights take their time to load. */
static bool prepare_request(struct session *session, rq_error *error) {
    rq_request *request = &session->request;
    sampling.no_model_sampling |= bench; /* which is greedy unless it is told otherwise */
    if (!rq_engine_request(&session->engine, &sampling, request, error))
        return false;
    request->max_tokens = max_tokens == UINT64_MAX && !is_chat() ? DEFAULT_LENGTH : max_tokens;
    if (bench)
        return true;

    if (!cli_conversation_read(&session->conversation, &talk, &session->tool->arena, error))
        return false;
    if (token_list ? !parse_tokens(&request->prompt, token_list, &session->tool->arena, error)
                   : !tokenize_prompt(session, error))
        return false;
    if (is_chat())
        return (session->editor = cli_editor_open(error));
    if (!request->prompt.count)
        return rq_fail_usage(error, "the prompt is empty");
    return rq_model_accepts(session->engine.model, request->prompt.ids, request->prompt.count, 0,
                            error) &&
           (!logits_path || begin_logits(session, error));
}

static bool answer(struct session *session, rq_error *error) {
    session->answer.tokenizer = session->engine.tokenizer;
    session->answer.is_silent = session->tool->wants_json;
    bool ok = cli_answer_generate(&session->answer, session->sequence, &session->request, error);
    ok = rq_output_end(&session->logits, ok, error);
    if (ok && session->sequence->end == RQ_ENDED_BY_CONTEXT)
        rq_warn(&session->tool->observer, "the context of %zu is full",
                session->engine.model->context);
    session->reply = rq_sequence_reply(session->sequence);
    return ok;
}

/* Each run starts at another token, so that it finds nothing in the cache. */
static bool time_request(struct session *session, size_t prompt_size, size_t steps, rq_rates *rates,
                         rq_error *error) {
    const rq_model *model = session->engine.model;
    rq_request *request = &session->request;
    request->prompt.ids[0] = (request->prompt.ids[0] + 1) % (int32_t)model->architecture.vocabulary;
    request->prompt.count = rq_min(prompt_size, model->context);
    request->max_tokens = steps + 1;
    return rq_generate(session->sequence, request, &(rq_listener){0}, rates, error);
}

static bool benchmark(struct session *session, rq_error *error) {
    int32_t *ids =
        rq_arena_alloc(&session->tool->arena, BENCH_PREFILL + BENCH_DECODE + 1, sizeof *ids, error);
    if (!ids)
        return false;
    rq_random random = {0};
    for (size_t i = 0; i < BENCH_PREFILL; i++)
        ids[i] =
            (int32_t)(rq_random_bits(&random) % session->engine.model->architecture.vocabulary);
    session->request.prompt.ids = ids;
    session->request.stops.count = 0;

    rq_rates decoding, prefill;
    if (!time_request(session, BENCH_WARM_UP, BENCH_WARM_UP, &decoding, error) ||
        !time_request(session, 1, BENCH_DECODE, &decoding, error))
        return false;
    const rq_tokens decoded = rq_sequence_reply(session->sequence);
    session->reply = (rq_tokens){ids + BENCH_PREFILL, decoded.count};
    memcpy(session->reply.ids, decoded.ids, decoded.count * sizeof *ids);
    if (!time_request(session, BENCH_PREFILL, 0, &prefill, error))
        return false;
    session->answer.rates = (rq_rates){prefill.prefill, decoding.decode};
    return true;
}

static void add_tokens(rq_json_builder *json, const char *key, const rq_tokens *tokens) {
    cJSON *ids = rq_json_add_array(json, json->root, key);
    for (size_t i = 0; i < tokens->count; i++)
        rq_json_add_uint(json, ids, NULL, (uint64_t)tokens->ids[i]);
}

static void summarize(struct session *session) {
    const rq_rates *rates = &session->answer.rates;
    const rq_model *model = session->engine.model;
    const uint64_t bytes = rq_bytes_per_token(&model->weights, &model->architecture);
    rq_json_builder *json = &session->tool->json;
    rq_json_add_string(json, json->root, "device", model->backend->name);
    add_tokens(json, "prompt_tokens", &session->request.prompt);
    add_tokens(json, "tokens", &session->reply);
    rq_json_add_string(json, json->root, "text",
                       session->engine.tokenizer ? session->answer.text : NULL);
    rq_json_add_number(json, json->root, "prefill_tok_s", rates->prefill);
    rq_json_add_number(json, json->root, "decode_tok_s", rates->decode);
    rq_json_add_uint(json, json->root, "bytes_per_token", bytes);
    cli_report_loading(session->tool, model);

    char line[160];
    const int used = snprintf(line, sizeof line, "prefill: %zu tokens at %.1f a second",
                              session->request.prompt.count, rates->prefill);
    if (!isnan(rates->decode))
        snprintf(line + used, sizeof line - (size_t)used,
                 "; decode: %.1f a second, %.1f GB/s of weights", rates->decode,
                 rates->decode * (double)bytes / 1e9);
    if (bench && !session->tool->wants_json)
        cli_line(stdout, "%s", line);
    else
        cli_note(session->tool, "%s", line);
}

static bool speak(struct session *session, rq_error *error) {
    rq_tokens *tokens = &session->request.prompt;
    if (token_list ? !parse_tokens(tokens, token_list, &session->tool->arena, error)
                   : raw && !tokenize_prompt(session, error))
        return false;
    return cli_speech_run(&(cli_speech){session->tool, &speech, &sampling, &session->engine,
                                        raw ? NULL : prompt, *tokens, max_tokens, logits_path},
                          error);
}

static bool run_session(struct session *session, rq_error *error) {
    cli *tool = session->tool;
    rq_engine *engine = &session->engine;
    if (!settle_usage(tool, error))
        return false;
    session->checkpoint = rq_checkpoint_open(tool->operands[0], error);
    if (!session->checkpoint || !rq_engine_open(engine, session->checkpoint, &loading, error))
        return false;
    if (!(speech.frames_path || prepare_request(session, error)) ||
        !(loading.no_verify || rq_require_intact_ggufs(engine, &tool->observer, error)))
        return false;
    if (speech.frames_path)
        return speak(session, error);
    if (!rq_engine_load(engine, tool->device, &tool->observer, error) ||
        !(session->sequence = rq_sequence_open(engine->model, error)))
        return false;

    if (is_chat())
        return cli_chat_run(&(cli_chat){tool, session->editor, engine, session->sequence,
                                        &session->conversation, session->request},
                            error);
    if (!(bench ? benchmark(session, error) : answer(session, error)))
        return false;
    summarize(session);
    return true;
}

static bool run(cli *tool, rq_error *error) {
    struct session session = {.tool = tool};
    cli_discard_on_stop(&session.logits);
    const bool ok = run_session(&session, error);
    if (!ok)
        rq_output_end(&session.logits, false, error);
    cli_discard_on_stop(NULL);
    free(session.answer.text);
    cli_editor_close(session.editor);
    rq_conversation_free(&session.conversation);
    rq_sequence_close(session.sequence);
    rq_engine_close(&session.engine);
    rq_checkpoint_close(session.checkpoint);
    return ok;
}

static const cli_example examples[] = {
    {"Ask one question.", "requant-run model.gguf -p \"What is the capital of France?\""},
    {"Chat in the terminal.", "requant-run model.gguf"},
    {"Continue a text for 40 tokens, without the chat template.",
     "requant-run model.gguf --raw -p \"Once upon a time\" -n 40 --temperature 0.8"},
    {"Measure the speed of prefill and decoding.", "requant-run model.gguf --bench"},
    {0},
};

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-run",
        .operands = "MODEL",
        .summary = "Runs a language model, converted or not. Without a prompt it starts a chat on "
                   "a terminal, and otherwise reads the prompt from standard input.",
        .examples = examples,
        .operand_count = 1,
        .options = options.rows,
        .takes_device = true,
        .run = run,
    };
    cli_conversation_options(&options, &talk);
    cli_speech_options(&options, &speech);
    rq_load_options(&options, &loading);
    rq_sampling_options(&options, &sampling);
    return cli_main(&definition, argc, argv);
}
