/* The side files about text, from the keys under "tokenizer.". */
#include <stdio.h>
#include <string.h>

#include "formats/gguf/model.h"
#include "formats/gguf/pre_tokenizers.h"

struct vocabulary {
    const char **tokens;
    const double *types; /* NULL where all are normal */
    size_t count;        /* without the padding at the end */
};

static const rq_gguf_value *key(const rq_gguf_model *model, const char *rest) {
    char full[64];
    snprintf(full, sizeof full, "tokenizer.ggml.%s", rest);
    return rq_gguf_find(model->header, full);
}

long rq_gguf_token_id(const rq_gguf_model *model, const char *role) {
    char rest[32];
    snprintf(rest, sizeof rest, "%s_token_id", role);
    const rq_gguf_value *id = key(model, rest), *tokens = key(model, "tokens");
    const double limit = tokens ? (double)tokens->count : INT32_MAX;
    return id && id->number >= 0 && id->number < limit ? (long)id->number : -1;
}

static double type_of(const struct vocabulary *vocabulary, size_t id) {
    return vocabulary->types ? vocabulary->types[id] : RQ_GGUF_NORMAL;
}

static bool load_vocabulary(struct vocabulary *vocabulary, const rq_gguf_model *model,
                            rq_arena *arena, rq_error *error) {
    const rq_gguf_value *tokens = key(model, "tokens"), *types = key(model, "token_type");
    *vocabulary = (struct vocabulary){0};
    if (!tokens)
        return true;
    if (types && types->count != tokens->count)
        return rq_fail(error, "%s: %s and %s differ in length", model->header->file.path,
                       tokens->key, types->key);
    if (!(vocabulary->tokens = rq_gguf_load_strings(model->header, tokens, arena, error)) ||
        (types && !(vocabulary->types = rq_gguf_load_numbers(model->header, types, arena, error))))
        return false;
    vocabulary->count = tokens->count;
    while (vocabulary->count && type_of(vocabulary, vocabulary->count - 1) == RQ_GGUF_UNUSED)
        vocabulary->count--;
    return true;
}

static const char *token_for(const rq_gguf_model *model, const struct vocabulary *vocabulary,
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

/* GGUF has no list of the tokens that end a reply, so llama.cpp also knows them by sight. */
bool rq_gguf_generation_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                               rq_error *error) {
    static const char *const endings[] = {"<|im_end|>", "<|endoftext|>",   "<|eot_id|>",
                                          "<|eom_id|>", "<|end_of_text|>", NULL};
    const long named[] = {rq_gguf_token_id(model, "eos"), rq_gguf_token_id(model, "eot"),
                          rq_gguf_token_id(model, "eom")};
    struct vocabulary vocabulary;
    if (named[0] < 0)
        return true;
    if (!load_vocabulary(&vocabulary, model, arena, error))
        return false;
    rq_json_builder json = rq_json_begin();
    rq_gguf_add_token_ids(model, &json);
    cJSON *ids = rq_json_add_array(&json, json.root, "eos_token_id");
    rq_json_add_uint(&json, ids, NULL, (size_t)named[0]);
    for (long id = 0; (size_t)id < vocabulary.count; id++) {
        const char *token = vocabulary.tokens[id];
        const bool ends = token && type_of(&vocabulary, (size_t)id) == RQ_GGUF_CONTROL &&
                          rq_matches_any(token, endings);
        if (id != named[0] && (ends || id == named[1] || id == named[2]))
            rq_json_add_uint(&json, ids, NULL, (size_t)id);
    }
    return (file->data = rq_json_finish(&json, true, arena, error));
}

