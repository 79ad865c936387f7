/* A request for completions, read from its body and ready for the scheduler. */
#pragma once

#include "serve/parameters.h"
#include "serve/task.h"

typedef struct rq_api_request {
    rq_arena arena;
    const rq_service *service;
    rq_endpoint endpoint;
    rq_text_task *tasks; /* `n` for each prompt in turn */
    size_t task_count;
    size_t n;
    rq_names stops;
    cJSON *tools; /* NULL, or those that the model may call */
    size_t earlier_calls;
    bool streams, streams_usage, echoes, allows_many_calls;
} rq_api_request;

/* It keeps nothing of `body`. Free it even after a failure. */
bool rq_api_request_read(rq_api_request *request, const rq_service *service, rq_endpoint endpoint,
                         rq_string body, rq_refusal *refusal);
/* Takes one that is zeroed. */
void rq_api_request_free(rq_api_request *request);

bool rq_check_model_name(const rq_service *service, const char *name, rq_refusal *refusal);
