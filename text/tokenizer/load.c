#include <string.h>

#include "text/tokenizer/declared.h"
#include "text/tokenizer/document.h"
#include "text/tokenizer/pipeline.h"

typedef bool step_loader(rq_tokenizer *tokenizer, const cJSON *step, rq_error *error);

/* A stage is absent, one step, or a Sequence that lists stages under `list_key`. */
static bool load_steps(rq_tokenizer *tokenizer, const cJSON *stage, const char *list_key,
                       step_loader *load_step, rq_error *error) {
    if (!stage)
        return true;
    if (!rq_json_string(stage, "type"))
        return rq_fail(error, "a step has no type");
    if (!rq_json_string_is(stage, "type", "Sequence"))
        return load_step(tokenizer, stage, error);
    const cJSON *list = rq_json_get(stage, list_key);
    if (!cJSON_IsArray(list))
        return rq_fail(error, "a Sequence has no list of %s", list_key);
    for (const cJSON *step = list->child; step; step = step->next)
        if (!load_steps(tokenizer, step, list_key, load_step, error))
            return false;
    return true;
}

static bool load_stage(rq_tokenizer *tokenizer, const cJSON *json, const char *key,
                       const char *list_key, step_loader *load_step, rq_error *error) {
    return load_steps(tokenizer, rq_json_get(json, key), list_key, load_step, error) ||
           rq_fail_in(error, "%s", key);
}

static bool refuse_step(const cJSON *step, const char *supported, rq_error *error) {
    return rq_fail(error, "%.100s is not supported, only %s", rq_json_string(step, "type"),
                   supported);
}

static bool load_normalizer(rq_tokenizer *tokenizer, const cJSON *step, rq_error *error) {
    return rq_normalizer_add(&tokenizer->normalizer, step, error);
}

static bool splits_at_spaces(const cJSON *step) {
    return rq_json_string_is(step, "type", "Split") &&
           rq_json_string_is(rq_json_get(step, "pattern"), "String", " ") &&
           !cJSON_IsTrue(rq_json_get(step, "invert"));
}

static bool load_pre_tokenizer(rq_tokenizer *tokenizer, const cJSON *step, rq_error *error) {
    /* As in Gemma's: the normalizer has left no space to split at. */
    if (tokenizer->normalizer.marks_spaces && splits_at_spaces(step))
        return true;
    return rq_splitter_add(&tokenizer->splitter, step, error);
}

static bool load_strip(rq_tokenizer *tokenizer, const cJSON *step, rq_error *error) {
    const double start = cJSON_GetNumberValue(rq_json_get(step, "start"));
    const double stop = cJSON_GetNumberValue(rq_json_get(step, "stop"));
    tokenizer->strips_space = start == 1;
    return (rq_json_string_is(step, "content", " ") && start <= 1 && stop == 0) ||
           rq_fail(error, "a Strip of more than the first space is not supported");
}

/* The alphabet says what each token stands for, so these steps only have to agree with it. */
static bool load_decoder(rq_tokenizer *tokenizer, const cJSON *step, rq_error *error) {
    if (tokenizer->splitter.is_byte_level)
        return rq_json_string_is(step, "type", "ByteLevel") ||
               refuse_step(step, "ByteLevel", error);
    if (rq_json_string_is(step, "type", "Strip"))
        return load_strip(tokenizer, step, error);
    if (rq_json_string_is(step, "type", "Metaspace")) {
        tokenizer->strips_space = !rq_json_string_is(step, "prepend_scheme", "never") &&
                                  !cJSON_IsFalse(rq_json_get(step, "add_prefix_space"));
        return true;
    }
    return rq_step_replaces(step, RQ_SPACE_MARK, " ") ||
           rq_json_string_is(step, "type", "ByteFallback") ||
           rq_json_string_is(step, "type", "Fuse") ||
           refuse_step(step,
                       "a Replace of " RQ_SPACE_MARK
                       " with a space, Metaspace, ByteFallback, Fuse and Strip",
                       error);
}