bool rq_gguf_chat_template(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                           rq_error *error) {
    const rq_gguf_value *value = rq_gguf_find(model->header, "tokenizer.chat_template");
    if (!value || value->is_array)
        return true;
    const char **text = rq_gguf_load_strings(model->header, value, arena, error);
    if (text && !(file->data = *text))
        file->why_absent = "it is not UTF-8 text";
    return text;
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
            arena, error, "the tokenizer '%s'%s is not supported, only BPE ('gpt2')", kind,
            strcmp(kind, "llama") == 0 ? " (SentencePiece)" : "");
    return file->why_absent;
}

bool rq_gguf_tokenizer_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                              rq_error *error) {
    static const char *const roles[][2] = {{"bos", "bos_token"},
                                           {"eos", "eos_token"},
                                           {"unknown", "unk_token"},
                                           {"padding", "pad_token"}};
    struct vocabulary vocabulary;
    if (!splitting_of(model))
        return true;
    if (!load_vocabulary(&vocabulary, model, arena, error))
        return false;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "tokenizer_class", "PreTrainedTokenizerFast");
    rq_json_add_bool(&json, json.root, "clean_up_tokenization_spaces", false);
    for (size_t i = 0; i < RQ_COUNT(roles); i++)
        rq_json_add_string(&json, json.root, roles[i][1],
                           token_for(model, &vocabulary, roles[i][0]));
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

static void add_splitting(rq_json_builder *json, const rq_pre_tokenizer *splitting) {
    if (splitting->nfc)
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

static void add_added_tokens(rq_json_builder *json, const struct vocabulary *vocabulary) {
    static const char *const unset[] = {"single_word", "lstrip", "rstrip", "normalized"};
    cJSON *list = rq_json_add_array(json, json->root, "added_tokens");
    for (size_t id = 0; id < vocabulary->count; id++) {
        const double type = type_of(vocabulary, id);
        if (!(type >= RQ_GGUF_UNKNOWN && type <= RQ_GGUF_USER_DEFINED) || !*vocabulary->tokens[id])
            continue;
        cJSON *token = rq_json_add_object(json, list, NULL);
        rq_json_add_uint(json, token, "id", id);
        rq_json_add_string(json, token, "content", vocabulary->tokens[id]);
        for (size_t i = 0; i < RQ_COUNT(unset); i++)
            rq_json_add_bool(json, token, unset[i], false);
        rq_json_add_bool(json, token, "special", type != RQ_GGUF_USER_DEFINED);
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
                               const struct vocabulary *vocabulary, bool adds_bos) {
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

bool rq_gguf_tokenizer(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                       rq_error *error) {
    const rq_pre_tokenizer *splitting = splitting_of(model);
    if (!splitting)
        return explain_absence(model, arena, file, error);
    const rq_gguf_value *stored = key(model, "merges");
    const size_t merge_count = stored ? stored->count : 0;
    const char **merges = NULL;
    struct vocabulary vocabulary;
    if (!load_vocabulary(&vocabulary, model, arena, error) ||
        (stored && !(merges = rq_gguf_load_strings(model->header, stored, arena, error))))
        return false;
    if (!all_are_text(vocabulary.tokens, vocabulary.count) || !all_are_text(merges, merge_count)) {
        file->why_absent = "some of its tokens are not UTF-8 text";
        return true;
    }

    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "version", "1.0");
    add_added_tokens(&json, &vocabulary);
    add_splitting(&json, splitting);
    add_post_processor(&json, model, &vocabulary, splitting->adds_bos);
    cJSON *bpe = add_step(&json, json.root, "model", "BPE");
    rq_json_add_bool(&json, bpe, "ignore_merges", splitting->ignore_merges);
    cJSON *ids = rq_json_add_object(&json, bpe, "vocab");
    for (size_t id = 0; id < vocabulary.count; id++)
        rq_json_add_uint(&json, ids, vocabulary.tokens[id], id);
    cJSON *list = rq_json_add_array(&json, bpe, "merges");
    for (size_t i = 0; i < merge_count; i++)
        rq_json_add_string(&json, list, NULL, merges[i]);
    return (file->data = rq_json_finish(&json, false, arena, error));
}
