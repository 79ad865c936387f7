#include "text/reply/reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "text/reply/calls.h"

bool rq_text_append(rq_growing_text *text, const char *bytes, size_t size, rq_error *error) {
    if (text->size + size >= text->capacity) {
        const size_t capacity = rq_max(2 * text->capacity, text->size + size + 1);
        char *larger = realloc(text->data, capacity);
        if (!larger)
            return rq_fail_memory(error);
        *text = (rq_growing_text){larger, text->size, capacity};
    }
    memcpy(text->data + text->size, bytes, size);
    text->data[text->size += size] = '\0';
    return true;
}

static void add_marker(rq_reply_reader *self, const rq_tokenizer *tokenizer, rq_marker marker) {
    if (!marker.text)
        return;
    marker.is_token = rq_leading_token(tokenizer, marker.text) >= 0;
    self->markers[self->marker_count++] = marker;
}

rq_reply_reader rq_reply_reader_for(const rq_reply_syntax *syntax, const cJSON *tools,
                                    rq_tokens prompt) {
    const rq_tokenizer *tokenizer = syntax->tokenizer;
    const rq_reasoning_syntax *reasoning = syntax->reasoning;
    rq_reply_reader self = {
        .tokenizer = tokenizer, .call_syntax = tools ? syntax->calls : NULL, .tools = tools};
    self.is_reasoning = self.follows_marker = rq_prompt_opens_reasoning(syntax, prompt);
    if (reasoning) {
        add_marker(&self, tokenizer, (rq_marker){reasoning->opener, .role = RQ_OPENS_REASONING});
        add_marker(&self, tokenizer, (rq_marker){reasoning->closer, .role = RQ_CLOSES_REASONING});
    }
    for (size_t i = 0; reasoning && i < RQ_MAX_FRAMES; i++)
        add_marker(&self, tokenizer, (rq_marker){reasoning->frames[i], .role = RQ_FRAMES_CONTENT});
    for (size_t i = 0; self.call_syntax && i < RQ_MAX_CALL_FORMS; i++)
        add_marker(&self, tokenizer,
                   (rq_marker){self.call_syntax->forms[i].opener, .role = RQ_OPENS_CALLS});
    return self;
}

void rq_reply_reader_free(rq_reply_reader *reader) {
    free(reader->content.data);
    free(reader->reasoning.data);
    cJSON_Delete(reader->calls);
}

typedef enum finding { NOTHING, TAKEN, UNSURE } finding;

static bool is_expected(const rq_reply_reader *self, const rq_marker *marker) {
    if (self->is_reasoning != (marker->role == RQ_CLOSES_REASONING))
        return false;
    return marker->role != RQ_OPENS_REASONING || marker->is_token || !self->content.size;
}

static void keep_calls(rq_reply_reader *self, cJSON *calls, size_t end) {
    self->at = end;
    if (!self->calls) {
        self->calls = calls;
        return;
    }
    while (calls->child)
        cJSON_AddItemToArray(self->calls, cJSON_DetachItemViaPointer(calls, calls->child));
    cJSON_Delete(calls);
}

static rq_cursor cursor_at(const rq_reply_reader *self, const rq_reply_text *text, size_t at) {
    return (rq_cursor){text->data + at, 0, text->data, text->token_starts, self->tokenizer};
}

static finding take_calls(rq_reply_reader *self, const rq_reply_text *text, const char *opener) {
    const rq_call_form *forms = self->call_syntax->forms;
    for (const rq_call_form *form = forms; form < forms + RQ_MAX_CALL_FORMS; form++) {
        if (!form->opener || strcmp(form->opener, opener) != 0)
            continue;
        rq_cursor cursor = cursor_at(self, text, self->at + strlen(opener));
        cJSON *calls = rq_take_calls(&cursor, form, self->tools, text->state == RQ_REPLY_WHOLE);
        if (calls) {
            keep_calls(self, calls, (size_t)(cursor.at - text->data));
            return TAKEN;
        }
    }
    return NOTHING;
}

/* With no marker to go by, they have to be the whole reply, and to name tools that were offered. */
static finding take_bare_calls(rq_reply_reader *self, const rq_reply_text *text) {
    if (!self->call_syntax || !self->call_syntax->may_be_bare || self->is_reasoning ||
        self->content.size || !strchr("{[", text->data[self->at]))
        return NOTHING;
    if (text->state == RQ_REPLY_GOES_ON)
        return UNSURE;
    rq_cursor cursor = cursor_at(self, text, self->at);
    cJSON *calls = rq_take_calls(&cursor, &(rq_call_form){"", "%c", ""}, self->tools, true), *call;
    rq_skip_spaces(&cursor);
    bool ok = calls && !*cursor.at;
    cJSON_ArrayForEach(call, calls) {
        ok = ok && rq_find_tool(self->tools, rq_json_string(call, "name"));
    }
    if (ok)
        keep_calls(self, calls, text->size);
    else
        cJSON_Delete(calls);
    return ok ? TAKEN : NOTHING;
}

static finding take_marker(rq_reply_reader *self, const rq_reply_text *text,
                           const rq_marker *marker) {
    const size_t size = strlen(marker->text), left = text->size - self->at;
    if (!is_expected(self, marker) || (marker->is_token && !text->token_starts[self->at]) ||
        memcmp(text->data + self->at, marker->text, rq_min(size, left)) != 0)
        return NOTHING;
    if (text->state == RQ_REPLY_GOES_ON && (left < size || marker->role == RQ_OPENS_CALLS))
        return UNSURE;
    if (left < size)
        return NOTHING;
    if (marker->role == RQ_OPENS_CALLS)
        return take_calls(self, text, marker->text);
    self->is_reasoning = marker->role == RQ_OPENS_REASONING;
    self->at += size;
    return TAKEN;
}

static finding take_structure(rq_reply_reader *self, const rq_reply_text *text) {
    finding found = NOTHING;
    for (size_t i = 0; found == NOTHING && i < self->marker_count; i++)
        found = take_marker(self, text, &self->markers[i]);
    return found == NOTHING ? take_bare_calls(self, text) : found;
}

/* The next `count` bytes, and the spaces that waited for them, unless those would open a part. */
static bool take_text(rq_reply_reader *self, const rq_reply_text *text, size_t count,
                      rq_error *error) {
    rq_growing_text *part = self->is_reasoning ? &self->reasoning : &self->content;
    const size_t spaces = self->follows_marker && (!part->size || !count) ? 0 : self->spaces;
    const char *start = text->data + self->at - spaces;
    self->at += count;
    self->spaces = 0;
    self->follows_marker = false;
    return rq_text_append(part, start, spaces + count, error);
}

bool rq_reply_read(rq_reply_reader *reader, const rq_reply_text *text, rq_error *error) {
    if (!reader->marker_count)
        return take_text(reader, text, text->size - reader->at, error);
    while (reader->at < text->size) {
        if (isspace((unsigned char)text->data[reader->at])) {
            reader->spaces++;
            reader->at++;
            continue;
        }
        const finding found = take_structure(reader, text);
        if (found == UNSURE)
            return true;
        if (found == TAKEN) {
            reader->spaces = 0;
            reader->follows_marker = true;
        } else if (!take_text(reader, text, 1, error)) {
            return false;
        }
    }
    return text->state == RQ_REPLY_GOES_ON || take_text(reader, text, 0, error);
}
