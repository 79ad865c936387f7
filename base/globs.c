#include "base/globs.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

struct rq_glob_key {
    const char *text;
    size_t pattern, repeats; /* the second: how many keys have this text */
};

/* Each run of plain characters becomes a key. Nothing up to the last ']' is trusted once a bracket
 * has opened, which spares parsing it. `texts` has room for the pattern. */
static size_t list_runs(struct rq_glob_key *keys, char *texts, const char *pattern, size_t index) {
    size_t count = 0;
    for (const char *next = pattern, *start = texts;; next++) {
        if (*next && !strchr("*?[", *next)) {
            next += *next == '\\' && next[1];
            *texts++ = *next;
            continue;
        }
        if (texts > start || (!*next && !count)) {
            keys[count++] = (struct rq_glob_key){start, index, 0};
            start = ++texts;
        }
        if (!*next)
            return count;
        if (*next == '[' && strchr(next, ']'))
            next = strrchr(next, ']');
    }
}

static int by_text(const void *left, const void *right) {
    return strcmp(((const struct rq_glob_key *)left)->text,
                  ((const struct rq_glob_key *)right)->text);
}

static bool tells_more(const struct rq_glob_key *a, const struct rq_glob_key *b) {
    return a->repeats == b->repeats ? strlen(a->text) > strlen(b->text) : a->repeats < b->repeats;
}

/* Rules for each layer share most of their text, so a pattern keeps the run that fewest have. */
static void keep_rarest(struct rq_glob_key *keys, struct rq_glob_key *runs, size_t count) {
    qsort(runs, count, sizeof *runs, by_text);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && by_text(&runs[first], &runs[end]) == 0)
            end++;
        for (struct rq_glob_key *run = runs + first; run < runs + end; run++) {
            run->repeats = end - first;
            if (!keys[run->pattern].text || tells_more(run, &keys[run->pattern]))
                keys[run->pattern] = *run;
        }
    }
}

bool rq_globs_index(rq_globs *globs, const char *const *patterns, size_t count, rq_arena *arena,
                    rq_error *error) {
    size_t bytes = 0, most_runs = count, run_count = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += strlen(patterns[i]) + 1;
        for (const char *next = patterns[i]; (next = strpbrk(next, "*?[")); next++)
            most_runs++;
    }
    char *texts = rq_arena_alloc(arena, bytes, 1, error);
    struct rq_glob_key *runs = rq_arena_alloc(arena, most_runs, sizeof *runs, error);
    struct rq_glob_key *keys = rq_arena_alloc(arena, count, sizeof *keys, error);
    if (!texts || !runs || !keys)
        return false;
    for (size_t i = 0; i < count; texts += strlen(patterns[i++]) + 1)
        run_count += list_runs(runs + run_count, texts, patterns[i], i);
    keep_rarest(keys, runs, run_count);
    qsort(keys, count, sizeof *keys, by_text);
    *globs = (rq_globs){patterns, keys, count};
    return true;
}

/* Among keys that agree before `depth`, the first whose byte there is `least` or more. */
static size_t first_from(const rq_globs *globs, size_t low, size_t high, size_t depth, int least) {
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((unsigned char)globs->keys[middle].text[depth] < least)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* From each place in the name, the keys narrow to those that go on as it does. */
void rq_globs_match(const rq_globs *globs, const char *name,
                    void (*found)(void *context, size_t pattern), void *context) {
    for (const char *start = name; start == name || start[-1]; start++)
        for (size_t low = 0, high = globs->count, depth = 0; low < high; depth++) {
            for (; low < high && !globs->keys[low].text[depth]; low++) {
                const size_t pattern = globs->keys[low].pattern;
                if ((depth || start == name) && fnmatch(globs->patterns[pattern], name, 0) == 0)
                    found(context, pattern);
            }
            const int byte = (unsigned char)start[depth];
            low = first_from(globs, low, high, depth, byte);
            high = first_from(globs, low, high, depth, byte + 1);
        }
}
