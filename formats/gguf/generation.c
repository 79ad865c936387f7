/* generation_config.json: how to sample, and where a reply ends. */
#include <math.h>

#include "formats/gguf/model.h"
#include "formats/gguf/vocabulary.h"

static bool has_control(const rq_gguf_vocabulary *vocabulary, const char *const *patterns) {
    for (size_t id = 0; id < vocabulary->count; id++)
        if (rq_gguf_is_control(vocabulary, id, patterns))
            return true;
    return false;
}

/* The tokens that a role names, and the control tokens that llama.cpp knows by sight. */
static void add_stops_by_sight(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary,
                               rq_json_builder *json, cJSON *ids) {
    static const char *const calls[] = {"<|call|>", "<|calls|>", NULL};
    const char *const *more = rq_gguf_other_stops + has_control(vocabulary, calls);
    long named[RQ_GGUF_STOP_ROLES];
    for (size_t role = 0; role < RQ_COUNT(named); role++)
        named[role] = rq_gguf_token_id(model, rq_gguf_stop_roles[role]);
    rq_json_add_uint(json, ids, NULL, (size_t)named[0]);
    for (size_t id = 0; id < vocabulary->count; id++) {
        bool stops = rq_gguf_is_control(vocabulary, id, rq_gguf_stops_by_sight) ||
                     rq_gguf_is_control(vocabulary, id, more);
        for (size_t role = 1; role < RQ_COUNT(named); role++)
            stops |= named[role] == (long)id;
        if (stops && named[0] != (long)id)
            rq_json_add_uint(json, ids, NULL, id);
    }
}

static bool add_ids(const rq_gguf_model *model, const rq_gguf_value *value, rq_json_builder *json,
                    const char *key, rq_arena *arena, rq_error *error) {
    const double *ids = rq_gguf_load_numbers(model->header, value, arena, error);
    cJSON *list = rq_json_add_array(json, json->root, key);
    for (size_t i = 0; ids && i < value->count; i++)
        rq_json_add_number(json, list, NULL, ids[i]);
    return ids;
}

static bool add_stops(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                      rq_error *error) {
    const rq_gguf_value *listed = rq_gguf_find(model->header, RQ_GGUF_STOPS_KEY);
    if (listed && listed->count)
        return add_ids(model, listed, json, "eos_token_id", arena, error);
    if (rq_gguf_token_id(model, "eos") < 0)
        return true;
    rq_gguf_vocabulary vocabulary;
    if (!rq_gguf_load_vocabulary(&vocabulary, model, arena, error))
        return false;
    add_stops_by_sight(model, &vocabulary, json,
                       rq_json_add_array(json, json->root, "eos_token_id"));
    return true;
}

/* llama.cpp has no do_sample: it samples unless the temperature is zero or less. */
static void add_sampling(const rq_gguf_model *model, rq_json_builder *json) {
    bool samples = false;
    for (const rq_gguf_sampling_key *key = rq_gguf_sampling_keys; key->gguf; key++) {
        const rq_gguf_value *value = rq_gguf_find(model->header, key->gguf);
        if (value && value->text)
            rq_json_add_string(json, json->root, key->hf, value->text);
        else if (value && !isnan(value->number))
            rq_json_add_number(json, json->root, key->hf,
                               key->implies_sampling ? fmax(rq_gguf_decimal(value), 0)
                                                     : rq_gguf_decimal(value));
        samples |= value && key->implies_sampling;
    }
    const rq_gguf_value *temperature = rq_gguf_find(model->header, RQ_GGUF_TEMPERATURE_KEY);
    if (samples)
        rq_json_add_bool(json, json->root, "do_sample",
                         !(temperature && temperature->number <= 0) &&
                             rq_gguf_size(rq_gguf_find(model->header, RQ_GGUF_SAMPLES_KEY), true));
}

bool rq_gguf_generation_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                               rq_error *error) {
    const rq_gguf_value *suppressed = rq_gguf_find(model->header, RQ_GGUF_SUPPRESSED_KEY);
    rq_json_builder json = rq_json_begin();
    rq_gguf_add_token_ids(model, &json);
    add_sampling(model, &json);
    const bool ok =
        add_stops(model, &json, arena, error) &&
        (!suppressed || add_ids(model, suppressed, &json, "suppress_tokens", arena, error));
    if (ok && (json.failed || json.root->child))
        return (file->data = rq_json_finish(&json, true, arena, error));
    cJSON_Delete(json.root);
    return ok;
}
