#include "formats/gguf/vocabulary.h"

#include <stdio.h>
#include <string.h>

const rq_gguf_value *rq_gguf_tokenizer_key(const rq_gguf_model *model, const char *rest) {
    char full[64];
    snprintf(full, sizeof full, "tokenizer.ggml.%s", rest);
    return rq_gguf_find(model->header, full);
}

static bool has_merged_pieces(const rq_gguf_model *model) {
    const char *kind = rq_gguf_text(rq_gguf_tokenizer_key(model, "model"));
    if (kind && strcmp(kind, "gpt2") == 0)
        kind = rq_gguf_text(rq_gguf_tokenizer_key(model, "pre"));
    return kind && strcmp(kind, rq_gguf_merged_pieces.name) == 0 &&
           rq_gguf_tokenizer_key(model, "tokens");
}

bool rq_gguf_has_scored_pieces(const rq_gguf_model *model) {
    const char *kind = rq_gguf_text(rq_gguf_tokenizer_key(model, "model"));
    return kind && strcmp(kind, "llama") == 0 && rq_gguf_tokenizer_key(model, "tokens");
}

bool rq_gguf_has_pieces(const rq_gguf_model *model) {
    return rq_gguf_has_scored_pieces(model) || has_merged_pieces(model);
}

/* llama.cpp takes Llama 2's ids where such a file names none. */
static double usual_id(const rq_gguf_model *model, const char *role) {
    static const char *const roles[] = {"unknown", "bos", "eos"};
    for (size_t id = 0; id < RQ_COUNT(roles); id++)
        if (strcmp(role, roles[id]) == 0 && rq_gguf_has_scored_pieces(model))
            return (double)id;
    return -1;
}

long rq_gguf_token_id(const rq_gguf_model *model, const char *role) {
    char rest[32];
    snprintf(rest, sizeof rest, "%s_token_id", role);
    const rq_gguf_value *named = rq_gguf_tokenizer_key(model, rest),
                        *tokens = rq_gguf_tokenizer_key(model, "tokens");
    const double limit = tokens ? (double)tokens->count : INT32_MAX;
    const double id = named ? named->number : usual_id(model, role);
    return id >= 0 && id < limit ? (long)id : -1;
}

double rq_gguf_type_of_token(const rq_gguf_vocabulary *vocabulary, size_t id) {
    return vocabulary->types ? vocabulary->types[id] : RQ_GGUF_NORMAL;
}

bool rq_gguf_is_added(const rq_gguf_vocabulary *vocabulary, size_t id) {
    return rq_gguf_type_of_token(vocabulary, id) >= RQ_GGUF_UNKNOWN &&
           rq_gguf_type_of_token(vocabulary, id) <= RQ_GGUF_USER_DEFINED;
}

bool rq_gguf_is_control(const rq_gguf_vocabulary *vocabulary, size_t id,
                        const char *const *patterns) {
    return rq_gguf_type_of_token(vocabulary, id) == RQ_GGUF_CONTROL && vocabulary->tokens[id] &&
           rq_matches_any(vocabulary->tokens[id], patterns);
}

bool rq_gguf_load_by_token(double **numbers, const rq_gguf_model *model, const char *name,
                           rq_arena *arena, rq_error *error) {
    const rq_gguf_value *tokens = rq_gguf_tokenizer_key(model, "tokens"),
                        *value = rq_gguf_tokenizer_key(model, name);
    *numbers = NULL;
    if (value && value->count != tokens->count)
        return rq_fail(error, "%s: %s and %s differ in length", model->header->file.path,
                       tokens->key, value->key);
    return !value || (*numbers = rq_gguf_load_numbers(model->header, value, arena, error));
}

bool rq_gguf_load_vocabulary(rq_gguf_vocabulary *vocabulary, const rq_gguf_model *model,
                             rq_arena *arena, rq_error *error) {
    const rq_gguf_value *tokens = rq_gguf_tokenizer_key(model, "tokens");
    *vocabulary = (rq_gguf_vocabulary){0};
    if (!tokens)
        return true;
    if (!rq_gguf_load_by_token(&vocabulary->types, model, "token_type", arena, error) ||
        !(vocabulary->tokens = rq_gguf_load_strings(model->header, tokens, arena, error)))
        return false;
    vocabulary->count = tokens->count;
    while (vocabulary->count &&
           rq_gguf_type_of_token(vocabulary, vocabulary->count - 1) == RQ_GGUF_UNUSED)
        vocabulary->count--;
    const bool shows = vocabulary->types && has_merged_pieces(model);
    for (size_t id = 0; shows && id < vocabulary->count; id++)
        if (rq_gguf_type_of_token(vocabulary, id) == RQ_GGUF_USER_DEFINED &&
            vocabulary->tokens[id] &&
            rq_matches_any(vocabulary->tokens[id], rq_gguf_merged_pieces.shown))
            vocabulary->types[id] = RQ_GGUF_CONTROL;
    return true;
}

const char *rq_gguf_token_for(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary,
                              const char *role) {
    const long id = rq_gguf_token_id(model, role);
    return id >= 0 && (size_t)id < vocabulary->count ? vocabulary->tokens[id] : NULL;
}

void rq_gguf_add_token_ids(const rq_gguf_model *model, rq_json_builder *json) {
    const long bos = rq_gguf_token_id(model, "bos"), padding = rq_gguf_token_id(model, "padding");
    if (bos >= 0)
        rq_json_add_uint(json, json->root, "bos_token_id", (size_t)bos);
    if (padding >= 0)
        rq_json_add_uint(json, json->root, "pad_token_id", (size_t)padding);
}
