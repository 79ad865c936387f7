#include "serve/exchange.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define MODEL_PATH "/v1/models/"

static const double watch_seconds = 0.1; /* between looks at whether the client is still there */

typedef struct rq_api_route {
    const char *method, *path;
    void (*respond)(rq_exchange *exchange, const char *path);
    rq_endpoint endpoint;
    bool is_public;
} rq_api_route;

static void refuse(rq_exchange *self, const rq_refusal *refusal) {
    self->status = refusal->status;
    rq_write_refusal(refusal, self->streams, &self->out, &(rq_error){0});
}

static void fail(rq_exchange *self, const rq_error *error) {
    refuse(self, &(rq_refusal){error->status == RQ_CANCELLED ? 503 : 500, .error = *error});
}

static void send_document(rq_exchange *self, rq_json_builder *json) {
    rq_error error;
    self->status = 200;
    if (!rq_write_document(json, false, &self->out, &error))
        fail(self, &error);
}

static void show_health(rq_exchange *self, const char *path) {
    (void)path;
    const rq_scheduler_load load = rq_scheduler_load_of(self->site->scheduler);
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "status", "ok");
    rq_json_add_uint(&json, json.root, "slots", load.slots);
    rq_json_add_uint(&json, json.root, "busy", load.busy);
    rq_json_add_uint(&json, json.root, "waiting", load.waiting);
    send_document(self, &json);
}

static void describe_model(rq_json_builder *json, cJSON *object, const rq_service *service) {
    rq_json_add_string(json, object, "id", service->name);
    rq_json_add_string(json, object, "object", "model");
    rq_json_add_uint(json, object, "created", (uint64_t)service->started);
    rq_json_add_string(json, object, "owned_by", "requant");
    rq_json_add_uint(json, object, "max_model_len", service->engine->model->context);
}

static void list_models(rq_exchange *self, const char *path) {
    (void)path;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "object", "list");
    cJSON *models = rq_json_add_array(&json, json.root, "data");
    describe_model(&json, rq_json_add_object(&json, models, NULL), self->site->service);
    send_document(self, &json);
}

static void show_model(rq_exchange *self, const char *path) {
    rq_refusal refusal;
    if (!rq_check_model_name(self->site->service, path + strlen(MODEL_PATH), &refusal)) {
        refuse(self, &refusal);
        return;
    }
    rq_json_builder json = rq_json_begin();
    describe_model(&json, json.root, self->site->service);
    send_document(self, &json);
}

static void withdraw(rq_exchange *self) {
    if (self->is_scheduled)
        rq_scheduler_withdraw(self->site->scheduler, &self->group);
    self->is_scheduled = false;
}

bool rq_exchange_continue(rq_exchange *exchange) {
    exchange->out.size = 0;
    while (exchange->is_scheduled && !exchange->out.size) {
        rq_await_news(&exchange->group, watch_seconds);
        rq_error error;
        if (rq_client_has_left(exchange->connection)) {
            withdraw(exchange);
        } else if (exchange->group.has_failed) {
            fail(exchange, &exchange->group.failure);
            withdraw(exchange);
        } else if (!rq_answer_advance(&exchange->answer, &exchange->out, &error)) {
            fail(exchange, &error);
            withdraw(exchange);
        } else if (exchange->answer.is_done) {
            exchange->status = 200;
            withdraw(exchange);
        }
    }
    return exchange->out.size;
}

static bool read_request(rq_exchange *self, rq_refusal *refusal) {
    const rq_string body = {self->body.size ? self->body.data : "", self->body.size};
    while (sem_wait(&self->site->readers) != 0)
        continue;
    const bool ok = rq_api_request_read(&self->request, self->site->service, self->route->endpoint,
                                        body, refusal);
    sem_post(&self->site->readers);
    free(self->body.data);
    self->body = (rq_growing_text){0};
    return ok;
}

static bool schedule(rq_exchange *self, rq_refusal *refusal) {
    rq_api_request *request = &self->request;
    *refusal = (rq_refusal){.status = 500};
    if (!rq_answer_open(&self->answer, request, &refusal->error))
        return false;
    self->group.tasks = request->tasks;
    self->group.count = request->task_count;
    self->group.wants_each_token = request->streams || request->stops.count;
    self->is_scheduled = rq_scheduler_submit(self->site->scheduler, &self->group);
    return self->is_scheduled ||
           rq_refuse(refusal, 429, "queue_full", "too many requests are waiting; try again soon");
}

static void complete(rq_exchange *self, const char *path) {
    (void)path;
    rq_refusal refusal;
    if (!read_request(self, &refusal) || !schedule(self, &refusal))
        refuse(self, &refusal);
    else if ((self->streams = self->request.streams))
        self->status = 200;
    else
        rq_exchange_continue(self);
}

static const rq_api_route routes[] = {
    {"GET", "/health", show_health, .is_public = true},
    {"GET", "/v1/models", .respond = list_models},
    {"GET", MODEL_PATH, .respond = show_model},
    {"POST", "/v1/completions", complete, .endpoint = RQ_COMPLETIONS},
    {"POST", "/v1/chat/completions", complete, .endpoint = RQ_CHAT},
};

/* A path that ends in a slash stands for all beneath it. */
static const rq_api_route *find_route(const char *path) {
    for (const rq_api_route *route = routes; route < routes + RQ_COUNT(routes); route++)
        if (rq_ends_with(route->path, "/") ? rq_starts_with(path, route->path)
                                           : strcmp(path, route->path) == 0)
            return route;
    return NULL;
}

static bool check_size(uint64_t size, rq_refusal *refusal) {
    return size <= RQ_MAX_BODY_BYTES ||
           rq_refuse(refusal, 413, "body_too_large", "a request's body is at most %d MiB",
                     RQ_MAX_BODY_BYTES >> 20);
}

static bool check_headers(const rq_exchange *self, const char *method, const rq_credentials *caller,
                          rq_refusal *refusal) {
    const rq_api_route *route = self->route;
    if (self->connection->is_surplus)
        return rq_refuse(refusal, 503, "too_many_connections",
                         "too many connections are open; try again soon");
    if (!rq_check_caller(caller, self->site->key, refusal))
        return false;
    if (!(route && route->is_public) && !rq_check_key(caller, self->site->key, refusal))
        return false;
    if (!route)
        return rq_refuse(refusal, 404, "unknown_url",
                         "this server has /v1/chat/completions, /v1/completions, /v1/models and "
                         "/health");
    return strcmp(method, route->method) == 0 ||
           rq_refuse(refusal, 405, NULL, "%s takes only %s", route->path, route->method);
}

void rq_exchange_begin(rq_exchange *exchange, const char *method, const char *path,
                       const rq_credentials *caller, uint64_t length) {
    rq_refusal refusal;
    exchange->route = find_route(path);
    if (!check_headers(exchange, method, caller, &refusal) || !check_size(length, &refusal))
        refuse(exchange, &refusal);
}

void rq_exchange_receive(rq_exchange *exchange, const char *bytes, size_t size) {
    rq_refusal refusal = {.status = 500};
    if (!exchange->status && (!check_size(exchange->body.size + size, &refusal) ||
                              !rq_text_append(&exchange->body, bytes, size, &refusal.error)))
        refuse(exchange, &refusal);
}

void rq_exchange_respond(rq_exchange *exchange, const char *path) {
    if (!exchange->status)
        exchange->route->respond(exchange, path);
}

void rq_exchange_end(rq_exchange *exchange) {
    withdraw(exchange);
    rq_answer_close(&exchange->answer);
    rq_api_request_free(&exchange->request);
    free(exchange->body.data);
    free(exchange->out.data);
}