/* Appends the ids that a piece of a TemplateProcessing step stands for. */
static bool load_special(rq_tokenizer *tokenizer, const cJSON *step, const cJSON *piece,
                         rq_tokens *side, rq_error *error) {
    enum { MAX_SPECIALS = 64 };
    const char *name = rq_json_string(rq_json_get(piece, "SpecialToken"), "id");
    const cJSON *special = name ? rq_json_get(rq_json_get(step, "special_tokens"), name) : NULL;
    const cJSON *ids = rq_json_get(special, "ids");
    if (!cJSON_IsArray(ids) || !ids->child)
        return rq_fail(error, "the template has a piece that special_tokens does not define");
    for (const cJSON *item = ids->child; item; item = item->next) {
        uint64_t id;
        if (!rq_json_uint(item, &id) || !rq_vocabulary_token(&tokenizer->vocabulary, (int64_t)id))
            return rq_fail(error, "the id of %.100s is not in the vocabulary", name);
        if (side->count == MAX_SPECIALS)
            return rq_fail(error, "the template adds more than %d tokens", MAX_SPECIALS);
        if (!rq_tokens_append(side, &(int32_t){(int32_t)id}, 1, &tokenizer->arena, error))
            return false;
    }
    return true;
}

static bool load_post_processor(rq_tokenizer *tokenizer, const cJSON *step, rq_error *error) {
    if (rq_json_string_is(step, "type", "ByteLevel"))
        return true; /* it changes only offsets */
    if (!rq_json_string_is(step, "type", "TemplateProcessing"))
        return refuse_step(step, "ByteLevel and TemplateProcessing", error);
    if (tokenizer->prefix.count || tokenizer->suffix.count)
        return rq_fail(error, "a second TemplateProcessing is not supported");

    const cJSON *pieces = rq_json_get(step, "single"), *piece;
    size_t texts = 0;
    cJSON_ArrayForEach(piece, pieces) {
        rq_tokens *side = texts ? &tokenizer->suffix : &tokenizer->prefix;
        if (rq_json_get(piece, "Sequence"))
            texts++;
        else if (!load_special(tokenizer, step, piece, side, error))
            return false;
    }
    return texts == 1 || rq_fail(error, "the template must hold the text once");
}

static bool check_model_type(const cJSON *model, rq_error *error) {
    /* Old files have no type, and are known by their merges. */
    const char *type = rq_json_string(model, "type");
    if (type && strcmp(type, "BPE") != 0)
        return refuse_step(model, "BPE", error);
    return type || rq_json_get(model, "merges") ||
           rq_fail(error, "it has no merges, and only BPE is supported");
}

/* All of tokenizer.json that needs no added tokens. */
static bool load_model(rq_tokenizer *tokenizer, const cJSON *json, size_t added, rq_error *error) {
    const cJSON *model = rq_json_get(json, "model");
    if (!check_model_type(model, error))
        return rq_fail_in(error, "model");
    if (!load_stage(tokenizer, json, "normalizer", "normalizers", load_normalizer, error) ||
        !load_stage(tokenizer, json, "pre_tokenizer", "pretokenizers", load_pre_tokenizer, error))
        return false;
    const bool falls_back = cJSON_IsTrue(rq_json_get(model, "byte_fallback"));
    if (falls_back == tokenizer->splitter.is_byte_level)
        return rq_fail(error, "BPE must have either a ByteLevel pre_tokenizer or byte_fallback");

    rq_arena *arena = &tokenizer->arena;
    rq_vocabulary *vocabulary = &tokenizer->vocabulary;
    return load_stage(tokenizer, json, "decoder", "decoders", load_decoder, error) &&
           rq_vocabulary_load(vocabulary, rq_json_get(model, "vocab"),
                              falls_back ? RQ_SENTENCEPIECE : RQ_BYTE_LEVEL, added, arena, error) &&
           rq_merges_load(&tokenizer->merges, model, vocabulary, arena, error);
}

