#include "text/tokenizer/vocabulary.h"

#include <string.h>

#include "base/hash.h"
#include "text/tokenizer/pairs.h"

/* Bounds the table of ids by the size of the file. */
enum { MAX_UNUSED_IDS = 1 << 16 };

/* The spelling's slot, or the empty one where it belongs. */
static const rq_token **slot_of(const rq_vocabulary *vocabulary, rq_string spelling) {
    for (size_t at = XXH3_64bits(spelling.data, spelling.size);; at++) {
        const rq_token **slot = &vocabulary->slots[at & vocabulary->mask];
        if (!*slot || rq_string_equals((*slot)->spelling, spelling))
            return slot;
    }
}

static bool insert(rq_vocabulary *vocabulary, size_t id, rq_string spelling, bool is_added,
                   rq_arena *arena, rq_error *error) {
    if (!rq_check_utf8(spelling, "a token", error))
        return false;
    rq_token *token = &vocabulary->tokens[id];
    const rq_token **slot = slot_of(vocabulary, spelling);
    if (*slot)
        return rq_fail(error, "the token \"%s\" is listed twice", (*slot)->spelling.data);
    if (token->spelling.data)
        return rq_fail(error, "two tokens have the id %zu", id);

    char *copy = rq_arena_alloc(arena, 2, spelling.size + 1, error);
    if (!copy)
        return false;
    token->spelling = (rq_string){memcpy(copy, spelling.data, spelling.size), spelling.size};
    token->bytes =
        is_added && vocabulary->alphabet == RQ_BYTE_LEVEL
            ? token->spelling
            : rq_unspell(vocabulary->alphabet, token->spelling, copy + spelling.size + 1);
    token->is_added = is_added;
    *slot = token;
    vocabulary->count++;
    return true;
}

bool rq_vocabulary_load(rq_vocabulary *vocabulary, const cJSON *vocab, rq_alphabet alphabet,
                        size_t added, rq_arena *arena, rq_error *error) {
    if (!cJSON_IsObject(vocab) || !vocab->child)
        return rq_fail(error, "the model has no vocab");
    const size_t listed = (size_t)cJSON_GetArraySize(vocab), count = listed + added;
    *vocabulary = (rq_vocabulary){
        .alphabet = alphabet, .id_limit = count + MAX_UNUSED_IDS, .mask = rq_table_mask(count)};
    vocabulary->tokens = rq_arena_alloc(arena, vocabulary->id_limit, sizeof(rq_token), error);
    vocabulary->slots = rq_arena_alloc(arena, vocabulary->mask + 1, sizeof(rq_token *), error);
    if (!vocabulary->tokens || !vocabulary->slots)
        return false;

    for (const cJSON *entry = vocab->child; entry; entry = entry->next) {
        uint64_t id;
        if (!rq_json_uint(entry, &id) || id >= vocabulary->id_limit)
            return rq_fail(error, "the id of \"%.100s\" does not fit a vocabulary of %zu tokens",
                           entry->string, listed);
        if (!insert(vocabulary, id, rq_string_of(entry->string), false, arena, error))
            return false;
    }
    return true;
}

bool rq_vocabulary_add(rq_vocabulary *vocabulary, rq_string content, int32_t *id, rq_arena *arena,
                       rq_error *error) {
    *id = rq_vocabulary_find(vocabulary, content);
    if (*id >= 0)
        return true;
    *id = (int32_t)vocabulary->count;
    return insert(vocabulary, vocabulary->count, content, true, arena, error);
}

int32_t rq_vocabulary_find(const rq_vocabulary *vocabulary, rq_string spelling) {
    const rq_token *token = *slot_of(vocabulary, spelling);
    return token ? (int32_t)(token - vocabulary->tokens) : -1;
}

int32_t rq_vocabulary_find_in_model(const rq_vocabulary *vocabulary, rq_string spelling) {
    const int32_t id = rq_vocabulary_find(vocabulary, spelling);
    return id >= 0 && !vocabulary->tokens[id].is_added ? id : -1;
}

bool rq_token_is_markup(const rq_token *token) {
    return token->spelling.size > 2 && strchr("<[", *token->spelling.data);
}

bool rq_token_is_spaces(const rq_token *token) {
    return strspn(token->bytes.data, " ") == token->bytes.size;
}

const rq_token *rq_vocabulary_token(const rq_vocabulary *vocabulary, int64_t id) {
    const bool in_range = id >= 0 && (uint64_t)id < vocabulary->id_limit;
    return in_range && vocabulary->tokens[id].spelling.data ? &vocabulary->tokens[id] : NULL;
}
