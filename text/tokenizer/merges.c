#include "text/tokenizer/merges.h"

#include <stdio.h>
#include <string.h>

enum { MAX_MERGED_BYTES = 16 << 10, NONE = -1 };

static bool check_options(const cJSON *model, rq_error *error) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix", NULL};
    for (const char *const *affix = affixes; *affix; affix++)
        if (rq_json_get(model, *affix) && !rq_json_string_is(model, *affix, ""))
            return rq_fail(error, "a model with a %s is not supported", *affix);
    if (cJSON_GetNumberValue(rq_json_get(model, "dropout")) > 0)
        return rq_fail(error, "a model with dropout is not supported");
    return true;
}

static int32_t find_byte(const rq_vocabulary *vocabulary, uint8_t byte) {
    char buffer[8];
    snprintf(buffer, sizeof buffer, "<0x%02X>", byte);
    return rq_vocabulary_find_in_model(vocabulary,
                                       vocabulary->alphabet == RQ_BYTE_LEVEL
                                           ? rq_spell((rq_string){(char *)&byte, 1}, buffer)
                                           : rq_string_of(buffer));
}

static bool find_bytes(rq_merges *merges, const cJSON *model, rq_error *error) {
    const char *unknown = rq_json_string(model, "unk_token");
    merges->unknown_id =
        unknown ? rq_vocabulary_find_in_model(merges->vocabulary, rq_string_of(unknown)) : NONE;
    merges->fuses_unknowns = cJSON_IsTrue(rq_json_get(model, "fuse_unk"));
    for (int byte = 0; byte < 256; byte++) {
        merges->byte_ids[byte] = find_byte(merges->vocabulary, (uint8_t)byte);
        if (merges->byte_ids[byte] == NONE && unknown && merges->unknown_id == NONE)
            return rq_fail(error, "the unk_token \"%.100s\" is not in the vocab", unknown);
    }
    return true;
}

/* Before any merge is known. A character that is dropped would make neighbours of two words. */
static bool keeps_words_apart(const rq_merges *merges) {
    bool drops = false;
    for (int byte = 0; byte < 256; byte++)
        drops |= merges->byte_ids[byte] == NONE && merges->unknown_id == NONE;
    return merges->vocabulary->alphabet == RQ_SENTENCEPIECE && !merges->prefers_whole_words &&
           !drops &&
           rq_vocabulary_find_in_model(merges->vocabulary, rq_string_of(RQ_SPACE_MARK)) != NONE;
}

static bool is_mark_at(rq_string text, size_t at) {
    return rq_string_starts_with(rq_string_slice(text, at, text.size), RQ_SPACE_MARK);
}

/* Where a space mark first follows something else, or the end. */
static size_t next_word(rq_string text) {
    size_t at = 0;
    while (is_mark_at(text, at))
        at += strlen(RQ_SPACE_MARK);
    const char *mark = memmem(text.data + at, text.size - at, RQ_SPACE_MARK, strlen(RQ_SPACE_MARK));
    return mark ? (size_t)(mark - text.data) : text.size;
}

rq_string rq_first_word(const rq_merges *merges, rq_string text) {
    return merges->stops_at_spaces ? rq_string_slice(text, 0, next_word(text)) : text;
}

/* A merge is "left right" or ["left", "right"]. */
static bool read_sides(const cJSON *merge, rq_string *left, rq_string *right) {
    if (cJSON_IsString(merge)) {
        const char *text = merge->valuestring, *space = strchr(text, ' ');
        if (!space)
            return false;
        *left = (rq_string){text, (size_t)(space - text)};
        *right = rq_string_of(space + 1);
        return true;
    }
    if (cJSON_GetArraySize(merge) != 2 || !cJSON_IsString(merge->child) ||
        !cJSON_IsString(merge->child->next))
        return false;
    *left = rq_string_of(merge->child->valuestring);
    *right = rq_string_of(merge->child->next->valuestring);
    return true;
}

