/* Two GGUFs' own keys. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "formats/gguf/shards.h"
#include "verify/settings/comparison.h"

#define ARCHITECTURE "general.architecture"

/* An array or a long string is described by its hash. */
static bool describe_value(rq_json_builder *json, const rq_gguf_header *header,
                           const rq_gguf_value *value, rq_error *error) {
    uint64_t hash;
    char text[64];
    if (value->text) {
        rq_json_add_string(json, json->root, value->key, value->text);
    } else if (!isnan(value->number)) {
        rq_json_add_number(json, json->root, value->key, rq_gguf_decimal(value));
    } else {
        if (!rq_hash_extent(&header->file, value->offset, value->bytes, &hash, NULL, error))
            return false;
        snprintf(text, sizeof text, "%" PRIu64 " items with the hash %016" PRIx64, value->count,
                 hash);
        rq_json_add_string(json, json->root, value->key, text);
    }
    return true;
}

/* A NULL `prefix` stands for the architecture's name. */
static bool describe(rq_comparison *comparison, const rq_compared *side, const char *prefix,
                     rq_json_builder *json, rq_error *error) {
    rq_gguf_shards shards;
    if (!rq_gguf_open_shards(&shards, side->checkpoint->path, &comparison->arena, error))
        return false;
    const rq_gguf_header *header = shards.headers[0];
    if (!prefix) {
        prefix = rq_gguf_text(rq_gguf_find(header, ARCHITECTURE));
        rq_json_add_string(json, json->root, ARCHITECTURE, prefix);
    }
    bool ok = true;
    for (size_t i = 0; ok && prefix && i < header->value_count; i++)
        if (rq_starts_with(header->values[i].key, prefix))
            ok = describe_value(json, header, &header->values[i], error);
    return ok;
}

bool rq_describe_gguf_architecture(rq_comparison *comparison, const rq_compared *side,
                                   rq_json_builder *json, rq_error *error) {
    return describe(comparison, side, NULL, json, error);
}

bool rq_describe_gguf_tokenizer(rq_comparison *comparison, const rq_compared *side,
                                rq_json_builder *json, rq_error *error) {
    return describe(comparison, side, "tokenizer.ggml.", json, error);
}
