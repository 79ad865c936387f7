#include "formats/gguf/steps.h"

cJSON *rq_add_step(rq_json_builder *json, cJSON *parent, const char *name, const char *type) {
    cJSON *step = rq_json_add_object(json, parent, name);
    rq_json_add_string(json, step, "type", type);
    return step;
}

static void add_byte_level(rq_json_builder *json, cJSON *parent, const char *name) {
    cJSON *step = rq_add_step(json, parent, name, "ByteLevel");
    rq_json_add_bool(json, step, "add_prefix_space", false);
    rq_json_add_bool(json, step, "trim_offsets", false);
    rq_json_add_bool(json, step, "use_regex", false);
}

void rq_add_byte_level_steps(rq_json_builder *json, const rq_pre_tokenizer *splitting) {
    cJSON *sequence = rq_add_step(json, json->root, "pre_tokenizer", "Sequence");
    cJSON *steps = rq_json_add_array(json, sequence, "pretokenizers");
    for (const char *const *pattern = splitting->patterns; *pattern; pattern++) {
        cJSON *step = rq_add_step(json, steps, NULL, "Split");
        rq_json_add_string(json, rq_json_add_object(json, step, "pattern"), "Regex", *pattern);
        rq_json_add_string(json, step, "behavior", "Isolated");
        rq_json_add_bool(json, step, "invert", false);
    }
    add_byte_level(json, steps, NULL);
    add_byte_level(json, json->root, "decoder");
}

void rq_add_template_piece(rq_json_builder *json, cJSON *pieces, const char *kind, const char *id) {
    cJSON *piece = rq_json_add_object(json, rq_json_add_object(json, pieces, NULL), kind);
    rq_json_add_string(json, piece, "id", id);
    rq_json_add_uint(json, piece, "type_id", 0);
}
