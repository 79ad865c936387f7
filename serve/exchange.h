/* One request and its response, from the headers to the last byte, whatever carries them. */
#pragma once

#include "serve/access.h"
#include "serve/answer.h"
#include "serve/connections.h"
#include "serve/scheduler.h"

/* What all exchanges share. */
typedef struct rq_site {
    const rq_service *service;
    const char *key; /* or NULL */
    rq_scheduler *scheduler;
    sem_t readers; /* parsed JSON takes many times its bytes, so few bodies are read at once */
} rq_site;

/* It starts zeroed but for the first two. */
typedef struct rq_exchange {
    rq_site *site;
    rq_connection *connection;

    unsigned status;     /* 0 until it is known */
    bool streams;        /* `out` then has more to come, until rq_exchange_continue is false */
    rq_growing_text out; /* the response's body */

    const struct rq_api_route *route;
    rq_growing_text body;
    rq_api_request request;
    rq_answer answer;
    rq_task_group group;
    bool is_scheduled;
} rq_exchange;

/* From the headers. It sets a status if the request is refused already. */
void rq_exchange_begin(rq_exchange *exchange, const char *method, const char *path,
                       const rq_credentials *caller, uint64_t length);
void rq_exchange_receive(rq_exchange *exchange, const char *bytes, size_t size);
/* After the whole body. It waits for the answer unless that streams, and sets a status unless the
 * client has left. */
void rq_exchange_respond(rq_exchange *exchange, const char *path);
/* Waits for more of a stream, and puts it in the place of `out`. */
bool rq_exchange_continue(rq_exchange *exchange);
void rq_exchange_end(rq_exchange *exchange);
