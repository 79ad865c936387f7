#include "formats/gguf/passages.h"

#include "base/arith.h"
#include "base/hash.h"

static uint32_t hash_at(const int32_t *tokens) {
    return (uint32_t)XXH3_64bits(tokens, RQ_PASSAGE_TOKENS * sizeof *tokens);
}

static void count_each(const rq_passages *passages, const int32_t *tokens, size_t count,
                       size_t occurrences[RQ_PASSAGE_COUNT]) {
    for (size_t at = 0; at + RQ_PASSAGE_TOKENS <= count; at++) {
        const uint32_t hash = hash_at(tokens + at);
        for (size_t i = 0; hash && i < RQ_PASSAGE_COUNT; i++)
            occurrences[i] += passages->hashes[i] == hash;
    }
}

rq_passages rq_sample_passages(const int32_t *tokens, size_t count) {
    rq_passages passages = {0};
    if (count < RQ_PASSAGE_TOKENS)
        return passages;
    /* Each is in the middle of its share, away from the starts of windows and conversations. */
    for (size_t i = 0; i < RQ_PASSAGE_COUNT; i++)
        passages.hashes[i] = hash_at(
            tokens + rq_share(count - RQ_PASSAGE_TOKENS, 2 * i + 1, 2UL * RQ_PASSAGE_COUNT));

    /* What recurs, such as a template's system prompt, may be in any other text too. In a text that
     * is nothing but repeats, they are all that there is to know it by. */
    size_t occurrences[RQ_PASSAGE_COUNT] = {0}, lone = 0;
    count_each(&passages, tokens, count, occurrences);
    for (size_t i = 0; i < RQ_PASSAGE_COUNT; i++)
        lone += occurrences[i] == 1;
    for (size_t i = 0; lone && i < RQ_PASSAGE_COUNT; i++)
        if (occurrences[i] > 1)
            passages.hashes[i] = 0;
    return passages;
}

size_t rq_find_passages(const rq_passages *passages, const int32_t *tokens, size_t count) {
    size_t occurrences[RQ_PASSAGE_COUNT] = {0}, found = 0;
    count_each(passages, tokens, count, occurrences);
    for (size_t i = 0; i < RQ_PASSAGE_COUNT; i++)
        found += occurrences[i] > 0;
    return found;
}
