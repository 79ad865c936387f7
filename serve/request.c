#include "serve/request.h"

#include <string.h>

#include "base/text.h"
#include "serve/messages.h"
#include "text/json_string.h"

/* A step that fails with no status of its own has run out of memory. */
typedef struct reading {
    rq_api_request *request;
    rq_parameters parameters;
    rq_request common; /* to all its tasks */
    size_t logprobs;
    rq_arena scratch;
    rq_refusal *refusal;
} reading;

bool rq_check_model_name(const rq_service *service, const char *name, rq_refusal *refusal) {
    return strcmp(name, service->name) == 0 || strcmp(name, service->alias) == 0 ||
           rq_refuse(refusal, 404, "model_not_found", "this server has only the model \"%s\"",
                     service->name);
}

static bool check_model(const reading *self) {
    const cJSON *model = self->parameters.model;
    if (model && !cJSON_IsString(model))
        return rq_refuse_parameter(self->refusal, "model", "must be a string");
    return !model || rq_check_model_name(self->request->service, model->valuestring, self->refusal);
}

static bool read_stops(const reading *self) {
    rq_api_request *request = self->request;
    const cJSON *stop = self->parameters.stop;
    const bool is_list = cJSON_IsArray(stop);
    for (stop = is_list ? stop->child : stop; stop; stop = is_list ? stop->next : NULL) {
        const char *text = cJSON_GetStringValue(stop);
        if (!text || !*text || strlen(text) > RQ_MAX_STOP_BYTES || strstr(text, RQ_JSON_ZERO) ||
            request->stops.count == RQ_MAX_STOPS)
            return rq_refuse_parameter(self->refusal, "stop",
                                       "takes at most %d strings of 1 to %d bytes, with no zeros",
                                       RQ_MAX_STOPS, RQ_MAX_STOP_BYTES);
        if (!rq_names_add(&request->stops, &request->arena, text, &self->refusal->error))
            return false;
    }
    return true;
}

static bool read_sampling(reading *self) {
    const rq_service *service = self->request->service;
    rq_error error;
    if (!rq_engine_request(service->engine, &self->parameters.sampling, &self->common, &error))
        return rq_refuse(self->refusal, 400, NULL, "%s", error.message);
    if (self->request->endpoint == RQ_CHAT)
        self->common.stops = service->chat_stops;
    if (self->parameters.ignores_eos)
        self->common.stops.count = 0;
    return true;
}

static bool check_prompt(const reading *self, rq_tokens prompt) {
    const rq_model *model = self->request->service->engine->model;
    const char *parameter = self->request->endpoint == RQ_CHAT ? "messages" : "prompt";
    rq_error error;
    if (!prompt.count)
        return rq_refuse_parameter(self->refusal, parameter, "is empty");
    if (rq_model_accepts(model, prompt.ids, prompt.count, 0, &error))
        return true;
    rq_refuse_parameter(self->refusal, parameter, "%s", error.message);
    self->refusal->code = prompt.count > model->context ? "context_length_exceeded" : NULL;
    return false;
}

static bool add_task(reading *self, rq_tokens prompt, size_t hidden) {
    rq_api_request *request = self->request;
    const rq_parameters *parameters = &self->parameters;
    rq_text_task *task = &request->tasks[request->task_count];
    *task =
        (rq_text_task){self->common, .hidden = hidden, .alternatives = parameters->alternatives};
    task->request.prompt = prompt;
    task->request.seed += request->task_count++ % request->n;
    /* A full context still predicts one more token. */
    const size_t room = request->service->engine->model->context + 1 - prompt.count;
    task->request.max_tokens = rq_min(parameters->max_tokens, room);
    if (parameters->wants_logprobs) {
        task->first_scored = parameters->echoes ? 1 : prompt.count;
        self->logprobs += (prompt.count + task->request.max_tokens - task->first_scored) *
                          (1 + task->alternatives);
    }
    if (self->logprobs > RQ_MAX_LOGPROBS)
        return rq_refuse_parameter(self->refusal, "logprobs",
                                   "an answer holds at most %d; ask for fewer tokens or prompts",
                                   RQ_MAX_LOGPROBS);
    return rq_task_allocate(task, &request->arena, &self->refusal->error);
}

static bool add_prompt(reading *self, rq_tokens prompt, size_t hidden) {
    rq_api_request *request = self->request;
    if (!check_prompt(self, prompt))
        return false;
    int32_t *ids =
        rq_arena_alloc(&request->arena, prompt.count, sizeof *ids, &self->refusal->error);
    if (!ids)
        return false;
    prompt.ids = memcpy(ids, prompt.ids, prompt.count * sizeof *ids);
    for (size_t i = 0; i < request->n; i++)
        if (!add_task(self, prompt, hidden))
            return false;
    return true;
}

