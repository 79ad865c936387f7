/* tokenizer.json and tokenizer_config.json, from the keys under "tokenizer.". */
#include <stdio.h>
#include <string.h>

#include "formats/gguf/pieces.h"
#include "formats/gguf/vocabulary.h"

#define SPACE_MARK "\u2581"

static const rq_gguf_value *key(const rq_gguf_model *model, const char *rest) {
    char full[64];
    snprintf(full, sizeof full, "tokenizer.ggml.%s", rest);
    return rq_gguf_find(model->header, full);
}

static bool is_sentencepiece(const rq_gguf_model *model) {
    const char *kind = rq_gguf_text(key(model, "model"));
    return kind && strcmp(kind, "llama") == 0 && key(model, "tokens");
}

/* llama.cpp takes Llama 2's ids where such a file names none. */
static double usual_id(const rq_gguf_model *model, const char *role) {
    static const char *const roles[] = {"unknown", "bos", "eos"};
    for (size_t id = 0; id < RQ_COUNT(roles); id++)
        if (strcmp(role, roles[id]) == 0 && is_sentencepiece(model))
            return (double)id;
    return -1;
}

long rq_gguf_token_id(const rq_gguf_model *model, const char *role) {
    char rest[32];
    snprintf(rest, sizeof rest, "%s_token_id", role);
    const rq_gguf_value *named = key(model, rest), *tokens = key(model, "tokens");
    const double limit = tokens ? (double)tokens->count : INT32_MAX;
    const double id = named ? named->number : usual_id(model, role);
    return id >= 0 && id < limit ? (long)id : -1;
}

static double type_of(const rq_gguf_vocabulary *vocabulary, size_t id) {
    return vocabulary->types ? vocabulary->types[id] : RQ_GGUF_NORMAL;
}

static bool is_added(const rq_gguf_vocabulary *vocabulary, size_t id) {
    return type_of(vocabulary, id) >= RQ_GGUF_UNKNOWN &&
           type_of(vocabulary, id) <= RQ_GGUF_USER_DEFINED;
}

bool rq_gguf_is_control(const rq_gguf_vocabulary *vocabulary, size_t id,
                        const char *const *patterns) {
    return type_of(vocabulary, id) == RQ_GGUF_CONTROL && vocabulary->tokens[id] &&
           rq_matches_any(vocabulary->tokens[id], patterns);
}

/* An array with a number for each token, or NULL if it is absent. */
static bool load_by_token(const double **numbers, const rq_gguf_model *model, const char *name,
                          rq_arena *arena, rq_error *error) {
    const rq_gguf_value *tokens = key(model, "tokens"), *value = key(model, name);
    *numbers = NULL;
    if (value && value->count != tokens->count)
        return rq_fail(error, "%s: %s and %s differ in length", model->header->file.path,
                       tokens->key, value->key);
    return !value || (*numbers = rq_gguf_load_numbers(model->header, value, arena, error));
}

bool rq_gguf_load_vocabulary(rq_gguf_vocabulary *vocabulary, const rq_gguf_model *model,
                             rq_arena *arena, rq_error *error) {
    const rq_gguf_value *tokens = key(model, "tokens");
    *vocabulary = (rq_gguf_vocabulary){0};
    if (!tokens)
        return true;
    if (!load_by_token(&vocabulary->types, model, "token_type", arena, error) ||
        !(vocabulary->tokens = rq_gguf_load_strings(model->header, tokens, arena, error)))
        return false;
    vocabulary->count = tokens->count;
    while (vocabulary->count && type_of(vocabulary, vocabulary->count - 1) == RQ_GGUF_UNUSED)
        vocabulary->count--;
    return true;
}

