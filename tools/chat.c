#include "tools/chat.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#define WAY_OUT "/reset starts a new conversation"

struct chat {
    cli *tool;
    rq_model *model;
    const rq_chat *format;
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

bool cli_chat_check(const rq_chat *format, const char *system, rq_error *error) {
    if (!format->templates.count)
        return rq_fail_usage(error, "%s has no chat template, so give a text to continue with -p",
                             format->path);
    const rq_message messages[] = {{"system", system}, {"user", "Hello"}};
    rq_arena arena = {0};
    const bool ok = rq_chat_prompt(format, messages + !system, system ? 2 : 1, &arena, error);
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
    struct sigaction usual;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt, .sa_flags = SA_RESTART}, &usual);
    bool ok = cli_answer_generate(&answer, chat->model, chat->request, scratch, error);
    sigaction(SIGINT, &usual, NULL);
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
        (text = rq_chat_prompt(chat->format, chat->messages, chat->count, &scratch, error)) &&
        rq_tokenize_prompt(chat->tokenizer, text, strlen(text), false, &scratch, prompt, error) &&
        (prompt->count || rq_fail(error, "%s: the chat template is empty", chat->format->path));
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

/* `opening` is the number of messages that a new conversation has. */
static bool converse(struct chat *chat, cli_editor *editor, size_t opening, rq_error *error) {
    for (const char *line; cli_editor_read(editor, &line, error);) {
        if (!line || strcmp(line, "/exit") == 0)
            return true;
        if (strcmp(line, "/reset") == 0)
            chat->count = opening;
        else if (*line && !take_turn(chat, line, error))
            return false;
    }
    return false;
}

bool cli_chat(cli *tool, cli_editor *editor, rq_model *model, const rq_chat *format,
              const rq_tokenizer *tokenizer, const char *system, const rq_request *request,
              rq_error *error) {
    struct chat chat = {tool, model, format, tokenizer, .request = *request};
    rq_tokens cached = {0};
    cached.ids = rq_arena_alloc(&tool->arena, model->context, sizeof *cached.ids, error);
    chat.request.cached = &cached;
    chat.request.is_stopped = is_interrupted;
    if (!cached.ids || (system && !remember(&chat, "system", system, error)))
        return false;
    cli_note(tool, "Ctrl-C stops an answer, " WAY_OUT ", and /exit or Ctrl-D leaves.");
    return converse(&chat, editor, chat.count, error);
}
