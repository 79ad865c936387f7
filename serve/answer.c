#include "serve/answer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

#include "text/json_string.h"

/* Some templates refuse any other length of a call's id, and anything but letters and digits. */
enum { CALL_ID_LENGTH = 9, ANSWER_ID_LENGTH = 24 };

static bool append(rq_growing_text *out, const char *text, rq_error *error) {
    return rq_text_append(out, text, strlen(text), error);
}

bool rq_write_document(rq_json_builder *json, bool as_event, rq_growing_text *out,
                       rq_error *error) {
    rq_arena arena = {0};
    const char *text = rq_json_finish(json, false, &arena, error);
    const bool ok = text && append(out, as_event ? "data: " : "", error) &&
                    append(out, text, error) && append(out, as_event ? "\n\n" : "\n", error);
    rq_arena_free(&arena);
    return ok;
}

bool rq_write_refusal(const rq_refusal *refusal, bool as_event, rq_growing_text *out,
                      rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *object = rq_json_add_object(&json, json.root, "error");
    rq_json_add_string(&json, object, "message", refusal->error.message);
    rq_json_add_string(&json, object, "type",
                       refusal->status < 500 ? "invalid_request_error" : "server_error");
    rq_json_add_string(&json, object, "param", *refusal->parameter ? refusal->parameter : NULL);
    rq_json_add_string(&json, object, "code", refusal->code);
    return rq_write_document(&json, as_event, out, error);
}

static void draw_id(rq_answer *self, char *id, size_t length) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    for (size_t i = 0; i < length; i++)
        id[i] = letters[rq_random_bits(&self->random) % strlen(letters)];
    id[length] = '\0';
}

static bool is_chat(const rq_answer *self) {
    return self->request->endpoint == RQ_CHAT;
}

bool rq_answer_open(rq_answer *answer, rq_api_request *request, rq_error *error) {
    const size_t count = request->task_count;
    *answer = (rq_answer){request, .created = time(NULL)};
    if (getrandom(&answer->random, sizeof answer->random, 0) < 0)
        return rq_fail(error, "cannot draw an id");
    draw_id(answer, stpcpy(answer->id, is_chat(answer) ? "chatcmpl-" : "cmpl-"), ANSWER_ID_LENGTH);
    if (!(answer->written = rq_arena_alloc(&request->arena, count, sizeof(rq_written), error)) ||
        !(answer->choices = rq_arena_alloc(&request->arena, count, sizeof(rq_choice), error)))
        return false;
    for (size_t i = 0; i < count; i++) {
        answer->choices[i] = rq_choice_of(request, i);
        answer->written[i].logprobs.token = answer->choices[i].taken;
    }
    return true;
}

void rq_answer_close(rq_answer *answer) {
    for (size_t i = 0; answer->choices && i < answer->request->task_count; i++)
        rq_choice_free(&answer->choices[i]);
}

static void add_arguments(rq_json_builder *json, cJSON *function, const cJSON *arguments) {
    char *printed = cJSON_PrintUnformatted(arguments);
    rq_growing_text text = {0};
    rq_error ignored;
    bool ok = printed;
    const char *rest = printed;
    for (const char *zero; ok && (zero = strstr(rest, RQ_JSON_ZERO));
         rest = zero + strlen(RQ_JSON_ZERO))
        ok = rq_text_append(&text, rest, (size_t)(zero - rest), &ignored) &&
             append(&text, "\\u0000", &ignored);
    json->failed |= !ok || !append(&text, rest, &ignored);
    rq_json_add_string(json, function, "arguments", text.data);
    free(text.data);
    cJSON_free(printed);
}

static void add_call(rq_answer *self, rq_json_builder *json, cJSON *object, const cJSON *call,
                     size_t index) {
    const rq_api_request *request = self->request;
    const char *name = rq_json_string(call, "name");
    char id[256];
    if (request->service->syntax.calls->numbers_calls)
        snprintf(id, sizeof id, "functions.%.200s:%zu", name, request->earlier_calls + index);
    else
        draw_id(self, id, CALL_ID_LENGTH);
    if (request->streams)
        rq_json_add_uint(json, object, "index", index);
    rq_json_add_string(json, object, "id", id);
    rq_json_add_string(json, object, "type", "function");
    cJSON *function = rq_json_add_object(json, object, "function");
    rq_json_add_string(json, function, "name", name);
    add_arguments(json, function, rq_json_get(call, "arguments"));
}

static const char *take_unwritten(const rq_growing_text *text, size_t *written) {
    const char *rest = text->size > *written ? text->data + *written : "";
    *written = text->size;
    return rest;
}

