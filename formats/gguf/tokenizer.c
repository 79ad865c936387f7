/* tokenizer.json and tokenizer_config.json, from the keys under "tokenizer.". */
#include <string.h>

#include "formats/gguf/added_tokens.h"
#include "formats/gguf/pieces.h"
#include "formats/gguf/steps.h"
#include "formats/gguf/vocabulary.h"

/* NULL for a tokenizer that is not byte-level BPE with a splitting that we know. */
static const rq_pre_tokenizer *splitting_of(const rq_gguf_model *model) {
    const char *kind = rq_gguf_text(rq_gguf_tokenizer_key(model, "model")),
               *name = rq_gguf_text(rq_gguf_tokenizer_key(model, "pre"));
    if (!kind || strcmp(kind, "gpt2") != 0 || !rq_gguf_tokenizer_key(model, "tokens"))
        return NULL;
    return rq_find_pre_tokenizer(name && *name ? name : "default");
}

static bool explain_absence(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                            rq_error *error) {
    const char *kind = rq_gguf_text(rq_gguf_tokenizer_key(model, "model")),
               *name = rq_gguf_text(rq_gguf_tokenizer_key(model, "pre"));
    if (!kind || !rq_gguf_tokenizer_key(model, "tokens"))
        return true;
    if (strcmp(kind, "gpt2") == 0)
        file->why_absent =
            rq_arena_printf(arena, error, "the pre-tokenizer '%s' is not supported", name);
    else
        file->why_absent = rq_arena_printf(
            arena, error, "the tokenizer '%s' is not supported, only 'gpt2', 'llama' and '%s'",
            kind, rq_gguf_merged_pieces.name);
    return file->why_absent;
}

bool rq_gguf_tokenizer_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                              rq_error *error) {
    static const char *const roles[][2] = {{"bos", "bos_token"},
                                           {"eos", "eos_token"},
                                           {"unknown", "unk_token"},
                                           {"padding", "pad_token"}};
    rq_gguf_vocabulary vocabulary;
    if (!splitting_of(model) && !rq_gguf_has_pieces(model))
        return true;
    if (!rq_gguf_load_vocabulary(&vocabulary, model, arena, error))
        return false;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "tokenizer_class", "PreTrainedTokenizerFast");
    rq_json_add_bool(&json, json.root, "clean_up_tokenization_spaces", false);
    /* transformers would cut an ordinary token out of every text, if it had a role. */
    for (size_t i = 0; i < RQ_COUNT(roles); i++) {
        const char *token = rq_gguf_token_for(model, &vocabulary, roles[i][0]);
        const bool is_named =
            token && rq_gguf_is_added(&vocabulary, (size_t)rq_gguf_token_id(model, roles[i][0]));
        rq_json_add_string(&json, json.root, roles[i][1], is_named ? token : NULL);
    }
    return (file->data = rq_json_finish(&json, true, arena, error));
}

static void add_replace(rq_json_builder *json, cJSON *steps, const char *from, const char *to) {
    cJSON *step = rq_add_step(json, steps, NULL, "Replace");
    rq_json_add_string(json, rq_json_add_object(json, step, "pattern"), "String", from);
    rq_json_add_string(json, step, "content", to);
}

/* NULL unless our own export has recorded a Metaspace's. */
static const char *prepend_scheme(const rq_gguf_model *model) {
    const char *scheme = rq_gguf_text(rq_gguf_tokenizer_key(model, "metaspace.prepend_scheme"));
    return scheme && rq_matches_any(scheme, (const char *[]){"first", "always", NULL}) ? scheme
                                                                                       : NULL;
}

static bool prepends_space(const rq_gguf_model *model) {
    return prepend_scheme(model) ||
           (rq_gguf_has_scored_pieces(model) &&
            rq_gguf_size(rq_gguf_tokenizer_key(model, "add_space_prefix"), true));
}

/* Without a scheme, a space goes before the text and after each added token, or nowhere. */
static void add_prepending(rq_json_builder *json, const rq_gguf_model *model) {
    if (prepend_scheme(model)) {
        cJSON *step = rq_add_step(json, json->root, "pre_tokenizer", "Metaspace");
        rq_json_add_string(json, step, "replacement", RQ_GGUF_SPACE_MARK);
        rq_json_add_string(json, step, "prepend_scheme", prepend_scheme(model));
        rq_json_add_bool(json, step, "split", false);
        return;
    }
    cJSON *steps = rq_json_add_array(json, rq_add_step(json, json->root, "normalizer", "Sequence"),
                                     "normalizers");
    if (prepends_space(model))
        rq_json_add_string(json, rq_add_step(json, steps, NULL, "Prepend"), "prepend",
                           RQ_GGUF_SPACE_MARK);
    add_replace(json, steps, " ", RQ_GGUF_SPACE_MARK);
}

