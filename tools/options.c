#include "tools/options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

enum { MAX_OPTIONS = 64, OPERAND = 1, FIRST_LONG = 256 };

struct grammar {
    const cli_option *options[MAX_OPTIONS];
    struct option longs[MAX_OPTIONS + 1];
    char letters[2 * MAX_OPTIONS + 3];
    int count;
};

static void add_option(struct grammar *grammar, const cli_option *option) {
    const int code = option->letter ? option->letter : FIRST_LONG + grammar->count;
    grammar->options[grammar->count] = option;
    grammar->longs[grammar->count++] =
        (struct option){option->name, option->value ? required_argument : no_argument, NULL, code};
    if (option->letter)
        sprintf(strchr(grammar->letters, 0), "%c%s", option->letter, option->value ? ":" : "");
}

static bool parse_number(const cli_option *option, const char *text, rq_error *error) {
    char *end;
    errno = 0;
    const double value = option->count ? (double)(*option->count = strtoull(text, &end, 10))
                                       : (*option->number = strtod(text, &end));
    if (errno || end == text || *end || !isfinite(value) ||
        (option->count && !isdigit((unsigned char)*text)))
        return rq_fail_usage(error, "--%s takes a %snumber, not '%s'", option->name,
                             option->count ? "whole " : "", text);
    if (value < option->min)
        return rq_fail_usage(error, "--%s must be at least %.15g", option->name, option->min);
    if (option->max && value > option->max)
        return rq_fail_usage(error, "--%s must be at most %.15g", option->name, option->max);
    return true;
}

static bool parse_size(const cli_option *option, const char *text, rq_error *error) {
    static const char prefixes[] = "KMGT";
    char *unit;
    double bytes = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        const bool binary = *++unit == 'i';
        unit += binary;
        bytes *= pow(binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
    }
    if (!(bytes >= 1 && bytes < 0x1p63) || (*unit && strcasecmp(unit, "B") != 0))
        return rq_fail_usage(error, "--%s takes a size such as 350MB or 4.5GiB, not '%s'",
                             option->name, text);
    *option->size = (uint64_t)(bytes + 0.5);
    return true;
}

static bool store(const cli_option *option, const char *text, rq_arena *arena, rq_error *error) {
    if (option->flag)
        *option->flag = true;
    else if (option->text)
        *option->text = text;
    else if (option->texts)
        return rq_names_add(option->texts, arena, text, error);
    else if (option->size)
        return parse_size(option, text, error);
    else
        return parse_number(option, text, error);
    return true;
}

/* An abbreviation is refused, since a later option could make it ambiguous and break a script. */
static const cli_option *find(const struct grammar *grammar, int code, const char *word) {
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
    const cli_option *option = find(grammar, code, word);
    return option ? store(option, optarg, arena, error)
                  : rq_fail_usage(error, "unknown option %s", word);
}

bool cli_parse(const cli_option *const *tables, int argc, char **argv, rq_names *operands,
               rq_arena *arena, rq_error *error) {
    struct grammar grammar = {.letters = "-:"}; /* operands in order, and no messages */
    for (; *tables; tables++)
        for (const cli_option *option = *tables; option->name; option++)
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

void cli_print_options(const cli_option *table) {
    for (const cli_option *option = table; option->name; option++) {
        char usage[64];
        snprintf(usage, sizeof usage, "--%s %s", option->name, option->value ? option->value : "");
        printf(option->letter ? "  -%c, %-22s %s\n" : "   %c  %-22s %s\n",
               option->letter ? option->letter : ' ', usage, option->help);
    }
}
