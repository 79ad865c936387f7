/* The HTTP server, which gives each connection a thread. */
#pragma once

#include "base/observer.h"
#include "serve/service.h"

typedef struct rq_server rq_server;

typedef struct rq_server_limits {
    uint64_t slots, queue, connections;
    double timeout; /* for a client to send a whole request, or to take more of an answer */
} rq_server_limits;

/* Takes over the listening socket, even if it fails. The model is loaded, and `key` may be NULL. */
rq_server *rq_server_start(const rq_service *service, int socket, const char *key,
                           const rq_server_limits *limits, const rq_observer *observer,
                           rq_error *error);
/* Drops the clients whose time is up, so it is called several times a second. */
void rq_server_tend(rq_server *server);
/* Tells the clients that are waiting, and frees it. */
void rq_server_stop(rq_server *server);
