/* The tokens, their merges, and the roles that some of them have. */
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/gguf/behaviour.h"
#include "formats/gguf/pre_tokenizers.h"
#include "model/config.h"
#include "runtime/generate.h"
#include "text/tokenizer/document.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/rank_file.h"

static bool is_sentencepiece(const rq_tokenizer *tokenizer) {
    return tokenizer->vocabulary.alphabet == RQ_SENTENCEPIECE;
}

static rq_gguf_token_type type_of(const rq_tokenizer *tokenizer, int64_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    if (!token)
        return RQ_GGUF_UNUSED;
    if (is_sentencepiece(tokenizer) && id == tokenizer->merges.unknown_id)
        return RQ_GGUF_UNKNOWN;
    if (is_sentencepiece(tokenizer) && rq_named_byte(token->spelling) >= 0)
        return RQ_GGUF_BYTE;
    return token->is_special    ? RQ_GGUF_CONTROL
           : token->is_declared ? RQ_GGUF_USER_DEFINED
                                : RQ_GGUF_NORMAL;
}

/* llama.cpp seeks a user-defined token before it marks the spaces, and prints it as it is, so its
 * converter writes Gemma's runs of spaces plainly. A space after each would spoil the ids. */
static rq_string text_of(const rq_tokenizer *tokenizer, int64_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    const bool prepends =
        tokenizer->normalizer.prepends_mark || tokenizer->splitter.prepending != RQ_PREPEND_NEVER;
    const bool is_run = is_sentencepiece(tokenizer) && rq_token_is_spaces(token) &&
                        token->bytes.size > 1 && type_of(tokenizer, id) == RQ_GGUF_USER_DEFINED;
    return is_run && !prepends ? token->bytes : token->spelling;
}

/* With a list of merges, those make the runs of spaces. */
static rq_gguf_token_type merged_type_of(const rq_tokenizer *tokenizer, int64_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    const rq_gguf_token_type type = type_of(tokenizer, id);
    if (type == RQ_GGUF_USER_DEFINED && rq_token_is_spaces(token) && !token->is_added)
        return RQ_GGUF_NORMAL;
    const bool is_shown = type == RQ_GGUF_CONTROL &&
                          rq_matches_any(token->spelling.data, rq_gguf_merged_pieces.shown);
    return is_shown ? RQ_GGUF_USER_DEFINED : type;
}

/* There must be one for each row of the embedding. */
static void add_tokens(rq_gguf_builder *header, const rq_tokenizer *tokenizer, size_t count,
                       bool merged) {
    rq_gguf_add_array(header, "tokenizer.ggml.tokens", RQ_GGUF_STRING, count);
    for (size_t id = 0; id < count; id++) {
        const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, (int64_t)id);
        char padding[32];
        snprintf(padding, sizeof padding, "[PAD%zu]", id);
        const rq_string text = !token   ? rq_string_of(padding)
                               : merged ? token->spelling
                                        : text_of(tokenizer, (int64_t)id);
        rq_gguf_put_text(header, text.data, text.size);
    }
    rq_gguf_add_array(header, "tokenizer.ggml.token_type", RQ_GGUF_I32, count);
    for (size_t id = 0; id < count; id++)
        rq_gguf_put_number(header, RQ_GGUF_I32,
                           (merged ? merged_type_of : type_of)(tokenizer, (int64_t)id));
}

/* Each is "a b" or a pair, which opening the tokenizer has checked. */
static bool add_merges(rq_gguf_builder *header, const cJSON *merges, rq_error *error) {
    rq_gguf_add_array(header, "tokenizer.ggml.merges", RQ_GGUF_STRING,
                      (size_t)cJSON_GetArraySize(merges));
    for (const cJSON *merge = merges ? merges->child : NULL; merge; merge = merge->next) {
        rq_arena scratch = {0};
        const char *text = cJSON_IsString(merge) ? merge->valuestring
                                                 : rq_arena_printf(&scratch, error, "%s %s",
                                                                   merge->child->valuestring,
                                                                   merge->child->next->valuestring);
        if (text)
            rq_gguf_put_text(header, text, strlen(text));
        rq_arena_free(&scratch);
        if (!text)
            return false;
    }
    return true;
}

