#include "tools/chat.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "text/chat/reply.h"

#define WAY_OUT "/reset starts a new conversation"

static atomic_bool interrupted;

static void interrupt(int number) {
    (void)number;
    interrupted = true;
}

static bool is_interrupted(void *context) {
    (void)context;
    return interrupted;
}

static void report(const cli_chat *chat, double decode_rate) {
    const rq_sequence *sequence = chat->sequence;
    const size_t context = sequence->model->context;
    char rate[32] = "";
    if (decode_rate > 0)
        snprintf(rate, sizeof rate, " at %.1f a second", decode_rate);
    cli_note(chat->tool, "[%zu tokens cached, %zu read, %zu written%s; context %zu of %zu]",
             sequence->reused, chat->request.prompt.count - sequence->reused,
             rq_sequence_reply(sequence).count, rate, rq_min(sequence->tokens.count, context),
             context);
    if (sequence->end == RQ_ENDED_BY_CONTEXT)
        rq_warn(&chat->tool->observer, "the context of %zu is full; " WAY_OUT, context);
}

/* Templates want turns to alternate, so a question that gets no answer goes. */
static void forget_question(cli_chat *chat) {
    rq_conversation_truncate(chat->conversation, chat->conversation->count - 1);
}

static bool remember_answer(cli_chat *chat, const char *text, rq_arena *scratch, rq_error *error) {
    const char *content = rq_reply_content(&chat->engine->chat, text, scratch, error);
    return content && rq_conversation_add(chat->conversation, "assistant", content, error);
}

/* Ctrl-C ends only the answer while there is one, and the program at any other time. */
static bool answer_prompt(cli_chat *chat, rq_arena *scratch, rq_error *error) {
    cli_answer answer = {chat->engine->tokenizer, .starts_text = true,
                         .is_stopped = is_interrupted};
    interrupted = false;
    struct sigaction usual;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt, .sa_flags = SA_RESTART}, &usual);
    bool ok = cli_answer_generate(&answer, chat->sequence, &chat->request, error);
    sigaction(SIGINT, &usual, NULL);
    chat->request.seed++;
    if (interrupted && !rq_sequence_reply(chat->sequence).count)
        forget_question(chat);
    else if ((ok = ok && remember_answer(chat, answer.text, scratch, error)))
        report(chat, answer.rates.decode);
    free(answer.text);
    return ok;
}

/* The whole conversation is rendered anew, since a template may rewrite earlier turns. */
static bool take_turn(cli_chat *chat, const char *line, rq_arena *scratch, rq_error *error) {
    rq_tokens *prompt = &chat->request.prompt;
    if (!rq_conversation_add(chat->conversation, "user", line, error) ||
        !rq_engine_prompt(chat->engine, chat->conversation, scratch, prompt, error))
        return false;
    const size_t context = chat->engine->model->context;
    if (prompt->count <= context)
        return answer_prompt(chat, scratch, error);
    forget_question(chat);
    rq_warn(&chat->tool->observer,
            "the context of %zu is full, and that message would make it %zu tokens; " WAY_OUT,
            context, prompt->count);
    return true;
}

bool cli_chat_run(cli_chat *chat, rq_error *error) {
    const size_t opening = chat->conversation->count;
    cli_note(chat->tool, "Ctrl-C stops an answer, " WAY_OUT ", and /exit or Ctrl-D leaves.");
    bool ok = true;
    for (const char *line; ok && cli_editor_read(chat->editor, &line, error);) {
        if (!line || strcmp(line, "/exit") == 0)
            return true;
        rq_arena scratch = {0};
        if (strcmp(line, "/reset") == 0)
            rq_conversation_truncate(chat->conversation, opening);
        else if (*line)
            ok = take_turn(chat, line, &scratch, error);
        rq_arena_free(&scratch);
    }
    return false;
}
