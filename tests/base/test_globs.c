/* The index of patterns, against trying each with the C library. */
#include "tests/unit.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <string.h>

#include "base/globs.h"
#include "base/random.h"

static size_t tries;

/* The index is linked to this one. */
int fnmatch(const char *pattern, const char *name, int flags) {
    static int (*real)(const char *, const char *, int);
    if (!real)
        real = dlsym(RTLD_NEXT, "fnmatch");
    tries++;
    return real(pattern, name, flags);
}

static void mark(void *context, size_t pattern) {
    ((bool *)context)[pattern] = true;
}

static char *random_text(rq_random *random, const char *const *pieces, size_t count,
                         rq_arena *arena) {
    const char *chosen[6];
    for (size_t i = 0; i < RQ_COUNT(chosen); i++)
        chosen[i] = rq_random_bits(random) % 3 ? pieces[rq_random_bits(random) % count] : "";
    return rq_arena_printf(arena, &(rq_error){0}, "%s%s%s%s%s%s", chosen[0], chosen[1], chosen[2],
                           chosen[3], chosen[4], chosen[5]);
}

static void it_finds_what_trying_each_does(void **state) {
    (void)state;
    enum { PATTERNS = 1500, NAMES = 300, PLAIN = 8 };
    static const char *const pieces[] = {"a", "b", "a", "é",    "[",    "]",    "\\",         "*",
                                         "*", "*", "?", "[ab]", "[!a]", "[]a]", "[[:alpha:]]"};
    rq_arena arena = {0};
    rq_random random = {0};
    rq_globs globs;
    const char *patterns[PATTERNS];
    for (size_t i = 0; i < PATTERNS; i++)
        patterns[i] = random_text(&random, pieces, RQ_COUNT(pieces), &arena);
    assert_true(rq_globs_index(&globs, patterns, PATTERNS, &arena, &(rq_error){0}));
    size_t matches = 0;
    for (size_t i = 0; i < NAMES; i++) {
        const char *name = random_text(&random, pieces, PLAIN, &arena);
        bool found[PATTERNS] = {0};
        rq_globs_match(&globs, name, mark, found);
        for (size_t j = 0; j < PATTERNS; matches += found[j++])
            if (found[j] != (fnmatch(patterns[j], name, 0) == 0))
                fail_msg("'%s' against '%s'", name, patterns[j]);
    }
    assert_true(matches > PATTERNS);
    rq_arena_free(&arena);
}

static void a_name_is_tried_against_few_of_many_rules(void **state) {
    (void)state;
    enum { LAYERS = 1000, FORMS = 3, PATTERNS = LAYERS * FORMS };
    static const char *const forms[FORMS][2] = {{"model.layers.", ".mlp.up_proj.weight"},
                                                {"*.", ".*.up_proj.weight"},
                                                {"*.[kl]ayers.", ".*"}};
    rq_arena arena = {0};
    rq_globs globs;
    const char *patterns[PATTERNS];
    for (size_t i = 0; i < PATTERNS; i++)
        patterns[i] = rq_arena_printf(&arena, &(rq_error){0}, "%s%zu%s", forms[i % FORMS][0],
                                      i / FORMS, forms[i % FORMS][1]);
    assert_true(rq_globs_index(&globs, patterns, PATTERNS, &arena, &(rq_error){0}));
    bool found[PATTERNS] = {0};
    tries = 0;
    for (size_t layer = 0; layer < LAYERS; layer++)
        rq_globs_match(&globs, patterns[layer * FORMS], mark, found);
    assert_null(memchr(found, false, sizeof found));
    assert_in_range(tries, PATTERNS, 2 * PATTERNS);
    rq_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_finds_what_trying_each_does),
        cmocka_unit_test(a_name_is_tried_against_few_of_many_rules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
