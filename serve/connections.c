#include "serve/connections.h"

#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/observer.h"

static const double surplus_seconds = 1, linger_seconds = 2;

rq_connection *rq_connections_add(rq_connections *all, int fd) {
    rq_connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    pthread_mutex_lock(&all->lock);
    connection->fd = fd;
    connection->is_surplus = all->count == all->limit;
    connection->next = all->first;
    rq_await_client(all, connection);
    all->count += !connection->is_surplus;
    all->first = connection;
    pthread_mutex_unlock(&all->lock);
    return connection;
}

void rq_connections_remove(rq_connections *all, rq_connection *connection) {
    if (!connection)
        return;
    pthread_mutex_lock(&all->lock);
    rq_connection **link = &all->first;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    all->count -= !connection->is_surplus;
    pthread_mutex_unlock(&all->lock);
    free(connection);
}

void rq_connections_expire(rq_connections *all) {
    const double now = rq_now();
    pthread_mutex_lock(&all->lock);
    for (const rq_connection *connection = all->first; connection; connection = connection->next)
        if (now > connection->deadline)
            shutdown(connection->fd, SHUT_RDWR);
    pthread_mutex_unlock(&all->lock);
}

void rq_await_client(const rq_connections *all, rq_connection *connection) {
    connection->deadline = rq_now() + (connection->is_surplus ? surplus_seconds : all->patience);
}

void rq_keep_client_waiting(rq_connection *connection) {
    connection->deadline = INFINITY;
}

bool rq_client_has_left(const rq_connection *connection) {
    return poll(&(struct pollfd){connection->fd, .events = POLLRDHUP}, 1, 0) > 0;
}

void rq_linger(const rq_connection *connection) {
    char dropped[1 << 14];
    struct pollfd readable = {connection->fd, .events = POLLIN};
    const double deadline = rq_now() + linger_seconds;
    shutdown(connection->fd, SHUT_WR);
    for (double left; (left = deadline - rq_now()) > 0;)
        if (poll(&readable, 1, (int)(left * 1000)) <= 0 ||
            recv(connection->fd, dropped, sizeof dropped, 0) <= 0)
            return;
}
