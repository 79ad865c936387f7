#include "formats/gguf/added_tokens.h"

#include <stdio.h>
#include <string.h>

#include "formats/gguf/steps.h"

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
        if (run_length(vocabulary->tokens[id], RQ_GGUF_SPACE_MARK))
            return true;
    for (size_t id = 0; id < vocabulary->count; id++) {
        const size_t length = run_length(vocabulary->tokens[id], " ");
        if (!length || rq_gguf_type_of_token(vocabulary, id) != RQ_GGUF_USER_DEFINED)
            continue;
        char *end = rq_arena_alloc(arena, length + 1, strlen(RQ_GGUF_SPACE_MARK), error);
        if (!(vocabulary->tokens[id] = end))
            return false;
        for (size_t i = 0; i < length; i++)
            end = stpcpy(end, RQ_GGUF_SPACE_MARK);
    }
    return true;
}

enum { STRIPS_LEFT = 1, STRIPS_RIGHT = 2 };

/* One of our own lists of ids. An absent one is empty. */
typedef struct id_list {
    const double *ids;
    size_t count;
} id_list;

static bool load_ids(id_list *list, const rq_gguf_model *model, const char *name,
                     const rq_gguf_vocabulary *vocabulary, rq_arena *arena, rq_error *error) {
    const rq_gguf_value *value = rq_gguf_find(model->header, name);
    *list = (id_list){.count = value ? value->count : 0};
    if (value && !(list->ids = rq_gguf_load_numbers(model->header, value, arena, error)))
        return false;
    for (size_t i = 0; i < list->count; i++)
        if (!(list->ids[i] >= 0 && list->ids[i] < (double)vocabulary->count))
            return rq_fail(error, "%s: %s has an id that no token has", model->header->file.path,
                           name);
    return true;
}

static bool has_stripping_name(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary) {
    bool has = rq_is_stripping_name(rq_gguf_text(rq_gguf_find(model->header, "general.name")));
    for (const char *const *needed = rq_stripping_name_needs; has && *needed; needed++) {
        has = false;
        for (size_t id = 0; !has && id < vocabulary->count; id++)
            has = strcmp(vocabulary->tokens[id], *needed) == 0;
    }
    return has;
}

/* For each token, the sides on which it takes the white space. */
static uint8_t *find_stripping(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary,
                               rq_arena *arena, rq_error *error) {
    id_list left, right;
    uint8_t *sides = rq_arena_alloc(arena, vocabulary->count + 1, 1, error);
    if (!sides || !load_ids(&left, model, RQ_GGUF_LSTRIP_KEY, vocabulary, arena, error) ||
        !load_ids(&right, model, RQ_GGUF_RSTRIP_KEY, vocabulary, arena, error))
        return NULL;
    const bool by_name = has_stripping_name(model, vocabulary);
    for (size_t id = 0; by_name && id < vocabulary->count; id++)
        sides[id] = rq_strips_by_name(vocabulary->tokens[id]) ? STRIPS_RIGHT : 0;
    for (size_t i = 0; i < left.count; i++)
        sides[(size_t)left.ids[i]] |= STRIPS_LEFT;
    for (size_t i = 0; i < right.count; i++)
        sides[(size_t)right.ids[i]] |= STRIPS_RIGHT;
    return sides;
}

static void add_added_tokens(rq_json_builder *json, const rq_gguf_vocabulary *vocabulary,
                             const uint8_t *stripping, bool seeks_runs) {
    cJSON *list = rq_json_add_array(json, json->root, "added_tokens");
    for (size_t id = 0; id < vocabulary->count; id++) {
        if (!rq_gguf_is_added(vocabulary, id) || !*vocabulary->tokens[id])
            continue;
        cJSON *token = rq_json_add_object(json, list, NULL);
        rq_json_add_uint(json, token, "id", id);
        rq_json_add_string(json, token, "content", vocabulary->tokens[id]);
        rq_json_add_bool(json, token, "single_word", false);
        rq_json_add_bool(json, token, "lstrip", stripping[id] & STRIPS_LEFT);
        rq_json_add_bool(json, token, "rstrip", stripping[id] & STRIPS_RIGHT);
        rq_json_add_bool(json, token, "normalized",
                         seeks_runs && run_length(vocabulary->tokens[id], RQ_GGUF_SPACE_MARK));
        rq_json_add_bool(json, token, "special",
                         rq_gguf_type_of_token(vocabulary, id) != RQ_GGUF_USER_DEFINED);
    }
}