static const char *token_for(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary,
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

/* NULL for a tokenizer that is not byte-level BPE with a splitting that we know. */
static const rq_pre_tokenizer *splitting_of(const rq_gguf_model *model) {
    const char *kind = rq_gguf_text(key(model, "model")), *name = rq_gguf_text(key(model, "pre"));
    if (!kind || strcmp(kind, "gpt2") != 0 || !key(model, "tokens"))
        return NULL;
    return rq_find_pre_tokenizer(name && *name ? name : "default");
}

static bool explain_absence(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                            rq_error *error) {
    const char *kind = rq_gguf_text(key(model, "model")), *name = rq_gguf_text(key(model, "pre"));
    if (!kind || !key(model, "tokens"))
        return true;
    if (strcmp(kind, "gpt2") == 0)
        file->why_absent =
            rq_arena_printf(arena, error, "the pre-tokenizer '%s' is not supported", name);
    else
        file->why_absent = rq_arena_printf(
            arena, error, "the tokenizer '%s' is not supported, only 'gpt2' and 'llama'", kind);
    return file->why_absent;
}

bool rq_gguf_tokenizer_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                              rq_error *error) {
    static const char *const roles[][2] = {{"bos", "bos_token"},
                                           {"eos", "eos_token"},
                                           {"unknown", "unk_token"},
                                           {"padding", "pad_token"}};
    rq_gguf_vocabulary vocabulary;
    if (!splitting_of(model) && !is_sentencepiece(model))
        return true;
    if (!rq_gguf_load_vocabulary(&vocabulary, model, arena, error))
        return false;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "tokenizer_class", "PreTrainedTokenizerFast");
    rq_json_add_bool(&json, json.root, "clean_up_tokenization_spaces", false);
    /* transformers would cut an ordinary token out of every text, if it had a role. */
    for (size_t i = 0; i < RQ_COUNT(roles); i++) {
        const char *token = token_for(model, &vocabulary, roles[i][0]);
        const bool is_named =
            token && is_added(&vocabulary, (size_t)rq_gguf_token_id(model, roles[i][0]));
        rq_json_add_string(&json, json.root, roles[i][1], is_named ? token : NULL);
    }
    return (file->data = rq_json_finish(&json, true, arena, error));
}

static cJSON *add_step(rq_json_builder *json, cJSON *parent, const char *name, const char *type) {
    cJSON *step = rq_json_add_object(json, parent, name);
    rq_json_add_string(json, step, "type", type);
    return step;
}

static void add_byte_level(rq_json_builder *json, cJSON *parent, const char *name) {
    cJSON *step = add_step(json, parent, name, "ByteLevel");
    rq_json_add_bool(json, step, "add_prefix_space", false);
    rq_json_add_bool(json, step, "trim_offsets", false);
    rq_json_add_bool(json, step, "use_regex", false);
}

static void add_splitting(rq_json_builder *json, const rq_gguf_model *model,
                          const rq_pre_tokenizer *splitting) {
    if (rq_gguf_size(key(model, "normalizer.nfc"), splitting->nfc))
        add_step(json, json->root, "normalizer", "NFC");
    cJSON *sequence = add_step(json, json->root, "pre_tokenizer", "Sequence");
    cJSON *steps = rq_json_add_array(json, sequence, "pretokenizers");
    for (const char *const *pattern = splitting->patterns; *pattern; pattern++) {
        cJSON *step = add_step(json, steps, NULL, "Split");
        rq_json_add_string(json, rq_json_add_object(json, step, "pattern"), "Regex", *pattern);
        rq_json_add_string(json, step, "behavior", "Isolated");
        rq_json_add_bool(json, step, "invert", false);
    }
    add_byte_level(json, steps, NULL);
    add_byte_level(json, json->root, "decoder");
}

static void add_replace(rq_json_builder *json, cJSON *steps, const char *from, const char *to) {
    cJSON *step = add_step(json, steps, NULL, "Replace");
    rq_json_add_string(json, rq_json_add_object(json, step, "pattern"), "String", from);
    rq_json_add_string(json, step, "content", to);
}

/* NULL unless our own export has recorded a Metaspace's. */
static const char *prepend_scheme(const rq_gguf_model *model) {
    const char *scheme = rq_gguf_text(key(model, "metaspace.prepend_scheme"));
    return scheme && rq_matches_any(scheme, (const char *[]){"first", "always", NULL}) ? scheme
                                                                                       : NULL;
}

static bool prepends_space(const rq_gguf_model *model) {
    return prepend_scheme(model) || rq_gguf_size(key(model, "add_space_prefix"), true);
}