static bool add_text(reading *self, char *json_string) {
    const rq_tokenizer *tokenizer = self->request->service->engine->tokenizer;
    const rq_string text = rq_json_restore_zeros(json_string);
    rq_tokens prompt;
    if (!rq_tokenize(tokenizer, text.data, text.size, true, &self->scratch, &prompt,
                     &self->refusal->error))
        return false;
    size_t size;
    const bool has_added_start =
        prompt.count && prompt.ids[0] == rq_tokenizer_bos(tokenizer) &&
        !rq_string_starts_with(text, rq_token_bytes(tokenizer, prompt.ids[0], &size));
    return add_prompt(self, prompt, has_added_start);
}

static bool refuse_prompt(const reading *self) {
    return rq_refuse_parameter(self->refusal, "prompt",
                               "must be a string, a list of token ids, or a list of either");
}

static bool add_ids(reading *self, const cJSON *list) {
    rq_tokens prompt = {.ids = rq_arena_alloc(&self->scratch, (size_t)cJSON_GetArraySize(list),
                                              sizeof(int32_t), &self->refusal->error)};
    if (!prompt.ids)
        return false;
    for (const cJSON *item = list->child; item; item = item->next) {
        uint64_t id;
        if (!rq_whole_number(item, INT32_MAX, &id))
            return refuse_prompt(self);
        prompt.ids[prompt.count++] = (int32_t)id;
    }
    return add_prompt(self, prompt, 0);
}

static bool allocate_tasks(const reading *self, size_t prompts) {
    rq_api_request *request = self->request;
    if (prompts * request->n > RQ_MAX_CHOICES)
        return rq_refuse_parameter(self->refusal, "prompt",
                                   "the number of prompts times n is at most %d", RQ_MAX_CHOICES);
    request->tasks = rq_arena_alloc(&request->arena, prompts * request->n, sizeof(rq_text_task),
                                    &self->refusal->error);
    return request->tasks;
}

static bool read_prompts(reading *self) {
    const cJSON *prompt = self->parameters.prompt;
    if (!prompt)
        return refuse_prompt(self);
    const bool is_batch = cJSON_IsArray(prompt) && prompt->child && !cJSON_IsRaw(prompt->child);
    if (!allocate_tasks(self, is_batch ? (size_t)cJSON_GetArraySize(prompt) : 1))
        return false;
    for (prompt = is_batch ? prompt->child : prompt; prompt;
         prompt = is_batch ? prompt->next : NULL)
        if (!(cJSON_IsString(prompt)  ? add_text(self, prompt->valuestring)
              : cJSON_IsArray(prompt) ? add_ids(self, prompt)
                                      : refuse_prompt(self)))
            return false;
    return true;
}

static bool read_messages(reading *self) {
    rq_api_request *request = self->request;
    rq_chat_prompt prompt;
    if (!rq_prompt_for_messages(&prompt, request->service, &self->parameters, &self->scratch,
                                self->refusal))
        return false;
    request->tools = prompt.tools;
    request->earlier_calls = prompt.earlier_calls;
    return allocate_tasks(self, 1) && add_prompt(self, prompt.tokens, 0);
}

static bool read_body(reading *self, const cJSON *body) {
    rq_api_request *request = self->request;
    const rq_parameters *parameters = &self->parameters;
    if (!rq_parameters_read(&self->parameters, request->service, request->endpoint, body,
                            self->refusal))
        return false;
    request->n = parameters->n;
    request->streams = parameters->streams;
    request->streams_usage = parameters->streams_usage;
    request->echoes = parameters->echoes;
    request->allows_many_calls = parameters->allows_many_calls;
    if (!check_model(self) || !read_stops(self) || !read_sampling(self))
        return false;
    return request->endpoint == RQ_CHAT ? read_messages(self) : read_prompts(self);
}

bool rq_api_request_read(rq_api_request *request, const rq_service *service, rq_endpoint endpoint,
                         rq_string body, rq_refusal *refusal) {
    static const char name[] = "the request's body";
    *request = (rq_api_request){.service = service, .endpoint = endpoint};
    *refusal = (rq_refusal){.status = 400};
    cJSON *json = rq_check_utf8(body, name, &refusal->error)
                      ? rq_json_parse_verbatim(body.data, body.size, name, &refusal->error)
                      : NULL;
    if (!json)
        return false;
    refusal->status = 500;
    reading self = {request, .refusal = refusal};
    const bool ok = read_body(&self, json);
    rq_arena_free(&self.scratch);
    cJSON_Delete(json);
    return ok;
}

void rq_api_request_free(rq_api_request *request) {
    cJSON_Delete(request->tools);
    rq_arena_free(&request->arena);
}
