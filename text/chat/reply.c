#include "text/chat/reply.h"

#include <string.h>

#include "base/text.h"

#define QUESTION "{\"role\": \"user\", \"content\": \"RqFirstRq\"}"
#define ANSWER "RqReplyRq"

static const char *render(const rq_chat *chat, const char *json, rq_arena *arena) {
    rq_conversation conversation;
    rq_string text;
    rq_error ignored;
    const bool ok = rq_conversation_parse(&conversation, rq_string_of(json), "", &ignored) &&
                    rq_chat_render(chat, &conversation, arena, &text, &ignored);
    rq_conversation_free(&conversation);
    return ok ? text.data : "";
}

/* What the template puts between its request for an answer and that answer's content. */
static const char *find_opening(const rq_chat *chat, rq_arena *arena, rq_error *error) {
    const char *asked = render(chat, "[" QUESTION "]", arena);
    const char *answered = render(
        chat, "[" QUESTION ", {\"role\": \"assistant\", \"content\": \"" ANSWER "\"}]", arena);
    if (!*asked || !rq_starts_with(answered, asked))
        return "";
    const char *start = answered + strlen(asked), *end = strstr(start, ANSWER);
    return end ? rq_arena_printf(arena, error, "%.*s", (int)(end - start), start) : "";
}

const char *rq_reply_content(const rq_chat *chat, const char *reply, rq_arena *arena,
                             rq_error *error) {
    const char *opening = find_opening(chat, arena, error);
    const char *as_text =
        opening ? rq_escape_controls(&chat->controls, RQ_FROM_ANSWER, opening, arena, error) : NULL;
    if (!as_text)
        return NULL;
    const char *found = strcmp(as_text, opening) != 0 ? strstr(reply, opening) : NULL;
    return found ? found + strlen(opening) : reply;
}
