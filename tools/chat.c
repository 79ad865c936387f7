#include "tools/chat.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#define WAY_OUT "/reset starts a new conversation"

struct chat {
    cli *tool;
    rq_model *model;
    const rq_side_source *files;
    const rq_tokenizer *tokenizer;
    rq_request request;
    rq_message *messages;
    size_t count;
};

static atomic_bool interrupted;

static void interrupt(int number) {
    (void)number;
    interrupted = true;
}

static bool is_interrupted(void *context) {
    (void)context;
    return interrupted;
}

bool cli_chat_check(const rq_side_source *files, const rq_tokenizer *tokenizer, const char *system,
                    rq_error *error) {
    const rq_message messages[] = {{"system", system}, {"user", "Hello"}};
    rq_arena arena = {0};
    const char *text;
    const bool ok =
        rq_chat_prompt(files, tokenizer, messages + !system, system ? 2 : 1, &arena, &text,
                       error) &&
        (text || rq_fail_usage(error, "%s has no chat template, so give a text to continue with -p",
                               files->path));
    rq_arena_free(&arena);
    return ok;
}

static bool remember(struct chat *chat, const char *role, const char *content, rq_error *error) {
    rq_arena *arena = &chat->tool->arena;
    if (!(content = rq_arena_strdup(arena, content, error)) ||
        !(chat->messages =
              rq_arena_grow(arena, chat->messages, chat->count, sizeof *chat->messages, error)))
        return false;
    chat->messages[chat->count++] = (rq_message){role, content};
    return true;
}

static void report(struct chat *chat, const rq_reply *reply) {
    const size_t asked = chat->request.prompt.count, context = chat->model->context;
    char rate[32] = "";
    if (reply->decode_rate > 0)
        snprintf(rate, sizeof rate, " at %.1f a second", reply->decode_rate);
    cli_note(chat->tool, "[%zu tokens cached, %zu read, %zu written%s; context %zu of %zu]",
             reply->reused, asked - reply->reused, reply->tokens.count, rate,
             rq_min(asked + reply->tokens.count, context), context);
    if (reply->end == RQ_ENDED_BY_CONTEXT)
        rq_warn(&chat->tool->observer, "the context of %zu is full; " WAY_OUT, context);
}

/* Ctrl-C ends only the answer while there is one, and the program at any other time. */
static bool answer_prompt(struct chat *chat, rq_arena *scratch, rq_error *error) {
    cli_answer answer = {chat->tokenizer, .starts_text = true};
    interrupted = false;
    const sighandler_t usual = signal(SIGINT, interrupt);
    bool ok = cli_answer_generate(&answer, chat->model, chat->request, scratch, error);
    signal(SIGINT, usual);
    chat->request.seed++;
    /* Templates want turns to alternate, so a question that was stopped unanswered goes. */
    if (interrupted && !answer.reply.tokens.count)
        chat->count--;
    else if ((ok = ok && remember(chat, "assistant", answer.text, error)))
        report(chat, &answer.reply);
    free(answer.text);
    return ok;
}

/* The whole conversation is rendered anew, since a template may rewrite earlier turns. */
static bool take_turn(struct chat *chat, const char *line, rq_error *error) {
    rq_arena scratch = {0};
    rq_tokens *prompt = &chat->request.prompt;
    const char *text;
    bool ok =
        remember(chat, "user", line, error) &&
        rq_chat_prompt(chat->files, chat->tokenizer, chat->messages, chat->count, &scratch, &text,
                       error) &&
        (text || rq_fail(error, "%s: the chat template is gone", chat->files->path)) &&
        rq_tokenize(chat->tokenizer, text, strlen(text), false, &scratch, prompt, error) &&
        (prompt->count || rq_fail(error, "%s: the chat template is empty", chat->files->path));
    if (ok && prompt->count > chat->model->context) {
        chat->count--;
        rq_warn(&chat->tool->observer,
                "the context of %zu is full, and that message would make it %zu tokens; " WAY_OUT,
                chat->model->context, prompt->count);
    } else {
        ok = ok && answer_prompt(chat, &scratch, error);
    }
    rq_arena_free(&scratch);
    return ok;
}

static bool ask(char **line, size_t *capacity) {
    fputs("> ", stderr);
    fflush(stderr);
    if (getline(line, capacity, stdin) < 0) {
        fputc('\n', stderr);
        return false;
    }
    (*line)[strcspn(*line, "\n")] = 0;
    rq_utf8_scrub(*line); /* a terminal may erase half of a character */
    return strcmp(*line, "/exit") != 0;
}

bool cli_chat(cli *tool, rq_model *model, const rq_side_source *files,
              const rq_tokenizer *tokenizer, const char *system, const rq_request *request,
              rq_error *error) {
    struct chat chat = {tool, model, files, tokenizer, .request = *request};
    rq_tokens cached = {0};
    cached.ids = rq_arena_alloc(&tool->arena, model->context, sizeof *cached.ids, error);
    chat.request.cached = &cached;
    chat.request.is_stopped = is_interrupted;
    bool ok = cached.ids && (!system || remember(&chat, "system", system, error));
    cli_note(tool, "Ctrl-C stops an answer, " WAY_OUT ", and /exit or Ctrl-D leaves.");

    char *line = NULL;
    size_t capacity = 0;
    while (ok && ask(&line, &capacity)) {
        if (strcmp(line, "/reset") == 0)
            chat.count = system ? 1 : 0;
        else if (*line)
            ok = take_turn(&chat, line, error);
    }
    free(line);
    return ok;
}