static bool add_merge(rq_merges *merges, const cJSON *merge, int32_t rank, rq_error *error) {
    rq_string left, right;
    if (!read_sides(merge, &left, &right))
        return rq_fail(error, "merge %d is not two tokens", rank);
    char joined[MAX_MERGED_BYTES];
    if (left.size + right.size > sizeof joined)
        return rq_fail(error, "merge %d is longer than %zu bytes", rank, sizeof joined);
    memcpy(mempcpy(joined, left.data, left.size), right.data, right.size);

    const rq_string spellings[] = {left, right, {joined, left.size + right.size}};
    int32_t ids[3];
    for (size_t i = 0; i < 3; i++) {
        ids[i] = rq_vocabulary_find_in_model(merges->vocabulary, spellings[i]);
        if (ids[i] < 0)
            return rq_fail(error, "merge %d needs a token that is not in the vocab: \"%.*s\"", rank,
                           (int)spellings[i].size, spellings[i].data);
    }
    rq_pairs_set(&merges->ranks, ids[0], ids[1], rank);
    merges->merged_ids[rank] = ids[2];
    merges->stops_at_spaces &= next_word(spellings[2]) == spellings[2].size;
    return true;
}

bool rq_merges_load(rq_merges *merges, const cJSON *model, const rq_vocabulary *vocabulary,
                    rq_arena *arena, rq_error *error) {
    const cJSON *list = rq_json_get(model, "merges");
    if (!cJSON_IsArray(list))
        return rq_fail(error, "the model has no list of merges");
    const size_t count = (size_t)cJSON_GetArraySize(list);
    merges->vocabulary = vocabulary;
    merges->prefers_whole_words = cJSON_IsTrue(rq_json_get(model, "ignore_merges"));
    merges->merged_ids = rq_arena_alloc(arena, count + 1, sizeof(int32_t), error);
    if (!merges->merged_ids || !rq_pairs_init(&merges->ranks, count, arena, error) ||
        !check_options(model, error) || !find_bytes(merges, model, error))
        return false;

    merges->stops_at_spaces = keeps_words_apart(merges);
    for (const cJSON *merge = list->child; merge; merge = merge->next)
        if (!add_merge(merges, merge, ++merges->count, error))
            return false;
    return true;
}

/* A word is a linked list of symbols. A heap of the merges that they allow keeps a long word at
 * n log n. */
typedef struct rq_symbol {
    int32_t id, previous, next; /* each may be NONE */
} symbol;

typedef struct rq_candidate {
    int32_t rank, position;
} candidate;

typedef struct merger {
    const rq_merges *merges;
    symbol *symbols;
    candidate *heap;
    size_t heap_size;
    bool shuns_declared;
} merger;

static bool precedes(candidate a, candidate b) {
    return a.rank != b.rank ? a.rank < b.rank : a.position < b.position;
}

static void push(merger *word, candidate added) {
    size_t at = word->heap_size++;
    for (; at > 0 && precedes(added, word->heap[(at - 1) / 2]); at = (at - 1) / 2)
        word->heap[at] = word->heap[(at - 1) / 2];
    word->heap[at] = added;
}

static candidate pop(merger *word) {
    const candidate first = word->heap[0], moved = word->heap[--word->heap_size];
    size_t at = 0;
    for (size_t child = 1; child < word->heap_size; at = child, child = 2 * at + 1) {
        child += child + 1 < word->heap_size && precedes(word->heap[child + 1], word->heap[child]);
        if (!precedes(word->heap[child], moved))
            break;
        word->heap[at] = word->heap[child];
    }
    word->heap[at] = moved;
    return first;
}

/* Gemma declares its runs of spaces, but they control nothing, and only merges make them. */
static bool is_shunned(const rq_merges *merges, int32_t id) {
    const rq_token *token = &merges->vocabulary->tokens[id];
    return token->is_declared && !rq_token_is_spaces(token);
}

/* The rank of merging a symbol with the next, or zero. */
static int32_t rank_at(const merger *word, int32_t position) {
    if (position == NONE || word->symbols[position].next == NONE)
        return 0;
    const symbol *left = &word->symbols[position];
    const rq_merges *merges = word->merges;
    const int32_t rank = rq_pairs_get(&merges->ranks, left->id, word->symbols[left->next].id);
    return rank && word->shuns_declared && is_shunned(merges, merges->merged_ids[rank]) ? 0 : rank;
}

static void propose(merger *word, int32_t position) {
    const int32_t rank = rank_at(word, position);
    if (rank)
        push(word, (candidate){rank, position});
}

