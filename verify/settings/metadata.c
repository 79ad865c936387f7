/* A GGUF's own keys, where we do not translate them. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "formats/gguf/shards.h"
#include "text/tokenizer/pipeline.h"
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

/* Only a byte-level vocabulary is spelt alike in both, and only its ordinary tokens. */
bool rq_compare_gguf_vocabulary(rq_comparison *comparison, rq_error *error) {
    const bool model_runs = comparison->sides[RQ_MODEL].tokenizer;
    const rq_tokenizer *running = comparison->sides[model_runs ? RQ_MODEL : RQ_SOURCE].tokenizer;
    const rq_checkpoint *gguf = comparison->sides[model_runs ? RQ_SOURCE : RQ_MODEL].checkpoint;
    if (!running || running->vocabulary.alphabet == RQ_SENTENCEPIECE ||
        strcmp(gguf->format, "gguf") != 0)
        return true;
    rq_gguf_shards shards;
    if (!rq_gguf_open_shards(&shards, gguf->path, &comparison->arena, error))
        return false;
    const rq_gguf_header *header = shards.headers[0];
    const rq_gguf_value *list = rq_gguf_find(header, "tokenizer.ggml.tokens");
    const rq_failure failure = {.check = "tokenizer"};
    if (!list || !rq_gguf_find(header, "tokenizer.ggml.merges"))
        return rq_report_failure(comparison->report, failure, error,
                                 "the GGUF lacks its tokenizer's tokens or merges");
    const char **tokens = rq_gguf_load_strings(header, list, &comparison->arena, error);
    for (size_t id = 0; tokens && id < running->vocabulary.id_limit; id++) {
        const rq_token *token = rq_vocabulary_token(&running->vocabulary, (int64_t)id);
        const char *theirs = id < list->count && tokens[id] ? tokens[id] : "";
        if (token && !token->is_declared && strcmp(token->spelling.data, theirs) != 0)
            return rq_report_failure(comparison->report, failure, error,
                                     "token %zu is '%s', and '%s' in the GGUF", id,
                                     token->spelling.data, theirs);
    }
    return tokens;
}
