#include "base/options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

void rq_options_add(rq_options *options, rq_option option) {
    rq_option *row = options->rows;
    while (row->name)
        row++;
    *row = option;
}

static bool parse_number(const rq_option *option, const char *text, rq_error *error) {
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

static bool parse_size(const rq_option *option, const char *text, rq_error *error) {
    static const char prefixes[] = "KMGT";
    char *unit;
    double bytes = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        const bool binary = tolower((unsigned char)*++unit) == 'i';
        unit += binary;
        bytes *= pow(binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
    }
    if (!(bytes >= 1 && bytes < 0x1p63) || (*unit && strcasecmp(unit, "B") != 0))
        return rq_fail_usage(error, "--%s takes a size such as 350MB or 4.5GiB, not '%s'",
                             option->name, text);
    *option->size = (uint64_t)(bytes + 0.5);
    return true;
}

bool rq_option_store(const rq_option *option, const char *text, rq_arena *arena, rq_error *error) {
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
