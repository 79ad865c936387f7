#include "convert/evidence/framing.h"

#include <errno.h>
#include <string.h>

#include "base/arith.h"
#include "text/chat/form.h"

enum { WINDOWS_APART = 3, MESSAGES = 4 };

struct frame {
    const rq_tokenizer *tokenizer;
    size_t window;
    rq_tokens before[MESSAGES]; /* each message; without tokens where there is no frame */
    size_t size;                /* of them all */
};

/* A system prompt with today's date would give other bytes tomorrow, and a long one would crowd out
 * the text. A window then opens as a later turn does. */
static bool tokenize_form(struct frame *frame, const rq_chat_form *form, rq_arena *arena,
                          rq_error *error) {
    const char *const pieces[MESSAGES] = {form->opening, form->reply, form->next, form->reply};
    for (size_t i = 0; i < MESSAGES; i++)
        if (!rq_tokenize_prompt(frame->tokenizer, pieces[i], strlen(pieces[i]), false, arena,
                                &frame->before[i], error))
            return false;
    if (form->is_dated || frame->before[0].count > frame->window / MESSAGES)
        frame->before[0] = frame->before[2];
    for (size_t i = 0; i < MESSAGES; i++)
        frame->size += frame->before[i].count;
    return true;
}

static bool find_frame(struct frame *frame, const rq_side_source *files, rq_arena *arena,
                       rq_error *error) {
    rq_chat chat;
    rq_chat_form form = {0};
    rq_error why_not;
    errno = 0;
    const bool ok = rq_chat_open(&chat, files, frame->tokenizer, &why_not)
                        ? rq_find_chat_form(&form, &chat, &why_not, arena, error)
                        : errno != ENOMEM || rq_fail_memory(error);
    rq_chat_close(&chat);
    return ok && (!form.opening || tokenize_form(frame, &form, arena, error));
}

static bool holds(rq_tokens text, rq_tokens piece) {
    for (size_t at = 0; piece.count && at + piece.count <= text.count; at++)
        if (memcmp(text.ids + at, piece.ids, piece.count * sizeof *piece.ids) == 0)
            return true;
    return false;
}

static bool has_conversation(const struct frame *frame, const rq_tokens *texts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (holds(texts[i], frame->before[0]) || holds(texts[i], frame->before[1]))
            return true;
    return false;
}

/* Up to the last line or sentence that ends in the latter half, if one does. */
static size_t message_length(const struct frame *frame, const int32_t *ids, size_t most) {
    for (size_t length = most; length > most / 2; length--) {
        size_t size;
        const char *bytes = rq_token_bytes(frame->tokenizer, ids[length - 1], &size);
        if (size && strchr("\n.?!", bytes[size - 1]))
            return length;
    }
    return most;
}

static void frame_window(const struct frame *frame, int32_t *ids) {
    size_t at = 0, left = frame->window - frame->size;
    if (ids[0] == rq_tokenizer_bos(frame->tokenizer)) /* it has no place within a message */
        memmove(ids, ids + 1, left * sizeof *ids);
    for (size_t i = 0; i < MESSAGES; i++) {
        const rq_tokens piece = frame->before[i];
        memmove(ids + at + piece.count, ids + at, left * sizeof *ids);
        for (size_t k = 0; k < piece.count; k++)
            ids[at++] = piece.ids[k];
        const size_t length = message_length(frame, ids + at, left / (MESSAGES - i));
        at += length;
        left -= length;
    }
}

bool rq_frame_as_chat(const rq_tokens *texts, size_t count, size_t window,
                      const rq_side_source *files, const rq_tokenizer *tokenizer, rq_error *error) {
    rq_arena arena = {0};
    struct frame frame = {tokenizer, window, .size = 0};
    const bool ok = find_frame(&frame, files, &arena, error);
    const bool is_wanted =
        ok && frame.size && frame.size <= window / 2 && !has_conversation(&frame, texts, count);
    for (const rq_tokens *text = texts; is_wanted && text < texts + count; text++)
        for (size_t i = 1; i < text->count / window; i += WINDOWS_APART)
            frame_window(&frame, text->ids + i * window);
    rq_arena_free(&arena);
    return ok;
}
