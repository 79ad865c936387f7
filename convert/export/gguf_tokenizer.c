/* The keys under "tokenizer.". */
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/config.h"
#include "formats/gguf/pre_tokenizers.h"
#include "runtime/generate.h"
#include "runtime/text/chat.h"
#include "runtime/text/pipeline.h"

#define UNNAMED_SPLITTING \
    "GGUF has no name for how this tokenizer splits text, so llama.cpp may give other token ids"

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
    return token->is_special ? RQ_GGUF_CONTROL
           : token->is_added ? RQ_GGUF_USER_DEFINED
                             : RQ_GGUF_NORMAL;
}

/* There must be one for each row of the embedding. */
static void add_tokens(rq_gguf_builder *header, const rq_tokenizer *tokenizer, size_t count) {
    rq_gguf_add_array(header, "tokenizer.ggml.tokens", RQ_GGUF_STRING, count);
    for (size_t id = 0; id < count; id++) {
        const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, (int64_t)id);
        char padding[32];
        snprintf(padding, sizeof padding, "[PAD%zu]", id);
        const rq_string text = token ? token->spelling : rq_string_of(padding);
        rq_gguf_put_text(header, text.data, text.size);
    }
    rq_gguf_add_array(header, "tokenizer.ggml.token_type", RQ_GGUF_I32, count);
    for (size_t id = 0; id < count; id++)
        rq_gguf_put_number(header, RQ_GGUF_I32, type_of(tokenizer, (int64_t)id));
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

static void add_splitting(rq_gguf_export *job, const rq_tokenizer *tokenizer) {
    const char *patterns[RQ_MAX_SPLIT_STEPS + 1] = {0};
    for (size_t i = 0; i < tokenizer->splitter.count; i++)
        patterns[i] = tokenizer->splitter.steps[i].source;
    const rq_pre_tokenizer *known =
        rq_match_pre_tokenizer(patterns, tokenizer->merges.prefers_whole_words);
    if (!known)
        rq_warn(job->shipment->observer, UNNAMED_SPLITTING);
    rq_gguf_add_text(&job->header, "tokenizer.ggml.pre", known ? known->names[0] : "default");
}

static bool add_byte_level(rq_gguf_export *job, const rq_side_source *files,
                           const rq_tokenizer *tokenizer, rq_error *error) {
    rq_gguf_add_text(&job->header, "tokenizer.ggml.model", "gpt2");
    add_splitting(job, tokenizer);
    cJSON *json;
    const bool ok =
        rq_side_json(files, "tokenizer.json", true, &json, error) &&
        add_merges(&job->header, rq_json_get(rq_json_get(json, "model"), "merges"), error);
    cJSON_Delete(json);
    return ok;
}

/* llama.cpp merges the pair that makes the token of the highest score. */
static bool add_scores(rq_gguf_export *job, const rq_merges *merges, rq_error *error) {
    const size_t count = job->model->architecture.vocabulary;
    int32_t *ranks = rq_arena_alloc(job->shipment->arena, count, sizeof *ranks, error);
    if (!ranks)
        return false;
    for (int32_t rank = merges->count; rank > 0; rank--)
        ranks[merges->merged_ids[rank]] = rank;
    rq_gguf_add_array(&job->header, "tokenizer.ggml.scores", RQ_GGUF_F32, count);
    for (size_t id = 0; id < count; id++)
        rq_gguf_put_number(&job->header, RQ_GGUF_F32, -(ranks[id] ? ranks[id] : merges->count + 1));
    return true;
}

static bool add_sentencepiece(rq_gguf_export *job, const rq_tokenizer *tokenizer, rq_error *error) {
    const rq_splitter *splitter = &tokenizer->splitter;
    const bool prepends_at_times = splitter->prepending != RQ_PREPEND_NEVER;
    if (splitter->count || tokenizer->normalizer.nfc || tokenizer->merges.prefers_whole_words)
        rq_warn(job->shipment->observer, UNNAMED_SPLITTING);
    else if (prepends_at_times && !tokenizer->normalizer.prepends_mark)
        rq_warn(job->shipment->observer,
                "llama.cpp adds a space at the start and after each special token, "
                "even where this tokenizer adds none");
    rq_gguf_add_text(&job->header, "tokenizer.ggml.model", "llama");
    rq_gguf_add_text(&job->header, "tokenizer.ggml.pre", "default");
    rq_gguf_add_number(&job->header, "tokenizer.ggml.add_space_prefix", RQ_GGUF_BOOL,
                       prepends_at_times || tokenizer->normalizer.prepends_mark);
    return add_scores(job, &tokenizer->merges, error);
}