static bool add_listed(rq_gguf_export *job, const char *kind, rq_error *error) {
    rq_gguf_add_text(&job->header, "tokenizer.ggml.model", kind);
    cJSON *json;
    const bool ok =
        rq_tokenizer_document(&job->sides, &json, NULL, error) &&
        add_merges(&job->header, rq_json_get(rq_json_get(json, "model"), "merges"), error);
    cJSON_Delete(json);
    return ok;
}

/* llama.cpp merges the pair that makes the token of the highest score. */
static bool add_scored(rq_gguf_export *job, rq_error *error) {
    const rq_merges *merges = &job->tokenizer->merges;
    const size_t count = job->model->architecture.vocabulary;
    int32_t *ranks = rq_arena_alloc(job->plan->arena, count, sizeof *ranks, error);
    if (!ranks)
        return false;
    for (int32_t rank = merges->count; rank > 0; rank--)
        ranks[merges->merged_ids[rank]] = rank;
    rq_gguf_add_text(&job->header, "tokenizer.ggml.model", "llama");
    rq_gguf_add_array(&job->header, "tokenizer.ggml.scores", RQ_GGUF_F32, count);
    for (size_t id = 0; id < count; id++)
        rq_gguf_put_number(&job->header, RQ_GGUF_F32, -(ranks[id] ? ranks[id] : merges->count + 1));
    return true;
}

static void add_role(rq_gguf_export *job, const char *role, int64_t id) {
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", role);
    if (id >= 0 && (size_t)id < job->model->architecture.vocabulary)
        rq_gguf_add_number(&job->header, key, RQ_GGUF_U32, (double)id);
}

static int64_t configured(const rq_gguf_export *job, const char *key) {
    uint64_t id;
    return rq_json_uint(rq_config_get(job->plan->source->config, key), &id) ? (int64_t)id : -1;
}

static bool add_stop(const rq_gguf_export *job, rq_tokens *stops, int32_t id, rq_error *error) {
    for (size_t i = 0; i < stops->count; i++)
        if (stops->ids[i] == id)
            return true;
    return id < 0 || (size_t)id >= job->model->architecture.vocabulary ||
           rq_tokens_append(stops, &id, 1, job->plan->arena, error);
}

/* Each once, and the tokenizer's own first. */
static bool list_stops(const rq_gguf_export *job, rq_tokens *stops, rq_error *error) {
    rq_tokens all;
    *stops = (rq_tokens){0};
    bool ok = rq_stop_tokens(job->plan->source, job->tokenizer, job->plan->arena, &all, error) &&
              add_stop(job, stops, job->tokenizer->eos, error);
    for (size_t i = 0; ok && i < all.count; i++)
        ok = add_stop(job, stops, all.ids[i], error);
    return ok;
}

static bool is_known_by_sight(const rq_gguf_export *job, int32_t id) {
    const rq_token *token = rq_vocabulary_token(&job->tokenizer->vocabulary, id);
    char text[64];
    snprintf(text, sizeof text, "%.*s", token ? (int)token->spelling.size : 0,
             token ? token->spelling.data : "");
    return rq_matches_any(text, rq_gguf_stops_by_sight);
}

/* Each stop takes the next of the roles at which llama.cpp stops, unless it needs none. The first
 * role is also the token that is put after a text, where there is a `suffix`. */
static bool add_stops(rq_gguf_export *job, int32_t suffix, rq_error *error) {
    rq_tokens stops;
    if (!list_stops(job, &stops, error))
        return false;
    if (!stops.count && suffix < 0)
        return rq_fail(error,
                       "%s: it names no token that ends a text, so llama.cpp would choose one; "
                       "set eos_token_id in the source's config.json",
                       job->sides.path);
    const int32_t eos = suffix >= 0 ? suffix : stops.ids[0];
    size_t role = 0;
    add_role(job, rq_gguf_stop_roles[role++], eos);
    rq_gguf_add_array(&job->header, RQ_GGUF_STOPS_KEY, RQ_GGUF_I32, stops.count);
    for (size_t i = 0; i < stops.count; i++)
        rq_gguf_put_number(&job->header, RQ_GGUF_I32, stops.ids[i]);
    for (size_t i = 0; i < stops.count; i++) {
        if (stops.ids[i] == eos || is_known_by_sight(job, stops.ids[i]))
            continue;
        if (role == RQ_GGUF_STOP_ROLES)
            return rq_fail(
                error,
                "%s: llama.cpp cannot be told to stop at all of its %zu tokens that end a reply; "
                "list at most %d under eos_token_id",
                job->sides.path, stops.count, RQ_GGUF_STOP_ROLES);
        add_role(job, rq_gguf_stop_roles[role++], stops.ids[i]);
    }
    return true;
}

