#include "text/tokenizer/added.h"

#include "base/arith.h"

typedef struct pattern {
    const rq_token *token;
    rq_string text; /* as the token's own form has it */
} pattern;

static void insert(rq_added *added, rq_text_form form, rq_string text, const rq_token *token) {
    int32_t node = (int32_t)form;
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        if (!rq_pairs_get(&added->edges, node, byte))
            rq_pairs_set(&added->edges, node, byte, added->node_count++);
        node = rq_pairs_get(&added->edges, node, byte);
    }
    added->token_at[node] = token;
}

bool rq_added_index(rq_added *added, const rq_vocabulary *vocabulary,
                    const rq_normalizer *normalizer, rq_arena *arena, rq_error *error) {
    added->vocabulary = vocabulary;
    added->node_count = RQ_TEXT_SPELT + 1;
    pattern *patterns = NULL;
    size_t count = 0, most_nodes = (size_t)added->node_count;
    for (size_t id = 0; id < vocabulary->id_limit; id++) {
        const rq_token *token = &vocabulary->tokens[id];
        rq_string text = token->spelling;
        if (!token->is_declared)
            continue;
        if ((token->normalized && !rq_normalize(normalizer, &text, arena, error)) ||
            !(patterns = rq_arena_grow(arena, patterns, count, sizeof *patterns, error)))
            return false;
        patterns[count++] = (pattern){token, text};
        most_nodes += text.size + token->spelling.size;
    }
    added->token_at = rq_arena_alloc(arena, most_nodes, sizeof(rq_token *), error);
    if (!added->token_at || !rq_pairs_init(&added->edges, most_nodes, arena, error))
        return false;
    for (size_t i = 0; i < count; i++) {
        const rq_token *token = patterns[i].token;
        insert(added, token->normalized ? RQ_TEXT_NORMALIZED : RQ_TEXT_AS_GIVEN, patterns[i].text,
               token);
        insert(added, RQ_TEXT_SPELT, token->spelling, token);
    }
    return true;
}

const rq_token *rq_added_step(const rq_added *added, rq_added_walk *walk) {
    int32_t node = walk->node;
    for (size_t at = walk->size; at < walk->text.size; at++) {
        if (!(node = rq_pairs_get(&added->edges, node, (uint8_t)walk->text.data[at])))
            break;
        if (added->token_at[node]) {
            walk->node = node;
            walk->size = at + 1;
            return added->token_at[node];
        }
    }
    return NULL;
}

static rq_string unsearched(const rq_added_search *search) {
    return rq_string_slice(search->text, search->searched, search->text.size);
}

/* Moves the search over the longest token that comes next, or else over one byte. */
static const rq_token *take_longest(rq_added_search *search) {
    rq_added_walk walk = {unsearched(search), .node = (int32_t)search->form};
    const rq_token *longest = NULL;
    for (const rq_token *token; (token = rq_added_step(search->added, &walk));)
        longest = token;
    search->searched += longest ? walk.size : 1;
    return longest;
}

static bool touches_a_word(rq_string text, size_t start, size_t end) {
    return (start > 0 && rq_is_word(rq_previous_character(text, &start))) ||
           (end < text.size && rq_is_word(rq_next_character(text, &end)));
}

static bool stays_text(const rq_added_search *search, const rq_token *token, size_t start) {
    return (token->is_special && search->added->splits_specials) ||
           (token->single_word && touches_a_word(search->text, start, search->searched)) ||
           (search->heeds_marks && rq_string_starts_with(unsearched(search), RQ_TEXT_MARK));
}

int32_t rq_added_next(rq_added_search *search, rq_string *before) {
    const rq_string text = search->text;
    while (search->searched < text.size) {
        const size_t start = search->searched;
        const rq_token *token = take_longest(search);
        if (!token || stays_text(search, token, start))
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
            return (int32_t)(token - search->added->vocabulary->tokens);
    }
    *before = rq_string_slice(text, search->taken, text.size);
    return -1;
}