static void add_message(rq_answer *self, rq_json_builder *json, size_t index) {
    const rq_reply_reader *reader = &self->choices[index].reader;
    rq_written *written = &self->written[index];
    cJSON *message =
        rq_json_add_object(json, json->root, self->request->streams ? "delta" : "message");
    const char *content = take_unwritten(&reader->content, &written->content);
    const char *reasoning = take_unwritten(&reader->reasoning, &written->reasoning);
    if (!written->has_begun)
        rq_json_add_string(json, message, "role", "assistant");
    if (*content || !written->has_begun)
        rq_json_add_string(json, message, "content", *content || !reader->calls ? content : NULL);
    if (*reasoning)
        rq_json_add_string(json, message, "reasoning_content", reasoning);
    if (!reader->calls)
        return;
    cJSON *calls = rq_json_add_array(json, message, "tool_calls");
    size_t count = 0;
    for (const cJSON *call = reader->calls->child; call; call = call->next)
        add_call(self, json, rq_json_add_object(json, calls, NULL), call, count++);
}

/* All of it that is not yet written. */
static void add_choice(rq_answer *self, rq_json_builder *document, cJSON *choices, size_t index) {
    const rq_choice *choice = &self->choices[index];
    rq_written *written = &self->written[index];
    rq_json_builder json = rq_json_begin();
    rq_json_add_uint(&json, json.root, "index", index);
    if (is_chat(self))
        add_message(self, &json, index);
    else
        rq_json_add_string(&json, json.root, "text",
                           take_unwritten(&choice->reader.content, &written->content));
    rq_add_logprobs(&json, json.root, choice, &written->logprobs);
    rq_json_add_string(&json, json.root, "finish_reason", choice->finish_reason);
    rq_json_add_printed(document, choices, NULL, &json);
    written->has_begun = true;
    written->has_ended = choice->finish_reason;
}

/* A prompt counts once, however many choices it has. */
static void add_usage(const rq_answer *self, rq_json_builder *json) {
    const rq_api_request *request = self->request;
    size_t prompt = 0, cached = 0, completion = 0;
    for (size_t i = 0; i < request->task_count; i++) {
        const rq_text_task *task = &request->tasks[i];
        prompt += i % request->n ? 0 : task->request.prompt.count;
        cached += i % request->n ? 0 : task->reused;
        completion += self->choices[i].taken - task->request.prompt.count;
    }
    cJSON *usage = rq_json_add_object(json, json->root, "usage");
    rq_json_add_uint(json, usage, "prompt_tokens", prompt);
    rq_json_add_uint(json, usage, "completion_tokens", completion);
    rq_json_add_uint(json, usage, "total_tokens", prompt + completion);
    rq_json_add_uint(json, rq_json_add_object(json, usage, "prompt_tokens_details"),
                     "cached_tokens", cached);
}

/* A document with the choices from `first` to before `end`. */
static bool write_choices(rq_answer *self, size_t first, size_t end, bool has_usage,
                          rq_growing_text *out, rq_error *error) {
    const bool streams = self->request->streams;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "id", self->id);
    rq_json_add_string(&json, json.root, "object",
                       !is_chat(self) ? "text_completion"
                       : streams      ? "chat.completion.chunk"
                                      : "chat.completion");
    rq_json_add_uint(&json, json.root, "created", (uint64_t)self->created);
    rq_json_add_string(&json, json.root, "model", self->request->service->name);
    cJSON *choices = rq_json_add_array(&json, json.root, "choices");
    for (size_t i = first; i < end; i++)
        add_choice(self, &json, choices, i);
    if (has_usage)
        add_usage(self, &json);
    return rq_write_document(&json, streams, out, error);
}

static bool has_news(const rq_choice *choice, const rq_written *written) {
    return !written->has_ended &&
           (choice->finish_reason || choice->reader.content.size > written->content ||
            choice->reader.reasoning.size > written->reasoning ||
            (choice->task->scores && choice->taken > written->logprobs.token));
}

bool rq_answer_advance(rq_answer *answer, rq_growing_text *out, rq_error *error) {
    const rq_api_request *request = answer->request;
    answer->is_done = true;
    for (size_t i = 0; i < request->task_count; i++) {
        rq_choice *choice = &answer->choices[i];
        if (!rq_choice_advance(choice, error))
            return false;
        if (request->streams && has_news(choice, &answer->written[i]) &&
            !write_choices(answer, i, i + 1, false, out, error))
            return false;
        answer->is_done &= choice->finish_reason != NULL;
    }
    if (!answer->is_done)
        return true;
    if (!request->streams)
        return write_choices(answer, 0, request->task_count, true, out, error);
    return (!request->streams_usage || write_choices(answer, 0, 0, true, out, error)) &&
           append(out, "data: [DONE]\n\n", error);
}
