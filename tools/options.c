#include "tools/options.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

enum { MAX_OPTIONS = 64, OPERAND = 1, FIRST_LONG = 256 };

struct grammar {
    const rq_option *options[MAX_OPTIONS];
    struct option longs[MAX_OPTIONS + 1];
    char letters[2 * MAX_OPTIONS + 3];
    int count;
};

static void add_option(struct grammar *grammar, const rq_option *option) {
    const int code = option->letter ? option->letter : FIRST_LONG + grammar->count;
    grammar->options[grammar->count] = option;
    grammar->longs[grammar->count++] =
        (struct option){option->name, option->value ? required_argument : no_argument, NULL, code};
    if (option->letter)
        sprintf(strchr(grammar->letters, 0), "%c%s", option->letter, option->value ? ":" : "");
}

/* An abbreviation is refused, since a later option could make it ambiguous and break a script. */
static const rq_option *find(const struct grammar *grammar, int code, const char *word) {
    for (int i = 0; i < grammar->count; i++)
        if (grammar->longs[i].val == code &&
            (word[1] != '-' || rq_starts_with(word + 2, grammar->longs[i].name)))
            return grammar->options[i];
    return NULL;
}

static bool take(const struct grammar *grammar, int code, const char *word, rq_names *operands,
                 rq_arena *arena, rq_error *error) {
    if (code == OPERAND)
        return rq_names_add(operands, arena, optarg, error);
    if (code == ':')
        return rq_fail_usage(error, "%s needs a value", word);
    const rq_option *option = find(grammar, code, word);
    return option ? rq_option_store(option, optarg, arena, error)
                  : rq_fail_usage(error, "unknown option %s", word);
}

bool cli_parse(const rq_option *const *tables, int argc, char **argv, rq_names *operands,
               rq_arena *arena, rq_error *error) {
    struct grammar grammar = {.letters = "-:"}; /* operands in order, and no messages */
    for (; *tables; tables++)
        for (const rq_option *option = *tables; option->name; option++)
            add_option(&grammar, option);

    bool ok = true;
    rq_error later;
    for (;;) {
        const char *word = argv[optind];
        const int code = getopt_long(argc, argv, grammar.letters, grammar.longs, NULL);
        if (code == -1)
            break;
        ok &= take(&grammar, code, word, operands, arena, ok ? error : &later);
    }
    while (ok && optind < argc)
        ok = rq_names_add(operands, arena, argv[optind++], error);
    return ok;
}