static void add_space_marks(rq_json_builder *json, const rq_gguf_model *model) {
    add_prepending(json, model);
    cJSON *steps =
        rq_json_add_array(json, rq_add_step(json, json->root, "decoder", "Sequence"), "decoders");
    add_replace(json, steps, RQ_GGUF_SPACE_MARK, " ");
    rq_add_step(json, steps, NULL, "ByteFallback");
    rq_add_step(json, steps, NULL, "Fuse");
    cJSON *strip = rq_add_step(json, steps, NULL, "Strip");
    rq_json_add_string(json, strip, "content", " ");
    rq_json_add_uint(json, strip, "start", prepends_space(model));
    rq_json_add_uint(json, strip, "stop", 0);
}

static bool all_are_text(const char *const *strings, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!strings[i])
            return false;
    return true;
}

static const char NOT_TEXT[] = "some of its tokens are not UTF-8 text";

static bool add_listed_merges(rq_json_builder *json, cJSON *list, const rq_gguf_model *model,
                              const char **why_not, rq_arena *arena, rq_error *error) {
    const rq_gguf_value *stored = rq_gguf_tokenizer_key(model, "merges");
    if (!stored)
        return true;
    const char **merges = rq_gguf_load_strings(model->header, stored, arena, error);
    if (merges && !all_are_text(merges, stored->count))
        *why_not = NOT_TEXT;
    for (size_t i = 0; merges && i < stored->count; i++)
        rq_json_add_string(json, list, NULL, merges[i]);
    return merges;
}

static bool add_scored_merges(rq_json_builder *json, cJSON *list, const rq_gguf_model *model,
                              const rq_gguf_vocabulary *vocabulary, const char **why_not,
                              rq_arena *arena, rq_error *error) {
    double *scores;
    rq_piece *pieces = rq_arena_alloc(arena, vocabulary->count, sizeof *pieces, error);
    if (!pieces || !rq_gguf_load_by_token(&scores, model, "scores", arena, error))
        return false;
    size_t count = 0;
    for (size_t id = 0; id < vocabulary->count; id++)
        if (rq_gguf_type_of_token(vocabulary, id) == RQ_GGUF_NORMAL)
            pieces[count++] = (rq_piece){vocabulary->tokens[id], scores ? scores[id] : 0, id};
    return rq_add_piece_merges(json, list, pieces, count, why_not, arena, error);
}

bool rq_gguf_tokenizer(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                       rq_error *error) {
    const rq_pre_tokenizer *splitting = splitting_of(model);
    if (!splitting && !rq_gguf_has_pieces(model))
        return explain_absence(model, arena, file, error);
    rq_gguf_vocabulary vocabulary;
    if (!rq_gguf_load_vocabulary(&vocabulary, model, arena, error))
        return false;
    if (!all_are_text(vocabulary.tokens, vocabulary.count)) {
        file->why_absent = NOT_TEXT;
        return true;
    }

    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "version", "1.0");
    if (!rq_gguf_translate_added(&json, model, &vocabulary,
                                 rq_gguf_has_scored_pieces(model) && !prepends_space(model),
                                 !splitting || splitting->adds_bos, arena, error)) {
        cJSON_Delete(json.root);
        return false;
    }
    cJSON *bpe = rq_add_step(&json, json.root, "model", "BPE");
    if (splitting) {
        if (rq_gguf_size(rq_gguf_tokenizer_key(model, "normalizer.nfc"), splitting->nfc))
            rq_add_step(&json, json.root, "normalizer", "NFC");
        rq_add_byte_level_steps(&json, splitting);
        rq_json_add_bool(&json, bpe, "ignore_merges", splitting->ignore_merges);
    } else {
        add_space_marks(&json, model);
        rq_json_add_bool(&json, bpe, "byte_fallback", true);
        rq_json_add_bool(&json, bpe, "fuse_unk", true);
        rq_json_add_string(&json, bpe, "unk_token",
                           rq_gguf_token_for(model, &vocabulary, "unknown"));
    }
    cJSON *ids = rq_json_add_object(&json, bpe, "vocab");
    for (size_t id = 0; id < vocabulary.count; id++)
        rq_json_add_uint(&json, ids, vocabulary.tokens[id], id);
    cJSON *list = rq_json_add_array(&json, bpe, "merges");
    const bool ok =
        !rq_gguf_has_scored_pieces(model)
            ? add_listed_merges(&json, list, model, &file->why_absent, arena, error)
            : add_scored_merges(&json, list, model, &vocabulary, &file->why_absent, arena, error);
    if (ok && !file->why_absent)
        return (file->data = rq_json_finish(&json, false, arena, error));
    cJSON_Delete(json.root);
    return ok;
}
