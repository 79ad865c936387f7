#include "runtime/text/added.h"

#include "base/arith.h"

/* Bounds the work at each position of a text. */
enum { MAX_TOKEN_BYTES = 512 };

typedef struct rq_added_token {
    rq_string pattern;
    rq_text_form form;
    int32_t id;
    bool single_word, lstrip, rstrip;
} added_token;

static bool is_set(const cJSON *entry, const char *key) {
    return cJSON_IsTrue(rq_json_get(entry, key));
}

static bool read_token(added_token *token, const cJSON *entry, const rq_normalizer *normalizer,
                       rq_vocabulary *vocabulary, rq_arena *arena, rq_error *error) {
    const char *content = rq_json_string(entry, "content");
    if (!content || !*content || rq_string_of(content).size > MAX_TOKEN_BYTES)
        return rq_fail(error, "its content must be 1 to %d bytes of text", MAX_TOKEN_BYTES);
    if (!rq_vocabulary_add(vocabulary, rq_string_of(content), &token->id, arena, error))
        return false;
    vocabulary->tokens[token->id].is_special |= is_set(entry, "special");
    token->pattern = vocabulary->tokens[token->id].spelling;
    token->form = is_set(entry, "normalized") ? RQ_TEXT_NORMALIZED : RQ_TEXT_AS_GIVEN;
    token->single_word = is_set(entry, "single_word");
    token->lstrip = is_set(entry, "lstrip");
    token->rstrip = is_set(entry, "rstrip");
    return token->form == RQ_TEXT_AS_GIVEN ||
           rq_normalize(normalizer, &token->pattern, arena, error);
}

static void insert(rq_added *added, const added_token *token) {
    int32_t node = (int32_t)token->form;
    for (size_t i = 0; i < token->pattern.size; i++) {
        const uint8_t byte = (uint8_t)token->pattern.data[i];
        if (!rq_pairs_get(&added->edges, node, byte))
            rq_pairs_set(&added->edges, node, byte, added->node_count++);
        node = rq_pairs_get(&added->edges, node, byte);
    }
    added->token_at[node] = token;
}

bool rq_added_load(rq_added *added, const cJSON *list, const rq_normalizer *normalizer,
                   rq_vocabulary *vocabulary, rq_arena *arena, rq_error *error) {
    if (list && !cJSON_IsArray(list))
        return rq_fail(error, "added_tokens is not a list");
    added_token *tokens =
        rq_arena_alloc(arena, (size_t)cJSON_GetArraySize(list), sizeof *tokens, error);
    if (!tokens)
        return false;

    added->node_count = RQ_TEXT_NORMALIZED + 1;
    size_t count = 0, most_nodes = (size_t)added->node_count;
    const cJSON *entry;
    cJSON_ArrayForEach(entry, list) {
        if (!read_token(&tokens[count], entry, normalizer, vocabulary, arena, error))
            return rq_fail_in(error, "added token %zu", count + 1);
        most_nodes += tokens[count++].pattern.size;
    }
    added->token_at = rq_arena_alloc(arena, most_nodes, sizeof(added_token *), error);
    if (!added->token_at || !rq_pairs_init(&added->edges, most_nodes, arena, error))
        return false;
    for (size_t i = 0; i < count; i++)
        insert(added, &tokens[i]);
    return true;
}

static const added_token *longest_at(const rq_added_search *search, size_t start) {
    const added_token *longest = NULL;
    int32_t node = (int32_t)search->form;
    for (size_t at = start; at < search->text.size; at++) {
        node = rq_pairs_get(&search->added->edges, node, (uint8_t)search->text.data[at]);
        if (!node)
            break;
        if (search->added->token_at[node])
            longest = search->added->token_at[node];
    }
    return longest;
}

static bool touches_a_word(rq_string text, size_t start, size_t end) {
    return (start > 0 && rq_is_word(rq_previous_character(text, &start))) ||
           (end < text.size && rq_is_word(rq_next_character(text, &end)));
}

int32_t rq_added_next(rq_added_search *search, rq_string *before) {
    const rq_string text = search->text;
    while (search->searched < text.size) {
        const size_t start = search->searched;
        const added_token *token = longest_at(search, start);
        search->searched += token ? token->pattern.size : 1;
        if (!token || (token->single_word && touches_a_word(text, start, search->searched)))
            continue;

        /* As in the library, the search goes on inside the white space that rstrip takes, so a
         * token may start before the last one ends. */
        const size_t taken = search->taken;
        search->taken = search->searched;
        if (token->rstrip) {
            const rq_string rest =
                rq_string_slice(text, rq_max(search->searched, taken), text.size);
            search->taken = text.size - rq_strip_start(rest, rq_is_space).size;
        }
        *before = rq_string_slice(text, taken, rq_max(start, taken));
        if (token->lstrip)
            *before = rq_strip_end(*before, rq_is_space);
        if (!token->lstrip || search->taken > taken)
            return token->id;
    }
    *before = rq_string_slice(text, search->taken, text.size);
    return -1;
}
