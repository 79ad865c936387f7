/* The server without HTTP and weights. `request.json` goes to both endpoints, and the model says
 * `reply`, in the syntax of a template that has `signs`. */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "serve/answer.h"
#include "tests/fuzz/target.h"

enum { MAX_TASKS = 4 };

static const rq_engine *engine_in(const char *directory) {
    static rq_engine engine;
    static rq_checkpoint *checkpoint;
    rq_error error;
    require(checkpoint || ((checkpoint = rq_checkpoint_open(directory, &error)) &&
                           rq_engine_open(&engine, checkpoint, &(rq_load_choices){0}, &error)),
            "the model does not open");
    return &engine;
}

static rq_string file_in(const char *directory, const char *name, rq_arena *arena) {
    rq_error error;
    rq_string text = {0};
    const char *path = rq_path_join(arena, directory, name, &error);
    require(path && (text.data = rq_read_whole(arena, path, SIZE_MAX / 4, &text.size, &error)),
            "a file does not open");
    return text;
}

static void require_json(const char *text, size_t size) {
    cJSON *json = rq_json_parse(text, size, "", &(rq_error){0});
    require(json && rq_utf8_valid_prefix(text, size) == size, "an answer is not JSON in UTF-8");
    cJSON_Delete(json);
}

static void say(rq_text_task *task, rq_tokens reply, size_t count) {
    const size_t length = rq_min(reply.count, task->request.max_tokens);
    task->count = rq_min(count, length);
    memcpy(task->reply, reply.ids, task->count * sizeof *reply.ids);
    if (task->count == length)
        task->end = length < reply.count ? RQ_ENDED_BY_LENGTH : RQ_ENDED_BY_TOKEN;
}

static void answer_with(rq_answer *answer, rq_api_request *request, rq_tokens reply, size_t pace) {
    rq_error error;
    rq_growing_text out = {0};
    require(rq_answer_open(answer, request, &error), "no memory");
    for (size_t i = 0; i < request->task_count; i++)
        request->tasks[i].end = RQ_NOT_ENDED;
    for (size_t count = pace; !answer->is_done; count += pace) {
        for (size_t i = 0; i < request->task_count; i++)
            say(&request->tasks[i], reply, count);
        require(rq_answer_advance(answer, &out, &error), "no memory");
    }
    if (!request->streams)
        require_json(out.data, out.size);
    free(out.data);
}

static bool are_equal(const rq_growing_text *a, const rq_growing_text *b) {
    return a->size == b->size && (!a->size || memcmp(a->data, b->data, a->size) == 0);
}

static void compare_paces(rq_api_request *request, rq_tokens reply) {
    rq_answer slow, sudden;
    answer_with(&slow, request, reply, 1);
    answer_with(&sudden, request, reply, reply.count);
    const rq_reply_reader *a = &slow.choices->reader, *b = &sudden.choices->reader;
    require(are_equal(&a->content, &b->content) && are_equal(&a->reasoning, &b->reasoning) &&
                cJSON_GetArraySize(a->calls) == cJSON_GetArraySize(b->calls),
            "an answer depends on how its tokens arrive");
    rq_answer_close(&slow);
    rq_answer_close(&sudden);
}

static void use_endpoint(const rq_service *service, rq_endpoint endpoint, rq_string body,
                         rq_tokens reply) {
    rq_api_request request;
    rq_refusal refusal;
    if (!rq_api_request_read(&request, service, endpoint, body, &refusal)) {
        rq_growing_text out = {0};
        require(refusal.status / 100 == 4 && *refusal.error.message, "a refusal blames the server");
        require(rq_write_refusal(&refusal, false, &out, &(rq_error){0}), "no memory");
        require_json(out.data, out.size);
        free(out.data);
    } else if (request.task_count <= MAX_TASKS) {
        compare_paces(&request, reply);
    }
    rq_api_request_free(&request);
}

void use_request(const char *directory, rq_arena *arena) {
    rq_error error;
    rq_service service = {engine_in(directory), "m", .alias = "m"};
    rq_unseeded_sampling_options(&(rq_options){0}, &service.sampling);
    require(rq_service_prepare(&service, arena, &error), "the model cannot be served");
    rq_chat chat = service.engine->chat;
    rq_named_template signs = {.source = file_in(directory, "signs", arena).data};
    chat.templates = (rq_chat_templates){&signs, 1};
    service.syntax = rq_find_reply_syntax(&chat);

    const rq_string said = file_in(directory, "reply", arena);
    rq_tokens reply;
    if (!rq_tokenize(service.engine->tokenizer, said.data, said.size, false, arena, &reply, &error))
        return;
    const rq_string body = file_in(directory, "request.json", arena);
    use_endpoint(&service, RQ_COMPLETIONS, body, reply);
    use_endpoint(&service, RQ_CHAT, body, reply);
}
