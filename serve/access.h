/* Who may reach the server: its address, its key, and the headers that give a web page away. */
#pragma once

#include "serve/service.h"

typedef struct rq_listener_socket {
    int fd;
    char url[96];
} rq_listener_socket;

/* The key is the file's one line. */
const char *rq_read_api_key(const char *path, rq_arena *arena, rq_error *error);

/* Port 0 takes a free one. Without a key, any address but loopback is refused. */
bool rq_listen(rq_listener_socket *listener, const char *host, uint16_t port, bool has_key,
               rq_error *error);

/* Each is NULL where the request has none. */
typedef struct rq_credentials {
    const char *host, *origin, *authorization;
} rq_credentials;

/* `key` is NULL if the server has none. */
bool rq_check_caller(const rq_credentials *caller, const char *key, rq_refusal *refusal);
bool rq_check_key(const rq_credentials *caller, const char *key, rq_refusal *refusal);