static void add_role(rq_gguf_export *job, const char *role, int64_t id) {
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", role);
    if (id >= 0 && (size_t)id < job->model->architecture.vocabulary)
        rq_gguf_add_number(&job->header, key, RQ_GGUF_U32, (double)id);
}

static int64_t configured(const rq_gguf_export *job, const char *key) {
    uint64_t id;
    return rq_json_uint(rq_config_get(job->shipment->source->config, key), &id) ? (int64_t)id : -1;
}

/* GGUF has three keys for the tokens that end a reply. */
static bool add_endings(rq_gguf_export *job, const rq_tokenizer *tokenizer, rq_error *error) {
    static const char *const roles[] = {"eos", "eot", "eom"};
    rq_tokens stops;
    if (!rq_stop_tokens(job->shipment->source, tokenizer, job->shipment->arena, &stops, error))
        return false;
    int32_t ids[] = {tokenizer->eos, -1, -1};
    for (size_t i = 0; i < stops.count; i++) {
        size_t role = 0;
        while (role < RQ_COUNT(ids) && ids[role] >= 0 && ids[role] != stops.ids[i])
            role++;
        if (role < RQ_COUNT(ids))
            ids[role] = stops.ids[i];
    }
    for (size_t role = 0; role < RQ_COUNT(roles); role++)
        add_role(job, roles[role], ids[role]);
    return true;
}

static bool add_roles(rq_gguf_export *job, const rq_tokenizer *tokenizer, rq_error *error) {
    const rq_tokens *prefix = &tokenizer->prefix, *suffix = &tokenizer->suffix;
    const int32_t bos = prefix->count ? prefix->ids[0] : tokenizer->bos;
    const bool adds_eos = suffix->count && suffix->ids[0] == tokenizer->eos;
    if (prefix->count > 1 || suffix->count > adds_eos)
        rq_warn(job->shipment->observer,
                "GGUF puts no more than a BOS and an EOS around a text, and this tokenizer does");
    add_role(job, "bos", bos >= 0 ? bos : configured(job, "bos_token_id"));
    add_role(job, "unknown", tokenizer->merges.unknown_id);
    add_role(job, "padding", configured(job, "pad_token_id"));
    rq_gguf_add_number(&job->header, "tokenizer.ggml.add_bos_token", RQ_GGUF_BOOL,
                       prefix->count > 0);
    rq_gguf_add_number(&job->header, "tokenizer.ggml.add_eos_token", RQ_GGUF_BOOL, adds_eos);
    return add_endings(job, tokenizer, error);
}

static bool add_all(rq_gguf_export *job, const rq_side_source *files, const rq_tokenizer *tokenizer,
                    rq_error *error) {
    const size_t count = job->model->architecture.vocabulary;
    for (size_t id = count; id < tokenizer->vocabulary.id_limit; id++)
        if (rq_vocabulary_token(&tokenizer->vocabulary, (int64_t)id))
            return rq_fail(error, "%s: the tokenizer has an id of %zu, but the embedding %zu rows",
                           files->path, id, count);
    add_tokens(&job->header, tokenizer, count);
    const char *template = NULL;
    const bool ok = (is_sentencepiece(tokenizer) ? add_sentencepiece(job, tokenizer, error)
                                                 : add_byte_level(job, files, tokenizer, error)) &&
                    add_roles(job, tokenizer, error) &&
                    rq_chat_template(files, job->shipment->arena, &template, error);
    if (template)
        rq_gguf_add_text(&job->header, "tokenizer.chat_template", template);
    return ok;
}

bool rq_gguf_add_tokenizer(rq_gguf_export *job, rq_error *error) {
    const rq_side_source files = rq_checkpoint_sides(job->shipment->source);
    rq_tokenizer *tokenizer = rq_tokenizer_open(&files, error);
    if (!tokenizer) {
        rq_warn(job->shipment->observer, "the file will have no tokenizer, and take only ids: %s",
                error->message);
        rq_gguf_add_text(&job->header, "tokenizer.ggml.model", "none");
        return true;
    }
    const bool ok = add_all(job, &files, tokenizer, error);
    rq_tokenizer_close(tokenizer);
    return ok;
}
