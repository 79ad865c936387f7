#include "text/chat/replies.h"

#include <string.h>

#include "base/arith.h"

/* The conversation is rendered again, a message at a time. */
struct replay {
    const rq_chat *chat;
    rq_conversation so_far;
    rq_tokens whole;
    size_t reached; /* the end of the last reply in `whole` */
    bool *is_prompt;
    size_t wanted; /* the tokens that it has room for */
};

static rq_tokens from(rq_tokens tokens, size_t first) {
    return (rq_tokens){tokens.ids + first, tokens.count - first};
}

static size_t count_shared(rq_tokens a, rq_tokens b) {
    size_t count = 0;
    while (count < a.count && count < b.count && a.ids[count] == b.ids[count])
        count++;
    return count;
}

static bool tokenize(const rq_chat *chat, const rq_conversation *conversation, rq_arena *arena,
                     rq_tokens *tokens, rq_error *error) {
    rq_string text;
    return rq_chat_render(chat, conversation, arena, &text, error) &&
           rq_tokenize_prompt(chat->controls.tokenizer, text.data, text.size, false, arena, tokens,
                              error);
}

static bool render(struct replay *replay, bool asks_for_reply, rq_arena *arena, rq_tokens *tokens,
                   rq_error *error) {
    cJSON *asks = cJSON_GetObjectItem(replay->so_far.variables, "add_generation_prompt");
    asks->type = asks_for_reply ? cJSON_True : cJSON_False;
    return tokenize(replay->chat, &replay->so_far, arena, tokens, error);
}

static bool add_message(struct replay *replay, cJSON *message, rq_error *error) {
    replay->so_far.count++;
    return cJSON_AddItemReferenceToArray(replay->so_far.messages, message) || rq_fail_memory(error);
}

static bool is_space(const struct replay *replay, int32_t id) {
    size_t size;
    const char *bytes = rq_token_bytes(replay->chat->controls.tokenizer, id, &size);
    return size && strspn(bytes, " \t\r\n") == size;
}

/* A template may put in a prompt what it drops once that is answered, such as the system prompt.
 * The reply then follows the rest of the prompt, whose first tokens may be split otherwise. */
static rq_tokens find_reply(rq_tokens prompt, rq_tokens answered) {
    enum { SEAM = 2 };
    const size_t shared = count_shared(prompt, answered);
    for (size_t end = rq_min(prompt.count, answered.count); end > shared; end--) {
        const size_t length = end - rq_min(shared + SEAM, end - 1);
        const rq_tokens rest = from(prompt, prompt.count - length);
        if (count_shared(rest, from(answered, end - length)) == length)
            return from(answered, end);
    }
    return from(answered, shared);
}

/* A template may drop from an earlier turn what it gives the last, such as the reasoning.
 * So this takes the longest part of the reply that the whole has, between where the
 * prompt departs from the whole and where the prompt ends. */
static void mark_reply(struct replay *replay, rq_tokens prompt, rq_tokens reply) {
    const rq_tokens whole = replay->whole;
    const size_t earliest = rq_max(count_shared(prompt, whole), replay->reached);
    size_t start = earliest, length = 0;
    for (size_t at = earliest; at <= rq_max(prompt.count, earliest) && at < whole.count; at++)
        for (size_t dropped = 0; dropped + length < reply.count; dropped++) {
            const size_t shared = count_shared(from(whole, at), from(reply, dropped));
            if (shared > length) {
                start = at;
                length = shared;
            }
        }
    replay->reached = start + length;
    for (size_t i = start; i < rq_min(start + length, replay->wanted); i++)
        replay->is_prompt[i] = false;
}

static bool add_reply(struct replay *replay, cJSON *message, rq_error *error) {
    rq_arena arena = {0};
    rq_tokens prompt, answered;
    const bool ok = render(replay, true, &arena, &prompt, error) &&
                    add_message(replay, message, error) &&
                    render(replay, false, &arena, &answered, error);
    if (ok) {
        rq_tokens reply = find_reply(prompt, answered);
        while (reply.count && is_space(replay, reply.ids[reply.count - 1]))
            reply.count--; /* what follows the closing token is the template's */
        mark_reply(replay, prompt, reply);
    }
    rq_arena_free(&arena);
    return ok;
}

/* A greeting that opens the conversation replies to nothing. */
static bool is_reply(const rq_conversation *conversation, const cJSON *message) {
    return message != conversation->messages->child &&
           rq_json_string_is(message, "role", "assistant");
}

bool rq_mark_prompts(const rq_chat *chat, const rq_conversation *conversation, size_t count,
                     bool *is_prompt, rq_error *error) {
    bool has_reply = false;
    for (const cJSON *message = conversation->messages->child; message; message = message->next)
        has_reply |= is_reply(conversation, message);
    memset(is_prompt, has_reply, count);

    rq_arena arena = {0};
    struct replay replay = {chat, .is_prompt = is_prompt, .wanted = count};
    cJSON *variables = replay.so_far.variables = cJSON_Duplicate(conversation->variables, true);
    cJSON_DeleteItemFromObjectCaseSensitive(variables, "messages");
    replay.so_far.messages = cJSON_AddArrayToObject(variables, "messages");
    bool ok = replay.so_far.messages ? tokenize(chat, conversation, &arena, &replay.whole, error)
                                     : rq_fail_memory(error);
    for (cJSON *message = conversation->messages->child; ok && message && replay.reached < count;
         message = message->next)
        ok = is_reply(conversation, message) ? add_reply(&replay, message, error)
                                             : add_message(&replay, message, error);
    rq_conversation_free(&replay.so_far);
    rq_arena_free(&arena);
    return ok;
}