/* Without a scheme, a space goes before the text and after each added token, or nowhere. */
static void add_prepending(rq_json_builder *json, const rq_gguf_model *model) {
    if (prepend_scheme(model)) {
        cJSON *step = add_step(json, json->root, "pre_tokenizer", "Metaspace");
        rq_json_add_string(json, step, "replacement", SPACE_MARK);
        rq_json_add_string(json, step, "prepend_scheme", prepend_scheme(model));
        rq_json_add_bool(json, step, "split", false);
        return;
    }
    cJSON *steps = rq_json_add_array(json, add_step(json, json->root, "normalizer", "Sequence"),
                                     "normalizers");
    if (prepends_space(model))
        rq_json_add_string(json, add_step(json, steps, NULL, "Prepend"), "prepend", SPACE_MARK);
    add_replace(json, steps, " ", SPACE_MARK);
}

static void add_space_marks(rq_json_builder *json, const rq_gguf_model *model) {
    add_prepending(json, model);
    cJSON *steps =
        rq_json_add_array(json, add_step(json, json->root, "decoder", "Sequence"), "decoders");
    add_replace(json, steps, SPACE_MARK, " ");
    add_step(json, steps, NULL, "ByteFallback");
    add_step(json, steps, NULL, "Fuse");
    cJSON *strip = add_step(json, steps, NULL, "Strip");
    rq_json_add_string(json, strip, "content", " ");
    rq_json_add_uint(json, strip, "start", prepends_space(model));
    rq_json_add_uint(json, strip, "stop", 0);
}

/* How many times a token repeats `unit`, where it is two or more of that and nothing else. */
static size_t run_length(const char *token, const char *unit) {
    size_t length = 0;
    for (; rq_starts_with(token, unit); token += strlen(unit))
        length++;
    return length > 1 && !*token ? length : 0;
}

/* llama.cpp's converter writes Gemma's runs of space marks as user-defined runs of spaces. They get
 * their own spelling back, unless the file has runs with that spelling too. */
static bool restore_runs(rq_gguf_vocabulary *vocabulary, rq_arena *arena, rq_error *error) {
    for (size_t id = 0; id < vocabulary->count; id++)
        if (run_length(vocabulary->tokens[id], SPACE_MARK))
            return true;
    for (size_t id = 0; id < vocabulary->count; id++) {
        const size_t length = run_length(vocabulary->tokens[id], " ");
        if (!length || type_of(vocabulary, id) != RQ_GGUF_USER_DEFINED)
            continue;
        char *end = rq_arena_alloc(arena, length + 1, strlen(SPACE_MARK), error);
        if (!(vocabulary->tokens[id] = end))
            return false;
        for (size_t i = 0; i < length; i++)
            end = stpcpy(end, SPACE_MARK);
    }
    return true;
}

/* With `seeks_runs`, runs of space marks are sought once the text's spaces are marks too. */
static void add_added_tokens(rq_json_builder *json, const rq_gguf_vocabulary *vocabulary,
                             bool seeks_runs) {
    static const char *const unset[] = {"single_word", "lstrip", "rstrip"};
    cJSON *list = rq_json_add_array(json, json->root, "added_tokens");
    for (size_t id = 0; id < vocabulary->count; id++) {
        if (!is_added(vocabulary, id) || !*vocabulary->tokens[id])
            continue;
        cJSON *token = rq_json_add_object(json, list, NULL);
        rq_json_add_uint(json, token, "id", id);
        rq_json_add_string(json, token, "content", vocabulary->tokens[id]);
        for (size_t i = 0; i < RQ_COUNT(unset); i++)
            rq_json_add_bool(json, token, unset[i], false);
        rq_json_add_bool(json, token, "normalized",
                         seeks_runs && run_length(vocabulary->tokens[id], SPACE_MARK));
        rq_json_add_bool(json, token, "special", type_of(vocabulary, id) != RQ_GGUF_USER_DEFINED);
    }
}

static void add_piece(rq_json_builder *json, cJSON *pieces, const char *kind, const char *id) {
    if (!id)
        return;
    cJSON *piece = rq_json_add_object(json, rq_json_add_object(json, pieces, NULL), kind);
    rq_json_add_string(json, piece, "id", id);
    rq_json_add_uint(json, piece, "type_id", 0);
}

