/* requant-run: answers a prompt, holds a chat, or measures how fast it would. */
#include <ctype.h>
#include <string.h>
#include <unistd.h>

#include "base/random.h"
#include "formats/npy.h"
#include "runtime/load_options.h"
#include "runtime/sampling_options.h"
#include "tools/chat.h"
#include "tools/placement.h"
#include "tools/stop.h"

enum { DEFAULT_LENGTH = 256, MAX_PIPED_BYTES = 16 << 20 };
enum { BENCH_WARM_UP = 16, BENCH_PREFILL = 512, BENCH_DECODE = 128 };

static const char *prompt, *token_list, *system_prompt, *logits_path;
static bool no_verify, raw, bench;
static uint64_t max_tokens = UINT64_MAX;
static rq_load_choices loading;
static rq_sampling_choices sampling;

static rq_options options = {{
    {"prompt", "TEXT", "the question, or with --raw the text to continue", 'p', .text = &prompt},
    {"tokens", "1,2,3", "the prompt as token ids; needs no tokenizer", .text = &token_list},
    {"system", "TEXT", "replace the chat template's system prompt", .text = &system_prompt},
    {"raw", NULL, "skip the chat template, and take control tokens as they are written",
     .flag = &raw},
    {"length", "N", "generate at most this many tokens (default 256, and no limit in a chat)", 'n',
     .count = &max_tokens},
    {"logits", "X.npy", "write the prompt's logits as f32 [tokens, vocabulary]",
     .text = &logits_path},
    {"no-verify", NULL, "do not check the hashes of the weights as they load", .flag = &no_verify},
    {"bench", NULL, "time a 512-token prefill and 128 decoded tokens", .flag = &bench},
}};

struct session {
    cli *tool;
    rq_checkpoint *checkpoint;
    rq_supplements supplements;
    rq_model *model;
    rq_tokenizer *tokenizer; /* NULL if --tokens or --bench does without */
    rq_chat chat;
    cli_editor *editor; /* of a chat: open while the weights load, since a user may type ahead */
    rq_request request;
    rq_output logits;
    cli_answer answer;
};

