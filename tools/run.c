/* requant-run: continues a prompt, or measures how fast it would. */
#include <ctype.h>
#include <string.h>
#include <sys/random.h>

#include "base/random.h"
#include "formats/npy.h"
#include "runtime/generate.h"
#include "runtime/text/chat.h"
#include "tools/placement.h"

enum { BENCH_WARM_UP = 16, BENCH_PREFILL = 512, BENCH_DECODE = 128 };

static const char *prompt, *token_list, *system_prompt, *tokenizer_path, *logits_path,
    *experts_path;
static bool no_verify, raw, bench;
static uint64_t max_tokens = 256, top_k, seed, context, ram, vram;
static double temperature, top_p = 1;

static const rq_option options[] = {
    {"prompt", "TEXT", "the question, or with --raw the text to continue", 'p', .text = &prompt},
    {"tokens", "1,2,3", "the prompt as token ids; needs no tokenizer", .text = &token_list},
    {"system", "TEXT", "replace the chat template's system prompt", .text = &system_prompt},
    {"raw", NULL, "skip the chat template", .flag = &raw},
    {"length", "N", "generate at most this many tokens (default 256)", 'n', .count = &max_tokens},
    {"temperature", "T", "0, the default, is greedy", .number = &temperature, .max = 1e6},
    {"top-p", "P", "keep the fewest tokens that hold this probability", .number = &top_p, .max = 1},
    {"top-k", "K", "keep the K likeliest tokens; 0 keeps all", .count = &top_k, .max = UINT32_MAX},
    {"seed", "S", "default: a random one", .count = &seed},
    {"context", "N", "default: the model's limit, at most 8192", .count = &context, .min = 1},
    {"experts-from", "SRC", "take the routed experts from another checkpoint of this model",
     .text = &experts_path},
    {"ram", "SIZE", "on the CPU, read experts on demand past this; default: what is available",
     .size = &ram},
    {"vram", "SIZE", "on a GPU, keep experts on the host past this; default: what is free",
     .size = &vram},
    {"tokenizer", "DIR", "take the tokenizer and chat template from here", .text = &tokenizer_path},
    {"logits", "X.npy", "write the prompt's logits as f32 [tokens, vocabulary]",
     .text = &logits_path},
    {"no-verify", NULL, "do not check the hashes of the weights as they load", .flag = &no_verify},
    {"bench", NULL, "time a 512-token prefill and 128 decoded tokens", .flag = &bench},
    {0},
};

struct session {
    cli *tool;
    rq_checkpoint *checkpoint, *experts;
    rq_model *model;
    rq_tokenizer *tokenizer; /* NULL if --tokens or --bench does without */
    rq_request request;
    rq_reply reply;
    rq_output logits;
    FILE *text; /* grows `bytes` */
    char *bytes;
    size_t size, shown;
    bool starts_text; /* the next token begins an answer */
};

