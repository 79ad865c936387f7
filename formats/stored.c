#include "formats/stored.h"

#include <string.h>

#include "base/arith.h"
#include "formats/hf/safetensors.h"

static const char *const shares[] = {
    [RQ_WHOLE] = "whole", [RQ_BY_EXPERT] = "experts", [RQ_GATE_HALF] = "gate", [RQ_UP_HALF] = "up"};

void rq_stored_to_json(rq_json_builder *json, cJSON *parent, const rq_stored *stored,
                       const char *name) {
    if (!stored->name)
        return;
    cJSON *record = rq_json_add_object(json, parent, "stored");
    if (strcmp(stored->name, name) != 0)
        rq_json_add_string(json, record, "name", stored->name);
    if (stored->share != RQ_WHOLE)
        rq_json_add_string(json, record, "share", shares[stored->share]);
    if (stored->transposed)
        rq_json_add_bool(json, record, "transposed", true);
}

static bool parse_share(const cJSON *json, rq_stored_share *share) {
    for (size_t i = 0; i < RQ_COUNT(shares); i++)
        if (rq_json_string_is(json, "share", shares[i])) {
            *share = (rq_stored_share)i;
            return true;
        }
    return !rq_json_get(json, "share");
}

static bool is_possible(const rq_stored *stored, const rq_shape *shape) {
    if (strlen(stored->name) > RQ_MAX_NAME_BYTES)
        return false;
    if (stored->share == RQ_WHOLE)
        return !stored->transposed || shape->rank == 2 || shape->rank == 3;
    return shape->rank == 3 && rq_shape_count(shape) && !stored->transposed &&
           (stored->share != RQ_BY_EXPERT || strchr(stored->name, '*'));
}

bool rq_stored_from_json(rq_stored *stored, const cJSON *json, const char *name,
                         const rq_shape *shape, rq_arena *arena, rq_error *error) {
    *stored = (rq_stored){0};
    if (!json)
        return true;
    const char *own_name = rq_json_string(json, "name");
    stored->name = own_name ? rq_arena_strdup(arena, own_name, error) : name;
    stored->transposed = cJSON_IsTrue(rq_json_get(json, "transposed"));
    if (!stored->name)
        return false;
    return (cJSON_IsObject(json) && parse_share(json, &stored->share) &&
            is_possible(stored, shape)) ||
           rq_fail(error, "it cannot have been stored as 'stored' says");
}