/* For a class that puts a space before a text in its own way, as Llama's does. */
static void prepend_as_class(rq_tokenizer *tokenizer, const cJSON *config) {
    rq_normalizer *normalizer = &tokenizer->normalizer;
    rq_splitter *splitter = &tokenizer->splitter;
    const cJSON *asked = rq_json_get(config, "add_prefix_space");
    const bool prepends =
        asked ? cJSON_IsTrue(asked)
              : normalizer->prepends_mark || splitter->prepending != RQ_PREPEND_NEVER;
    const bool is_legacy = cJSON_IsTrue(rq_json_get(config, "legacy"));
    normalizer->prepends_mark = normalizer->marks_spaces = false;
    splitter->is_metaspace = true;
    splitter->prepending = !prepends   ? RQ_PREPEND_NEVER
                           : is_legacy ? RQ_PREPEND_ALWAYS
                                       : RQ_PREPEND_FIRST;
    tokenizer->strips_space = prepends;
}

static bool follow_settings(rq_tokenizer *tokenizer, const rq_tokenizer_settings *settings,
                            rq_error *error) {
    const cJSON *config = settings->config;
    const bool class_prepends = settings->own_class && settings->own_class->prepends_space;
    tokenizer->added.splits_specials = cJSON_IsTrue(rq_json_get(config, "split_special_tokens"));
    if (class_prepends && !tokenizer->splitter.is_byte_level)
        prepend_as_class(tokenizer, config);
    return class_prepends || !settings->own_class || !tokenizer->splitter.is_byte_level ||
           !cJSON_IsTrue(rq_json_get(config, "add_prefix_space")) ||
           rq_fail(error, "add_prefix_space is not supported in byte-level BPE");
}

static int32_t find_role(const rq_tokenizer *tokenizer, const rq_tokenizer_settings *settings,
                         const char *role) {
    const rq_special_token *token = rq_special_token_for(settings, role);
    return token ? rq_vocabulary_find(&tokenizer->vocabulary, rq_string_of(token->content)) : -1;
}

static bool load(rq_tokenizer *tokenizer, const cJSON *json, const rq_tokenizer_settings *settings,
                 const rq_side_source *files, const char *name, rq_error *error) {
    const rq_declarations declared = {rq_json_get(json, "added_tokens"), settings, files};
    if (!load_model(tokenizer, json, rq_count_declared(&declared), error))
        return rq_fail_in_side_file(files, name, error);
    if (!follow_settings(tokenizer, settings, error))
        return rq_fail_in_side_file(files, "tokenizer_config.json", error);
    if (!rq_add_declared(&declared, &tokenizer->vocabulary, &tokenizer->arena, error) ||
        !rq_added_index(&tokenizer->added, &tokenizer->vocabulary, &tokenizer->normalizer,
                        &tokenizer->arena, error))
        return false;
    tokenizer->bos = find_role(tokenizer, settings, "bos_token");
    tokenizer->eos = find_role(tokenizer, settings, "eos_token");
    return load_stage(tokenizer, json, "post_processor", "processors", load_post_processor,
                      error) ||
           rq_fail_in_side_file(files, name, error);
}

rq_tokenizer *rq_tokenizer_open(const rq_side_source *files, rq_error *error) {
    rq_arena arena = {0};
    rq_tokenizer *tokenizer = rq_arena_alloc(&arena, 1, sizeof *tokenizer, error);
    if (!tokenizer)
        return NULL;
    *tokenizer = (rq_tokenizer){.arena = arena};
    cJSON *json;
    const char *name;
    rq_tokenizer_settings settings = {0};
    const bool ok = rq_tokenizer_document(files, &json, &name, error) &&
                    rq_tokenizer_settings_read(&settings, files, error) &&
                    load(tokenizer, json, &settings, files, name, error);
    cJSON_Delete(json);
    rq_tokenizer_settings_free(&settings);
    if (ok)
        return tokenizer;
    rq_tokenizer_close(tokenizer);
    return NULL;
}

void rq_tokenizer_close(rq_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    rq_splitter_free(&tokenizer->splitter);
    rq_arena_free(&tokenizer->arena);
}
