/* The open connections, each with a time by which its client has to do its part. The HTTP library
 * only knows of idleness, which a client could put off for ever with a byte now and then. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct rq_connection {
    int fd;
    bool is_surplus; /* it came when the limit was reached, and only gets a refusal */
    _Atomic double deadline;
    struct rq_connection *next;
} rq_connection;

typedef struct rq_connections {
    size_t limit;
    double patience; /* in seconds */
    pthread_mutex_t lock;
    rq_connection *first;
    size_t count; /* without the surplus */
} rq_connections;

/* NULL for lack of memory. */
rq_connection *rq_connections_add(rq_connections *all, int fd);
/* Before its descriptor is closed. Takes NULL. */
void rq_connections_remove(rq_connections *all, rq_connection *connection);
/* Shuts down those that are overdue. */
void rq_connections_expire(rq_connections *all);

/* The next move is the client's, or ours. */
void rq_await_client(const rq_connections *all, rq_connection *connection);
void rq_keep_client_waiting(rq_connection *connection);

bool rq_client_has_left(const rq_connection *connection);
/* Reads and drops what a refused client still sends, for a short while. Closing at once would reset
 * the connection, and the client would never see the refusal. */
void rq_linger(const rq_connection *connection);