/* The tokens that go around a text. */
static void add_post_processor(rq_json_builder *json, const rq_gguf_model *model,
                               const rq_gguf_vocabulary *vocabulary, bool adds_bos) {
    const char *roles[] = {"bos", "eos"};
    const char *around[] = {
        rq_gguf_size(key(model, "add_bos_token"), adds_bos) ? token_for(model, vocabulary, "bos")
                                                            : NULL,
        rq_gguf_size(key(model, "add_eos_token"), false) ? token_for(model, vocabulary, "eos")
                                                         : NULL,
    };
    cJSON *step = add_step(json, json->root, "post_processor", "TemplateProcessing");
    for (int texts = 1; texts <= 2; texts++) {
        cJSON *pieces = rq_json_add_array(json, step, texts == 1 ? "single" : "pair");
        for (int text = 0; text < texts; text++) {
            add_piece(json, pieces, "SpecialToken", around[0]);
            add_piece(json, pieces, "Sequence", text ? "B" : "A");
            add_piece(json, pieces, "SpecialToken", around[1]);
        }
    }
    cJSON *specials = rq_json_add_object(json, step, "special_tokens");
    for (size_t i = 0; i < RQ_COUNT(around); i++) {
        if (!around[i] || rq_json_get(specials, around[i]))
            continue;
        cJSON *special = rq_json_add_object(json, specials, around[i]);
        rq_json_add_string(json, special, "id", around[i]);
        rq_json_add_uint(json, rq_json_add_array(json, special, "ids"), NULL,
                         (size_t)rq_gguf_token_id(model, roles[i]));
        rq_json_add_string(json, rq_json_add_array(json, special, "tokens"), NULL, around[i]);
    }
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
    const rq_gguf_value *stored = key(model, "merges");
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
    const double *scores;
    rq_piece *pieces = rq_arena_alloc(arena, vocabulary->count, sizeof *pieces, error);
    if (!pieces || !load_by_token(&scores, model, "scores", arena, error))
        return false;
    size_t count = 0;
    for (size_t id = 0; id < vocabulary->count; id++)
        if (type_of(vocabulary, id) == RQ_GGUF_NORMAL)
            pieces[count++] = (rq_piece){vocabulary->tokens[id], scores ? scores[id] : 0, id};
    return rq_add_piece_merges(json, list, pieces, count, why_not, arena, error);
}

bool rq_gguf_tokenizer(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                       rq_error *error) {
    const rq_pre_tokenizer *splitting = splitting_of(model);
    if (!splitting && !is_sentencepiece(model))
        return explain_absence(model, arena, file, error);
    rq_gguf_vocabulary vocabulary;
    if (!rq_gguf_load_vocabulary(&vocabulary, model, arena, error))
        return false;
    if (!all_are_text(vocabulary.tokens, vocabulary.count)) {
        file->why_absent = NOT_TEXT;
        return true;
    }
    const bool seeks_runs = !splitting && !prepends_space(model);
    if (seeks_runs && !restore_runs(&vocabulary, arena, error))
        return false;

    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "version", "1.0");
    add_added_tokens(&json, &vocabulary, seeks_runs);
    add_post_processor(&json, model, &vocabulary, !splitting || splitting->adds_bos);
    cJSON *bpe = add_step(&json, json.root, "model", "BPE");
    if (splitting) {
        add_splitting(&json, model, splitting);
        rq_json_add_bool(&json, bpe, "ignore_merges", splitting->ignore_merges);
    } else {
        add_space_marks(&json, model);
        rq_json_add_bool(&json, bpe, "byte_fallback", true);
        rq_json_add_bool(&json, bpe, "fuse_unk", true);
        rq_json_add_string(&json, bpe, "unk_token", token_for(model, &vocabulary, "unknown"));
    }
    cJSON *ids = rq_json_add_object(&json, bpe, "vocab");
    for (size_t id = 0; id < vocabulary.count; id++)
        rq_json_add_uint(&json, ids, vocabulary.tokens[id], id);
    cJSON *list = rq_json_add_array(&json, bpe, "merges");
    const bool ok =
        splitting
            ? add_listed_merges(&json, list, model, &file->why_absent, arena, error)
            : add_scored_merges(&json, list, model, &vocabulary, &file->why_absent, arena, error);
    if (ok && !file->why_absent)
        return (file->data = rq_json_finish(&json, false, arena, error));
    cJSON_Delete(json.root);
    return ok;
}