static bool add_roles(rq_gguf_export *job, rq_error *error) {
    const rq_tokenizer *tokenizer = job->tokenizer;
    const rq_tokens *prefix = &tokenizer->prefix, *suffix = &tokenizer->suffix;
    const int32_t bos = prefix->count == 1 ? prefix->ids[0] : tokenizer->bos;
    if (prefix->count > 1 && !rq_gguf_add_long_prefix(job, error))
        return false;
    if (suffix->count > 1)
        return rq_fail(error,
                       "%s: its tokenizer puts several tokens after a text, and "
                       "llama.cpp at most one; " RQ_OTHER_TARGETS,
                       job->sides.path);
    add_role(job, "bos", bos >= 0 ? bos : configured(job, "bos_token_id"));
    add_role(job, "unknown", tokenizer->merges.unknown_id);
    add_role(job, "padding", configured(job, "pad_token_id"));
    rq_gguf_add_number(&job->header, "tokenizer.ggml.add_bos_token", RQ_GGUF_BOOL,
                       prefix->count == 1);
    rq_gguf_add_number(&job->header, "tokenizer.ggml.add_eos_token", RQ_GGUF_BOOL,
                       suffix->count > 0);
    return add_stops(job, suffix->count ? suffix->ids[0] : -1, error);
}

static bool add_all(rq_gguf_export *job, rq_error *error) {
    const rq_tokenizer *tokenizer = job->tokenizer;
    const size_t count = job->model->architecture.vocabulary;
    /* transformers numbers a pad_token that no file does, even past the embedding. */
    for (size_t id = count; id < tokenizer->vocabulary.id_limit; id++) {
        const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, (int64_t)id);
        if (token && !token->is_added)
            return rq_fail(error, "%s: the tokenizer has an id of %zu, but the embedding %zu rows",
                           job->sides.path, id, count);
    }
    const bool merged = rq_gguf_lists_piece_merges(tokenizer);
    add_tokens(&job->header, tokenizer, count, merged);
    const bool ok = merged ? add_listed(job, rq_gguf_merged_pieces.name, error)
                    : is_sentencepiece(tokenizer) ? add_scored(job, error)
                                                  : add_listed(job, "gpt2", error);
    return ok && rq_gguf_add_splitting(job, error) && add_roles(job, error);
}

/* In any form, even one that we cannot read. */
static bool find_tokenizer(const rq_gguf_export *job, bool *found, rq_error *error) {
    static const char *const names[] = {"tokenizer.json", "tokenizer.model", RQ_RANK_FILE,
                                        "vocab.json", "tekken.json"};
    *found = false;
    bool ok = true;
    for (size_t i = 0; ok && !*found && i < RQ_COUNT(names); i++) {
        rq_arena scratch = {0};
        rq_side_file file;
        ok = rq_side_find(&job->sides, names[i], &scratch, &file, error);
        *found = ok && (rq_side_is_found(&file) || file.why_absent);
        rq_arena_free(&scratch);
    }
    return ok;
}

bool rq_gguf_open_tokenizer(const rq_gguf_export *job, rq_tokenizer **tokenizer, rq_error *error) {
    bool found;
    *tokenizer = NULL;
    return find_tokenizer(job, &found, error) &&
           (!found || (*tokenizer = rq_tokenizer_open(&job->sides, error)) ||
            rq_fail_in(error, "a GGUF holds its tokenizer, so use requant-export --to hf and then "
                              "llama.cpp's convert_hf_to_gguf.py for one that we cannot read"));
}

bool rq_gguf_add_tokenizer(rq_gguf_export *job, rq_error *error) {
    if (job->tokenizer)
        return add_all(job, error);
    rq_warn(job->plan->observer, "%s has no tokenizer, so the file will take only token ids",
            job->sides.path);
    rq_gguf_add_text(&job->header, "tokenizer.ggml.model", "none");
    return true;
}
