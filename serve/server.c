#include "serve/server.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "serve/exchange.h"

enum {
    SURPLUS_CONNECTIONS = 64, /* past the limit, these still get a refusal in words */
    HEADER_BYTES = 32 << 10,
    BLOCK_BYTES = 16 << 10,
    STACK_BYTES = 8 << 20, /* templates recurse */
    BODIES_READ_AT_ONCE = 4,
};

static const double farewell_seconds = 2;

struct rq_server {
    rq_site site;
    rq_connections connections;
    struct MHD_Daemon *daemon;
    _Atomic size_t answering;
};

typedef struct transfer {
    rq_server *server;
    rq_exchange exchange;
    size_t sent; /* of the exchange's `out` */
    bool is_refused_early, is_answering;
} transfer;

static void on_connection(void *context, struct MHD_Connection *http, void **connection,
                          enum MHD_ConnectionNotificationCode event) {
    rq_server *server = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED)
        rq_connections_remove(&server->connections, *connection);
    else
        *connection = rq_connections_add(
            &server->connections,
            MHD_get_connection_info(http, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
}

static ssize_t next_block(void *context, uint64_t position, char *block, size_t room) {
    (void)position;
    transfer *self = context;
    rq_exchange *exchange = &self->exchange;
    if (self->sent == exchange->out.size) {
        self->sent = 0;
        rq_keep_client_waiting(exchange->connection);
        rq_exchange_continue(exchange);
    }
    rq_await_client(&self->server->connections, exchange->connection);
    const size_t size = rq_min(room, exchange->out.size - self->sent);
    if (!size)
        return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(block, exchange->out.data + self->sent, size);
    self->sent += size;
    return (ssize_t)size;
}

static enum MHD_Result send_response(transfer *self, struct MHD_Connection *http) {
    const rq_exchange *exchange = &self->exchange;
    const unsigned status = exchange->status;
    if (!status)
        return MHD_NO;
    struct MHD_Response *response =
        MHD_create_response_from_callback(exchange->streams ? MHD_SIZE_UNKNOWN : exchange->out.size,
                                          BLOCK_BYTES, next_block, self, NULL);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, "Content-Type",
                            exchange->streams ? "text/event-stream" : "application/json");
    MHD_add_response_header(response, "Cache-Control", "no-store");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    if (status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE)
        MHD_add_response_header(response, "Retry-After", "1");
    rq_await_client(&self->server->connections, exchange->connection);
    const enum MHD_Result result = MHD_queue_response(http, status, response);
    MHD_destroy_response(response);
    return result;
}

static const char *header(struct MHD_Connection *http, const char *name) {
    return MHD_lookup_connection_value(http, MHD_HEADER_KIND, name);
}

static enum MHD_Result begin(rq_server *server, struct MHD_Connection *http, const char *path,
                             const char *method, void **state) {
    rq_connection *connection =
        MHD_get_connection_info(http, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    transfer *self = *state = connection ? calloc(1, sizeof *self) : NULL;
    if (!self)
        return MHD_NO;
    self->server = server;
    self->exchange.site = &server->site;
    self->exchange.connection = connection;
    const rq_credentials caller = {header(http, "Host"), header(http, "Origin"),
                                   header(http, "Authorization")};
    const char *length = header(http, "Content-Length");
    rq_exchange_begin(&self->exchange, method, path, &caller,
                      length ? strtoull(length, NULL, 10) : 0);
    self->is_refused_early = self->exchange.status;
    return self->is_refused_early ? send_response(self, http) : MHD_YES;
}

/* It is called for the headers, for each piece of the body, and then once more. */
static enum MHD_Result on_request(void *server, struct MHD_Connection *http, const char *path,
                                  const char *method, const char *version, const char *piece,
                                  size_t *size, void **state) {
    (void)version;
    transfer *self = *state;
    if (!self)
        return begin(server, http, path, method, state);
    if (*size) {
        rq_exchange_receive(&self->exchange, piece, *size);
        *size = 0;
        return MHD_YES;
    }
    self->is_answering = true;
    self->server->answering++;
    rq_keep_client_waiting(self->exchange.connection);
    rq_exchange_respond(&self->exchange, path);
    return send_response(self, http);
}

static void on_request_end(void *context, struct MHD_Connection *http, void **state,
                           enum MHD_RequestTerminationCode reason) {
    (void)http;
    rq_server *server = context;
    transfer *self = *state;
    if (!self)
        return;
    rq_exchange_end(&self->exchange);
    rq_await_client(&server->connections, self->exchange.connection);
    if (self->is_refused_early && reason == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        rq_linger(self->exchange.connection);
    server->answering -= self->is_answering;
    free(self);
    *state = NULL;
}

static void free_server(rq_server *server) {
    rq_scheduler_close(server->site.scheduler);
    sem_destroy(&server->site.readers);
    free(server);
}

static bool start_daemon(rq_server *server, int socket, rq_error *error) {
    const struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, socket, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, (intptr_t)server->connections.limit + SURPLUS_CONNECTIONS,
         NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, HEADER_BYTES, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, STACK_BYTES, NULL},
        {MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)on_connection, server},
        {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_request_end, server},
        {MHD_OPTION_END, 0, NULL},
    };
    server->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, NULL, NULL,
        on_request, server, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
    return server->daemon || rq_fail_errno(error, "the HTTP server", "start");
}

rq_server *rq_server_start(const rq_service *service, int socket, const char *key,
                           const rq_server_limits *limits, const rq_observer *observer,
                           rq_error *error) {
    rq_server *server = calloc(1, sizeof *server);
    if (!server) {
        close(socket);
        rq_fail_memory(error);
        return NULL;
    }
    server->connections =
        (rq_connections){limits->connections, limits->timeout, .lock = PTHREAD_MUTEX_INITIALIZER};
    server->site.service = service;
    server->site.key = key;
    sem_init(&server->site.readers, 0, BODIES_READ_AT_ONCE);
    server->site.scheduler =
        rq_scheduler_open(service->engine->model, limits->slots, limits->queue, observer, error);
    if (!server->site.scheduler)
        close(socket);
    else if (start_daemon(server, socket, error))
        return server;
    free_server(server);
    return NULL;
}

void rq_server_tend(rq_server *server) {
    rq_connections_expire(&server->connections);
}

void rq_server_stop(rq_server *server) {
    rq_scheduler_stop(server->site.scheduler);
    for (const double end = rq_now() + farewell_seconds; server->answering && rq_now() < end;)
        usleep(10000);
    MHD_stop_daemon(server->daemon);
    free_server(server);
}