static bool is_chat(void) {
    return !prompt && !token_list && !bench;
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
    if (system_prompt && (raw || token_list || bench))
        return rq_fail_usage(error, "--system needs a text prompt and the chat template");
    if (bench && logits_path)
        return rq_fail_usage(error, "--bench writes no --logits");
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

static bool open_chat(struct session *session, rq_error *error) {
    return rq_chat_open(&session->chat, &session->supplements.text_files, session->tokenizer,
                        error) ||
           rq_fail_in(error, "without --raw, a prompt needs the chat template");
}

static bool tokenize_question(struct session *session, rq_error *error) {
    rq_arena *arena = &session->tool->arena;
    const rq_message messages[] = {{"system", system_prompt}, {"user", prompt}};
    const char *text = rq_chat_prompt(&session->chat, messages + !system_prompt,
                                      system_prompt ? 2 : 1, arena, error);
    session->answer.starts_text = true;
    return text && rq_tokenize_prompt(session->tokenizer, text, strlen(text), false, arena,
                                      &session->request.prompt, error);
}

static bool tokenize_prompt(struct session *session, rq_error *error) {
    if (!raw && !open_chat(session, error))
        return false;
    if (session->chat.templates.count)
        return tokenize_question(session, error);
    if (system_prompt)
        return rq_fail_usage(error, "%s has no chat template, so --system has no place",
                             session->chat.path);
    if (!raw)
        cli_note(session->tool, "the model has no chat template, so the prompt is taken as it is");
    return rq_tokenize(session->tokenizer, prompt, strlen(prompt), true, &session->tool->arena,
                       &session->request.prompt, error);
}

/* Token ids need a tokenizer only to show the text, so they do without one that fails. */
static bool open_tokenizer(struct session *session, rq_error *error) {
    if ((session->tokenizer = rq_tokenizer_open(&session->supplements.text_files, error)))
        return true;
    return !loading.tokenizer &&
           (token_list ||
            rq_fail_in(error, "text needs a tokenizer, which --tokenizer can supply"));
}

/* A benchmark is greedy unless it is told otherwise, whatever the model. */
static bool choose_sampling(struct session *session, rq_error *error) {
    rq_sampling_defaults defaults = {0};
    sampling.no_model_sampling |= bench;
    session->request.seed = sampling.seed;
    return (sampling.no_model_sampling ||
            rq_default_sampling(session->checkpoint, &defaults, error)) &&
           rq_sampling_choose(&sampling, &defaults, &session->request.sampling, error);
}

static bool begin_logits(struct session *session, rq_error *error) {
    const size_t vocabulary = session->model->architecture.vocabulary;
    const rq_shape shape = {2, {session->request.prompt.count, vocabulary}};
    return rq_npy_begin(&session->logits, logits_path, RQ_F32, &shape, error);
}

/* All that can be wrong with the request, before the weights take their time to load. */
static bool prepare_request(struct session *session, rq_error *error) {
    rq_request *request = &session->request;
    rq_arena *arena = &session->tool->arena;
    if (!open_tokenizer(session, error) ||
        !rq_stop_tokens(session->checkpoint, session->tokenizer, arena, &request->stops, error))
        return false;
    if (is_chat())
        return open_chat(session, error) && cli_chat_check(&session->chat, system_prompt, error) &&
               (session->editor = cli_editor_open(error));
    return (prompt ? tokenize_prompt(session, error)
                   : parse_tokens(&request->prompt, token_list, arena, error)) &&
           (request->prompt.count || rq_fail_usage(error, "the prompt is empty")) &&
           rq_model_accepts(session->model, request->prompt.ids, request->prompt.count, 0, error) &&
           (!logits_path || begin_logits(session, error));
}

static bool answer(struct session *session, rq_error *error) {
    const rq_model *model = session->model;
    session->answer.tokenizer = session->tokenizer;
    session->answer.is_silent = session->tool->wants_json;
    session->answer.logits = session->logits.file;
    bool ok = cli_answer_generate(&session->answer, session->model, session->request,
                                  &session->tool->arena, error);
    ok = rq_output_end(&session->logits, ok, error);
    if (ok && session->answer.reply.end == RQ_ENDED_BY_CONTEXT)
        rq_warn(&session->tool->observer, "the context of %zu is full", model->context);
    return ok;
}

static bool time_request(struct session *session, size_t prompt_size, size_t steps,
                         rq_error *error) {
    session->request.prompt.count = rq_min(prompt_size, session->model->context);
    session->request.max_tokens = steps + 1;
    return rq_generate(session->model, &session->request, &session->tool->arena,
                       &session->answer.reply, error);
}

static bool benchmark(struct session *session, rq_error *error) {
    int32_t *ids = rq_arena_alloc(&session->tool->arena, BENCH_PREFILL, sizeof *ids, error);
    rq_random random = {0};
    for (size_t i = 0; ids && i < BENCH_PREFILL; i++)
        ids[i] = (int32_t)(rq_random_bits(&random) % session->model->architecture.vocabulary);
    session->request.prompt.ids = ids;
    if (!ids || !time_request(session, BENCH_WARM_UP, BENCH_WARM_UP, error) ||
        !time_request(session, 1, BENCH_DECODE, error))
        return false;
    const rq_reply decoded = session->answer.reply;
    if (!time_request(session, BENCH_PREFILL, 0, error))
        return false;
    session->answer.reply.tokens = decoded.tokens;
    session->answer.reply.decode_rate = decoded.decode_rate;
    return true;
}

static void add_tokens(rq_json_builder *json, const char *key, const rq_tokens *tokens) {
    cJSON *ids = rq_json_add_array(json, json->root, key);
    for (size_t i = 0; i < tokens->count; i++)
        rq_json_add_uint(json, ids, NULL, (uint64_t)tokens->ids[i]);
}

static void summarize(struct session *session) {
    const rq_reply *reply = &session->answer.reply;
    const rq_model *model = session->model;
    const uint64_t bytes = rq_bytes_per_token(&model->weights, &model->architecture);
    rq_json_builder *json = &session->tool->json;
    rq_json_add_string(json, json->root, "device", session->model->backend->name);
    add_tokens(json, "prompt_tokens", &session->request.prompt);
    add_tokens(json, "tokens", &reply->tokens);
    rq_json_add_string(json, json->root, "text", session->tokenizer ? session->answer.text : NULL);
    rq_json_add_number(json, json->root, "prefill_tok_s", reply->prefill_rate);
    rq_json_add_number(json, json->root, "decode_tok_s", reply->decode_rate);
    rq_json_add_uint(json, json->root, "bytes_per_token", bytes);
    rq_json_add_uint(json, json->root, "load_bytes", model->loaded_bytes);
    rq_json_add_number(json, json->root, "load_seconds", model->load_seconds);
    if (model->placement.device) {
        cli_placement_to_json(json, model);
        cli_note(session->tool, "%s", cli_placement_label(model).text);
    } else if (loading.vram) {
        rq_warn(&session->tool->observer, "--vram has no effect on the %s back end",
                model->backend->name);
    }
    cli_note(session->tool, "load: %s in %.2f s", rq_size_label(model->loaded_bytes).text,
             model->load_seconds);

    char rates[160];
    const int used = snprintf(rates, sizeof rates, "prefill: %zu tokens at %.1f a second",
                              session->request.prompt.count, reply->prefill_rate);
    if (!isnan(reply->decode_rate))
        snprintf(rates + used, sizeof rates - (size_t)used,
                 "; decode: %.1f a second, %.1f GB/s of weights", reply->decode_rate,
                 reply->decode_rate * (double)bytes / 1e9);
    if (bench && !session->tool->wants_json)
        cli_line(stdout, "%s", rates);
    else
        cli_note(session->tool, "%s", rates);
}

static void drop_hashes(rq_checkpoint *checkpoint) {
    for (size_t i = 0; checkpoint && i < checkpoint->tensor_count; i++)
        checkpoint->tensors[i].xxh3 = NULL;
}

static bool open_model(struct session *session, rq_error *error) {
    rq_supplements *supplements = &session->supplements;
    rq_checkpoint *checkpoint = session->checkpoint =
        rq_checkpoint_open(session->tool->operands[0], error);
    if (!checkpoint ||
        !rq_supplements_open(supplements, &loading, checkpoint, &session->tool->arena, error))
        return false;
    if (no_verify) {
        drop_hashes(checkpoint);
        drop_hashes(supplements->experts);
    }
    session->model =
        rq_model_open_with_experts(checkpoint, supplements->experts, loading.context, error);
    return session->model;
}

static bool run_session(struct session *session, rq_error *error) {
    cli *tool = session->tool;
    rq_request *request = &session->request;
    if (!settle_usage(tool, error) || !open_model(session, error) ||
        !choose_sampling(session, error) || (!bench && !prepare_request(session, error)) ||
        !rq_load_as_chosen(session->model, &loading, &session->supplements, tool->device,
                           &tool->observer, error))
        return false;
    request->max_tokens = max_tokens == UINT64_MAX && !is_chat() ? DEFAULT_LENGTH : max_tokens;
    if (is_chat())
        return cli_chat(tool, session->editor, session->model, &session->chat, session->tokenizer,
                        system_prompt, request, error);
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
    rq_chat_close(&session.chat);
    rq_tokenizer_close(session.tokenizer);
    rq_model_close(session.model);
    rq_checkpoint_close(session.checkpoint);
    rq_supplements_close(&session.supplements);
    return ok;
}

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-run",
        .operands = "MODEL",
        .summary = "Runs a Llama, Mistral, Qwen2, Qwen3 or Qwen3.5 model, converted or not.\n"
                   "Without a prompt it is a chat on a terminal, and otherwise reads the prompt\n"
                   "from standard input.",
        .operand_count = 1,
        .options = options.rows,
        .takes_device = true,
        .run = run,
    };
    rq_load_options(&options, &loading);
    rq_sampling_options(&options, &sampling);
    return cli_main(&definition, argc, argv);
}
