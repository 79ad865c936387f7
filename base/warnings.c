#include "base/warnings.h"

void rq_warnings_add(rq_warnings *warnings, const char *message) {
    pthread_mutex_lock(&warnings->lock);
    if (!rq_names_add(&warnings->messages, &warnings->arena, message, &(rq_error){0}))
        warnings->failed = true;
    pthread_mutex_unlock(&warnings->lock);
}

void rq_warnings_to_json(const rq_warnings *warnings, rq_json_builder *json) {
    cJSON *list = rq_json_add_array(json, json->root, "warnings");
    for (size_t i = 0; i < warnings->messages.count; i++)
        rq_json_add_string(json, list, NULL, warnings->messages.names[i]);
    json->failed |= warnings->failed;
}

void rq_warnings_free(rq_warnings *warnings) {
    rq_arena_free(&warnings->arena);
    warnings->messages = (rq_names){0};
}
