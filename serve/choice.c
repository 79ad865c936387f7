#include "serve/choice.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

rq_choice rq_choice_of(const rq_api_request *request, size_t index) {
    rq_text_task *task = &request->tasks[index];
    rq_choice choice = {request, task, .taken = request->echoes ? 0 : task->request.prompt.count};
    if (request->endpoint == RQ_CHAT)
        choice.reader =
            rq_reply_reader_for(&request->service->syntax, request->tools, task->request.prompt);
    return choice;
}

void rq_choice_free(rq_choice *choice) {
    rq_reply_reader_free(&choice->reader);
    free(choice->text.data);
    free(choice->token_starts.data);
}

bool rq_choice_ends_at(const rq_choice *choice, size_t place) {
    const rq_request *request = &choice->task->request;
    for (size_t i = 0; place >= request->prompt.count && i < request->stops.count; i++)
        if (request->stops.ids[i] == rq_task_token(choice->task, place))
            return true;
    return false;
}

rq_string rq_choice_bytes(const rq_choice *choice, size_t place) {
    const rq_text_task *task = choice->task;
    if (place < task->hidden || rq_choice_ends_at(choice, place))
        return rq_string_of("");
    const size_t first =
        choice->request->endpoint == RQ_CHAT ? task->request.prompt.count : task->hidden;
    rq_string bytes;
    bytes.data = (place == first ? rq_first_token_bytes : rq_token_bytes)(
        choice->request->service->engine->tokenizer, rq_task_token(task, place), &bytes.size);
    return bytes;
}

static bool take_token(rq_choice *self, rq_error *error) {
    const size_t place = self->taken++, start = self->text.size;
    const rq_string bytes = rq_choice_bytes(self, place);
    if (!rq_text_append(&self->text, bytes.data, bytes.size, error) ||
        !rq_text_append(&self->token_starts, bytes.data, bytes.size, error))
        return false;
    memset(self->token_starts.data + start, false, bytes.size);
    self->token_starts.data[start] = (char)rq_is_added_token(
        self->request->service->engine->tokenizer, rq_task_token(self->task, place));
    if (place < self->task->request.prompt.count)
        self->echoed = self->text.size;
    return true;
}

/* Only a stop string that ends in the bytes from `fresh` on is new. */
static bool cut_at_stop(rq_choice *self, size_t fresh) {
    const rq_names *stops = &self->request->stops;
    char *const text = self->text.data, *first = NULL;
    for (size_t i = 0; i < stops->count; i++) {
        const size_t size = strlen(stops->names[i]);
        const size_t from =
            rq_max(rq_max(self->echoed, self->settled), fresh - rq_min(fresh, size));
        char *found = memmem(text + from, self->text.size - from, stops->names[i], size);
        if (found && (!first || found < first))
            first = found;
    }
    if (first) {
        *first = '\0';
        self->text.size = (size_t)(first - text);
    }
    return first;
}

static bool may_start_stop(const rq_choice *self, size_t at) {
    const rq_names *stops = &self->request->stops;
    const size_t size = self->text.size - at;
    for (size_t i = 0; at >= self->echoed && i < stops->count; i++)
        if (size < strlen(stops->names[i]) && !memcmp(self->text.data + at, stops->names[i], size))
            return true;
    return false;
}

static bool is_unfinished_character(const rq_choice *self, size_t at) {
    const unsigned char lead = (unsigned char)self->text.data[at];
    const size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : lead >= 0xC0 ? 2 : 1;
    return at + size > self->text.size;
}

/* As in requant-run, a zero and a byte that is no part of a character become question marks. */
static void settle(rq_choice *self, bool is_over) {
    char *const text = self->text.data;
    while (self->settled < self->text.size) {
        const size_t at = self->settled;
        if (!is_over && (may_start_stop(self, at) || is_unfinished_character(self, at)))
            return;
        size_t size = 1;
        const size_t valid = rq_utf8_valid_prefix(text + at, rq_min(self->text.size - at, 4));
        while (size < valid && (text[at + size] & 0xC0) == 0x80)
            size++;
        if (!valid || !text[at])
            text[at] = '?';
        self->settled += size;
    }
}

static void keep_first_call(cJSON *calls) {
    while (calls && calls->child->next)
        cJSON_DeleteItemFromArray(calls, 1);
}

bool rq_choice_advance(rq_choice *choice, rq_error *error) {
    rq_text_task *task = choice->task;
    const rq_end end = task->end;
    const size_t count = task->count, available = task->request.prompt.count + count;
    if (choice->finish_reason || (!count && end == RQ_NOT_ENDED))
        return true;
    if (!rq_text_append(&choice->text, "", 0, error))
        return false;

    bool is_stopped = false;
    while (!is_stopped && choice->taken < available) {
        const size_t fresh = choice->text.size;
        if (!take_token(choice, error))
            return false;
        is_stopped = cut_at_stop(choice, fresh);
    }
    const bool is_whole = is_stopped || end == RQ_ENDED_BY_TOKEN;
    const bool is_over = is_whole || end != RQ_NOT_ENDED;
    settle(choice, is_over);
    const rq_reply_text text = {choice->text.data, choice->token_starts.data, choice->settled,
                                is_whole  ? RQ_REPLY_WHOLE
                                : is_over ? RQ_REPLY_CUT
                                          : RQ_REPLY_GOES_ON};
    if (!rq_reply_read(&choice->reader, &text, error))
        return false;
    if (!choice->request->allows_many_calls)
        keep_first_call(choice->reader.calls);
    if (is_over) {
        task->is_dropped = true;
        choice->finish_reason = !is_whole ? "length" : choice->reader.calls ? "tool_calls" : "stop";
    }
    return true;
}
