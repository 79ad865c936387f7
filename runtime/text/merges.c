#include "runtime/text/merges.h"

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

static bool find_bytes(rq_merges *merges, const cJSON *model, rq_error *error) {
    const char *unknown = rq_json_string(model, "unk_token");
    for (int value = 0; value < 256; value++) {
        char byte = (char)value, buffer[2];
        int32_t id = rq_vocabulary_find_in_model(merges->vocabulary,
                                                 rq_spell((rq_string){&byte, 1}, buffer));
        if (id < 0 && unknown) {
            id = rq_vocabulary_find_in_model(merges->vocabulary, rq_string_of(unknown));
            if (id < 0)
                return rq_fail(error, "the unk_token \"%.100s\" is not in the vocab", unknown);
            if (cJSON_IsTrue(rq_json_get(model, "fuse_unk")))
                return rq_fail(error, "fuse_unk is not supported where the vocab lacks a byte");
        }
        merges->byte_ids[value] = id;
    }
    return true;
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

    int32_t rank = 0;
    for (const cJSON *merge = list->child; merge; merge = merge->next)
        if (!add_merge(merges, merge, ++rank, error))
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

/* The rank of merging a symbol with the next, or zero. */
static int32_t rank_at(const merger *word, int32_t position) {
    if (position == NONE || word->symbols[position].next == NONE)
        return 0;
    const symbol *left = &word->symbols[position];
    return rq_pairs_get(&word->merges->ranks, left->id, word->symbols[left->next].id);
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

bool rq_merge_word(const rq_merges *merges, rq_string word, rq_merge_space *space, rq_arena *arena,
                   rq_tokens *tokens, rq_error *error) {
    if (!reserve(space, word.size, arena, error))
        return false;
    *tokens = (rq_tokens){.ids = space->ids};
    if (merges->prefers_whole_words) {
        const int32_t id =
            rq_vocabulary_find_in_model(merges->vocabulary, rq_spell(word, space->spelling));
        if (id >= 0) {
            tokens->ids[tokens->count++] = id;
            return true;
        }
    }

    symbol *symbols = space->symbols;
    int32_t count = 0;
    for (size_t i = 0; i < word.size; i++) {
        symbols[count] = (symbol){merges->byte_ids[(uint8_t)word.data[i]], count - 1, count + 1};
        count += symbols[count].id != NONE;
    }
    if (count == 0)
        return true;
    symbols[count - 1].next = NONE;
    merge_all(&(merger){merges, symbols, space->heap, 0}, count);
    for (int32_t at = 0; at != NONE; at = symbols[at].next)
        tokens->ids[tokens->count++] = symbols[at].id;
    return true;
}