/* The token with this role, if the file says to add it. `id` holds it. */
static id_list added_role(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary,
                          const char *role, bool usually, double *id) {
    char name[32];
    snprintf(name, sizeof name, "add_%s_token", role);
    *id = (double)rq_gguf_token_id(model, role);
    return (id_list){id, rq_gguf_size(rq_gguf_tokenizer_key(model, name), usually) &&
                             rq_gguf_token_for(model, vocabulary, role)};
}

static void add_pieces(rq_json_builder *json, cJSON *pieces, cJSON *specials,
                       const rq_gguf_vocabulary *vocabulary, id_list list) {
    for (size_t i = 0; i < list.count; i++) {
        const size_t id = (size_t)list.ids[i];
        const char *token = vocabulary->tokens[id];
        rq_add_template_piece(json, pieces, "SpecialToken", token);
        if (rq_json_get(specials, token))
            continue;
        cJSON *special = rq_json_add_object(json, specials, token);
        rq_json_add_string(json, special, "id", token);
        rq_json_add_uint(json, rq_json_add_array(json, special, "ids"), NULL, id);
        rq_json_add_string(json, rq_json_add_array(json, special, "tokens"), NULL, token);
    }
}

/* The tokens that go around a text. */
static void add_post_processor(rq_json_builder *json, const rq_gguf_model *model,
                               const rq_gguf_vocabulary *vocabulary, id_list prefix,
                               bool adds_bos) {
    double bos, eos;
    const id_list suffix = added_role(model, vocabulary, "eos", false, &eos);
    if (!prefix.count)
        prefix = added_role(model, vocabulary, "bos", adds_bos, &bos);
    cJSON *step = rq_add_step(json, json->root, "post_processor", "TemplateProcessing");
    cJSON *lists[] = {rq_json_add_array(json, step, "single"),
                      rq_json_add_array(json, step, "pair")};
    cJSON *specials = rq_json_add_object(json, step, "special_tokens");
    for (size_t last = 0; last < RQ_COUNT(lists); last++) {
        for (size_t text = 0; text <= last; text++) {
            add_pieces(json, lists[last], specials, vocabulary, prefix);
            rq_add_template_piece(json, lists[last], "Sequence", text ? "B" : "A");
            add_pieces(json, lists[last], specials, vocabulary, suffix);
        }
    }
}

bool rq_gguf_translate_added(rq_json_builder *json, const rq_gguf_model *model,
                             rq_gguf_vocabulary *vocabulary, bool seeks_runs, bool adds_bos,
                             rq_arena *arena, rq_error *error) {
    if (seeks_runs && !restore_runs(vocabulary, arena, error))
        return false;
    id_list prefix;
    const uint8_t *stripping = find_stripping(model, vocabulary, arena, error);
    if (!stripping || !load_ids(&prefix, model, RQ_GGUF_PREFIX_KEY, vocabulary, arena, error))
        return false;
    if (prefix.count > RQ_MAX_PREFIX_TOKENS)
        return rq_fail(error, "%s: " RQ_GGUF_PREFIX_KEY " has more than %d ids",
                       model->header->file.path, RQ_MAX_PREFIX_TOKENS);
    add_added_tokens(json, vocabulary, stripping, seeks_runs);
    add_post_processor(json, model, vocabulary, prefix, adds_bos);
    return true;
}