static void merge_all(merger *word, int32_t count) {
    const int32_t *merged_ids = word->merges->merged_ids;
    for (int32_t position = 0; position < count; position++)
        propose(word, position);
    while (word->heap_size) {
        const candidate best = pop(word);
        /* Its symbols may have changed since. Like the library, ask if they make the same token. */
        const int32_t rank = rank_at(word, best.position);
        if (!rank || merged_ids[rank] != merged_ids[best.rank])
            continue;
        symbol *left = &word->symbols[best.position], *right = &word->symbols[left->next];
        left->id = merged_ids[rank];
        left->next = right->next;
        if (left->next != NONE)
            word->symbols[left->next].previous = best.position;
        *right = (symbol){NONE, NONE, NONE};
        propose(word, left->previous);
        propose(word, best.position);
    }
}

static bool reserve(rq_merge_space *space, size_t size, rq_arena *arena, rq_error *error) {
    if (size <= space->capacity)
        return true;
    if (size > INT32_MAX)
        return rq_fail(error, "the text has a word of more than 2 GiB");
    space->capacity = 2 * size;
    space->symbols = rq_arena_buffer(arena, space->capacity, sizeof(symbol), error);
    /* Each merge takes one candidate out and puts at most two in. */
    space->heap = rq_arena_buffer(arena, 2 * space->capacity, sizeof(candidate), error);
    space->spelling = rq_arena_buffer(arena, 2, space->capacity, error);
    space->ids = rq_arena_buffer(arena, space->capacity, sizeof(int32_t), error);
    return space->symbols && space->heap && space->spelling && space->ids;
}

/* The ids that a word starts as. As in the library, an unknown unit waits for the next token that
 * is in the vocabulary, and bytes that stand in for a character pass it. */
typedef struct speller {
    const rq_merges *merges;
    rq_tokens *tokens;
    bool owes_unknown;
} speller;

static void settle(speller *word) {
    if (word->owes_unknown)
        word->tokens->ids[word->tokens->count++] = word->merges->unknown_id;
    word->owes_unknown = false;
}

static void add_unit(speller *word, int32_t id) {
    if (id != NONE || !word->merges->fuses_unknowns)
        settle(word);
    if (id != NONE)
        word->tokens->ids[word->tokens->count++] = id;
    else
        word->owes_unknown = word->merges->unknown_id != NONE;
}

static bool add_as_bytes(speller *word, rq_string character) {
    int32_t *ids = word->tokens->ids + word->tokens->count;
    for (size_t i = 0; i < character.size; i++)
        if ((ids[i] = word->merges->byte_ids[(uint8_t)character.data[i]]) == NONE)
            return false;
    word->tokens->count += character.size;
    return true;
}

static void spell_out(const rq_merges *merges, rq_string text, rq_tokens *tokens) {
    speller word = {.merges = merges, .tokens = tokens};
    for (size_t at = 0; at < text.size;) {
        if (merges->vocabulary->alphabet == RQ_BYTE_LEVEL) {
            add_unit(&word, merges->byte_ids[(uint8_t)text.data[at++]]);
            continue;
        }
        const size_t start = at;
        rq_next_character(text, &at);
        const rq_string character = rq_string_slice(text, start, at);
        const int32_t id = rq_vocabulary_find_in_model(merges->vocabulary, character);
        if (id != NONE || !add_as_bytes(&word, character))
            add_unit(&word, id);
    }
    settle(&word);
}

bool rq_merge_word(const rq_merges *merges, rq_string word, rq_merge_space *space, rq_arena *arena,
                   rq_tokens *tokens, rq_error *error) {
    if (!reserve(space, word.size, arena, error))
        return false;
    *tokens = (rq_tokens){.ids = space->ids};
    if (merges->prefers_whole_words) {
        const bool is_spelt = merges->vocabulary->alphabet == RQ_SENTENCEPIECE;
        const int32_t id = rq_vocabulary_find_in_model(
            merges->vocabulary, is_spelt ? word : rq_spell(word, space->spelling));
        if (id >= 0 && !(space->shuns_declared && is_shunned(merges, id))) {
            tokens->ids[tokens->count++] = id;
            return true;
        }
    }

    spell_out(merges, word, tokens);
    symbol *symbols = space->symbols;
    const int32_t count = (int32_t)tokens->count;
    for (int32_t at = 0; at < count; at++)
        symbols[at] = (symbol){tokens->ids[at], at - 1, at + 1 < count ? at + 1 : NONE};
    merge_all(&(merger){merges, symbols, space->heap, 0, space->shuns_declared}, count);
    tokens->count = 0;
    for (int32_t at = count ? 0 : NONE; at != NONE; at = symbols[at].next)
        tokens->ids[tokens->count++] = symbols[at].id;
    return true;
}
