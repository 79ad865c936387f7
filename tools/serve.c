/* requant-serve: answers OpenAI's API with one model. */
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "serve/access.h"
#include "serve/server.h"
#include "tools/placement.h"
#include "verify/integrity.h"

enum { TENDING_MICROSECONDS = 100000 };

static const char *host = "127.0.0.1", *key_path, *name;
static uint64_t port = 8000;
static rq_server_limits limits = {.slots = 8, .queue = 64, .connections = 256, .timeout = 30};
static rq_load_choices loading;
static rq_sampling_choices sampling;

static rq_options options = {{
    {"host", "H", "default 127.0.0.1; any address but loopback needs a key", .text = &host},
    {"port", "N", "default 8000; 0 takes a free one", .count = &port, .max = UINT16_MAX},
    {"api-key-file", "FILE", "answer only clients that have the key in this file",
     .text = &key_path},
    {"name", "NAME", "the model's name in the API; default: the last part of MODEL", .text = &name},
    {"slots", "N", "texts written at once, each with a cache of its own (default 8)",
     .count = &limits.slots, .min = 1, .max = 128},
    {"queue", "N", "requests that may wait for a slot (default 64)", .count = &limits.queue,
     .max = 1 << 16},
    {"connections", "N", "connections that may be open (default 256)", .count = &limits.connections,
     .min = 1, .max = 1 << 16},
    {"timeout", "SECONDS", "for a client to send a request, or to read on (default 30)",
     .number = &limits.timeout, .min = 0.1},
    {"no-verify", NULL, "do not check the hashes of the weights as they load",
     .flag = &loading.no_verify},
}};

static atomic_bool is_stopping;

static void stop(int number) {
    (void)number;
    is_stopping = true;
}

/* A second signal ends the process at once. */
static void catch_stops(void) {
    const struct sigaction action = {.sa_handler = stop, .sa_flags = SA_RESTART | SA_RESETHAND};
    struct sigaction before;
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, &before);
    if (before.sa_handler == SIG_IGN) /* as a shell has it for a background job */
        signal(SIGINT, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
}

static const char *last_part(const char *path, rq_arena *arena, rq_error *error) {
    char *copy = rq_arena_strdup(arena, path, error);
    for (size_t size = strlen(path); copy && size > 1 && copy[size - 1] == '/';)
        copy[--size] = '\0';
    return copy ? rq_path_name(copy) : NULL;
}

static bool announce(cli *tool, const rq_service *service, const char *url, rq_error *error) {
    rq_json_builder *json = &tool->json;
    const rq_model *model = service->engine->model;
    rq_json_add_string(json, json->root, "url", url);
    rq_json_add_string(json, json->root, "model", service->name);
    rq_json_add_string(json, json->root, "device", model->backend->name);
    rq_json_add_uint(json, json->root, "context", model->context);
    cli_report_loading(tool, model);
    if (!tool->wants_json)
        cli_line(stdout, "Serving %s at %s/v1", service->name, url);
    return cli_print_result(tool, error);
}

/* The port is taken first, so that one in use shows before the weights take their time to load. */
static bool serve(cli *tool, rq_engine *engine, rq_error *error) {
    const char *source = tool->operands[0], *key = NULL;
    rq_service service = {engine, name ? name : last_part(source, &tool->arena, error), source,
                          .sampling = sampling};
    rq_listener_socket listener;
    if (!service.name || (key_path && !(key = rq_read_api_key(key_path, &tool->arena, error))))
        return false;
    if (!rq_service_prepare(&service, &tool->arena, error) ||
        !rq_listen(&listener, host, (uint16_t)port, key, error))
        return false;
    if (!(loading.no_verify || rq_require_intact_ggufs(engine, &tool->observer, error)) ||
        !rq_engine_load(engine, tool->device, &tool->observer, error)) {
        close(listener.fd);
        return false;
    }

    catch_stops();
    rq_server *server =
        rq_server_start(&service, listener.fd, key, &limits, &tool->observer, error);
    if (!server)
        return false;
    const bool ok = announce(tool, &service, listener.url, error);
    while (ok && !is_stopping) {
        usleep(TENDING_MICROSECONDS);
        rq_server_tend(server);
    }
    rq_server_stop(server);
    return ok;
}

static bool run(cli *tool, rq_error *error) {
    rq_engine engine = {0};
    rq_checkpoint *checkpoint = rq_checkpoint_open(tool->operands[0], error);
    const bool ok = checkpoint && rq_engine_open(&engine, checkpoint, &loading, error) &&
                    serve(tool, &engine, error);
    rq_engine_close(&engine);
    rq_checkpoint_close(checkpoint);
    return ok;
}

static const cli_example examples[] = {
    {"Serve a model at http://127.0.0.1:8000/v1 until Ctrl-C.", "requant-serve model.gguf"},
    {"Choose the port, and the name by which clients ask for the model.",
     "requant-serve model.gguf --port 8080 --name assistant"},
    {"Use less memory: two short texts at a time, with an 8-bit cache.",
     "requant-serve model.gguf --slots 2 --context 1024 --int8-cache"},
    {0},
};

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-serve",
        .operands = "MODEL",
        .summary = "Serves a language model, converted or not, over OpenAI's API. The options for "
                   "sampling apply where a request leaves them out.",
        .examples = examples,
        .operand_count = 1,
        .options = options.rows,
        .takes_device = true,
        .run = run,
    };
    rq_load_options(&options, &loading);
    rq_unseeded_sampling_options(&options, &sampling);
    return cli_main(&definition, argc, argv);
}