static bool check_usage(rq_error *error) {
    if (!!prompt + !!token_list + bench != 1)
        return rq_fail_usage(error, "give one of -p, --tokens and --bench");
    if (system_prompt && (raw || !prompt))
        return rq_fail_usage(error, "--system needs -p and the chat template");
    return !(bench && logits_path) || rq_fail_usage(error, "--bench writes no --logits");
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

static bool tokenize_prompt(struct session *session, const rq_side_source *files, rq_error *error) {
    rq_arena *arena = &session->tool->arena;
    const char *chat = NULL;
    if (!raw &&
        !rq_chat_prompt(files, session->tokenizer, system_prompt, prompt, arena, &chat, error))
        return false;
    if (!chat && system_prompt)
        return rq_fail_usage(error, "%s has no chat template, so --system has no place",
                             files->path);
    if (!chat && !raw)
        cli_note(session->tool, "the model has no chat template, so the prompt is taken as it is");
    session->starts_text = chat;
    const char *text = chat ? chat : prompt;
    rq_tokens *tokens = &session->request.prompt;
    return rq_tokenize(session->tokenizer, text, strlen(text), !chat, arena, tokens, error) &&
           (tokens->count || rq_fail_usage(error, "the prompt is empty"));
}

static bool prepare_prompt(struct session *session, rq_error *error) {
    const rq_side_source files = tokenizer_path ? (rq_side_source){.path = tokenizer_path}
                                                : rq_checkpoint_sides(session->checkpoint);
    rq_request *request = &session->request;
    /* Token ids need a tokenizer only to show the text, so they do without one that fails. */
    session->tokenizer = rq_tokenizer_open(&files, error);
    if (!session->tokenizer && tokenizer_path)
        return false;
    if (!session->tokenizer && prompt)
        return rq_fail_in(error, "-p needs a tokenizer, which --tokenizer can supply");
    return (prompt ? tokenize_prompt(session, &files, error)
                   : parse_tokens(&request->prompt, token_list, &session->tool->arena, error)) &&
           rq_model_accepts(session->model, request->prompt.ids, request->prompt.count, 0, error) &&
           rq_stop_tokens(session->checkpoint, session->tokenizer, &session->tool->arena,
                          &request->stops, error);
}

static void save_logits(void *self, const float *logits, size_t count) {
    fwrite(logits, sizeof *logits, count, ((struct session *)self)->logits.file);
}

static void show_text(struct session *session, bool last) {
    if (fflush(session->text) == 0 && !session->tool->wants_json)
        session->shown +=
            cli_text(session->bytes + session->shown, session->size - session->shown, last);
}

static void show_token(void *self, int32_t token) {
    struct session *session = self;
    size_t size;
    if (session->tokenizer) {
        const char *bytes = (session->starts_text ? rq_first_token_bytes : rq_token_bytes)(
            session->tokenizer, token, &size);
        session->starts_text = false;
        fwrite(bytes, 1, size, session->text);
    } else {
        fprintf(session->text, session->size ? ",%d" : "%d", token);
    }
    show_text(session, false);
}

static bool answer(struct session *session, rq_error *error) {
    rq_request *request = &session->request;
    const rq_shape shape = {2, {request->prompt.count, session->model->architecture.vocabulary}};
    if (!(session->text = open_memstream(&session->bytes, &session->size)))
        return rq_fail_memory(error);
    if (logits_path && !rq_npy_begin(&session->logits, logits_path, RQ_F32, &shape, error))
        return false;
    request->on_logits = logits_path ? save_logits : NULL;
    request->on_token = show_token;
    bool ok = rq_generate(session->model, request, &session->tool->arena, &session->reply, error);
    show_text(session, true);
    if (session->shown)
        cli_text("\n", 1, true);
    ok = rq_output_end(&session->logits, ok, error);
    if (ok && session->reply.end == RQ_ENDED_BY_CONTEXT)
        rq_warn(&session->tool->observer, "the context of %zu is full", session->model->context);
    return ok;
}

static bool time_request(struct session *session, size_t prompt_size, size_t steps,
                         rq_error *error) {
    session->request.prompt.count = rq_min(prompt_size, session->model->context);
    session->request.max_tokens = steps + 1;
    return rq_generate(session->model, &session->request, &session->tool->arena, &session->reply,
                       error);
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
    const rq_reply decoded = session->reply;
    if (!time_request(session, BENCH_PREFILL, 0, error))
        return false;
    session->reply.tokens = decoded.tokens;
    session->reply.decode_rate = decoded.decode_rate;
    return true;
}

static void add_tokens(rq_json_builder *json, const char *key, const rq_tokens *tokens) {
    cJSON *ids = rq_json_add_array(json, json->root, key);
    for (size_t i = 0; i < tokens->count; i++)
        rq_json_add_uint(json, ids, NULL, (uint64_t)tokens->ids[i]);
}

static void summarize(struct session *session) {
    const rq_reply *reply = &session->reply;
    const rq_model *model = session->model;
    const uint64_t bytes = rq_bytes_per_token(&model->weights, &model->architecture);
    rq_json_builder *json = &session->tool->json;
    for (size_t i = 0; i < session->size; i++)
        if (!session->bytes[i])
            session->bytes[i] = '?'; /* it would end the string */
    rq_json_add_string(json, json->root, "device", session->model->backend->name);
    add_tokens(json, "prompt_tokens", &session->request.prompt);
    add_tokens(json, "tokens", &reply->tokens);
    rq_json_add_string(json, json->root, "text", session->tokenizer ? session->bytes : NULL);
    rq_json_add_number(json, json->root, "prefill_tok_s", reply->prefill_rate);
    rq_json_add_number(json, json->root, "decode_tok_s", reply->decode_rate);
    rq_json_add_uint(json, json->root, "bytes_per_token", bytes);
    rq_json_add_uint(json, json->root, "load_bytes", model->loaded_bytes);
    rq_json_add_number(json, json->root, "load_seconds", model->load_seconds);
    if (model->placement.device) {
        cli_placement_to_json(json, model);
        cli_note(session->tool, "%s", cli_placement_label(model).text);
    } else if (vram) {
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

static rq_checkpoint *open_weights(const char *path, rq_error *error) {
    rq_checkpoint *checkpoint = rq_checkpoint_open(path, error);
    for (size_t i = 0; checkpoint && no_verify && i < checkpoint->tensor_count; i++)
        checkpoint->tensors[i].xxh3 = NULL;
    return checkpoint;
}

static bool run_session(struct session *session, rq_error *error) {
    cli *tool = session->tool;
    if (!check_usage(error) || !(session->checkpoint = open_weights(tool->operands[0], error)) ||
        !(session->model = rq_model_open(session->checkpoint, context, error)) ||
        (!bench && !prepare_prompt(session, error)))
        return false;
    if (experts_path && !((session->experts = open_weights(experts_path, error)) &&
                          rq_model_take_experts(session->model, session->experts, error)))
        return false;
    session->model->memory = ram;
    session->model->vram = vram;
    const rq_backend *backend = rq_backend_choose(tool->device, &tool->observer, error);
    if (!backend || !rq_model_load(session->model, backend, &tool->observer, error) ||
        !(bench ? benchmark(session, error) : answer(session, error)))
        return false;
    summarize(session);
    return true;
}

static bool run(cli *tool, rq_error *error) {
    struct session session = {.tool = tool};
    session.request = (rq_request){
        .max_tokens = max_tokens,
        .sampling = {(float)temperature, (uint32_t)top_k, (float)top_p},
        .seed = seed,
        .context = &session,
    };
    const bool ok = run_session(&session, error);
    if (session.text)
        fclose(session.text);
    free(session.bytes);
    rq_tokenizer_close(session.tokenizer);
    rq_model_close(session.model);
    rq_checkpoint_close(session.checkpoint);
    rq_checkpoint_close(session.experts);
    return ok;
}

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-run",
        .operands = "MODEL",
        .summary = "Runs a Llama, Qwen2, Qwen3 or Qwen3.5 model, converted or not.",
        .operand_count = 1,
        .options = options,
        .takes_device = true,
        .run = run,
    };
    if (getrandom(&seed, sizeof seed, 0) < 0)
        seed = 0;
    return cli_main(&definition, argc, argv);
}
