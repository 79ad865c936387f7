#include "convert/export/name_parts.h"

#include <ctype.h>
#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum role { UNKNOWN, BASENAME, SIZE, SIZE_IN_WORDS, FINETUNE, VERSION, TYPE };

struct word {
    char text[sizeof(rq_label) + 1];
    enum role role;
};

enum { MAX_WORDS = 32 };

static const char units[] = "KMBT";

static bool matches(const char *text, const char *pattern) {
    return fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static void append(rq_label *label, char separator, const char *word) {
    char *end = label->text + strlen(label->text);
    if (end + 1 + strlen(word) >= label->text + sizeof label->text)
        return;
    if (*label->text)
        *end++ = separator;
    memcpy(end, word, strlen(word) + 1);
}

/* Spells "1_8b" and "7b1" as "1.8B" and "7.1B". One far from the model's size is a context's. */
static enum role judge_size(char *text, uint64_t parameters) {
    char *last = text + strlen(text) - 1, *underscore = strchr(text, '_');
    if (underscore)
        *underscore = '.';
    if (isdigit((unsigned char)*last)) {
        last[1] = last[-1];
        last[-1] = '.';
        last++;
    }
    *last = (char)toupper((unsigned char)*last);
    char *end;
    const double size = strtod(text, &end) * pow(1000, (double)(strchr(units, *last) - units + 1));
    if (end != last || fabs(size - (double)parameters) <= 0.875 * (double)parameters)
        return SIZE;
    *last = (char)tolower((unsigned char)*last);
    return FINETUNE;
}

static enum role role_of(char *text, bool is_first, uint64_t parameters) {
    if (matches(text, "?(v|iter)+([0-9])*(.+([0-9]))"))
        return VERSION;
    if (matches(text, "@(?(i)q[0-9]*(_[[:alnum:]])|?(b)f?(p)@(16|32))"))
        return TYPE;
    if (is_first)
        return UNKNOWN;
    if (matches(text, "?(a|+([0-9])x)+([0-9])?([._]+([0-9]))[kmbt]?([0-9])"))
        return judge_size(text, parameters);
    if (matches(text, "@(small|mini|medium|large|?(x)xl)"))
        return SIZE_IN_WORDS;
    return matches(text, "@(chat|instruct|vision|lora)") ? FINETUNE : UNKNOWN;
}

static bool may_be_in_basename(const struct word *word) {
    return word->role == VERSION || (word->role == UNKNOWN && isalpha((unsigned char)*word->text));
}

/* The base name is the words before the first with another role. It takes in a version, unless that
 * ends the whole name. */
static void settle_roles(struct word *words, size_t count) {
    bool has_size = false;
    for (size_t i = 0; i < count; i++)
        has_size |= words[i].role == SIZE;
    for (size_t i = 0; i < count; i++)
        if (words[i].role == SIZE_IN_WORDS)
            words[i].role = has_size ? UNKNOWN : SIZE;

    size_t base = 0;
    while (base < count && may_be_in_basename(&words[base]))
        base++;
    const bool is_all = base == count;
    while (is_all && base && words[base - 1].role == VERSION)
        base--;
    for (size_t i = 0; i < count; i++)
        words[i].role = i < base ? BASENAME : words[i].role == UNKNOWN ? FINETUNE : words[i].role;
}

rq_name_parts rq_split_model_name(const char *name, uint64_t parameters) {
    rq_name_parts parts = {0};
    struct word words[MAX_WORDS] = {0};
    size_t count = 0;
    if (strchr(name, ' ') || strlen(name) >= sizeof(rq_label))
        return parts;
    for (; *(name += strspn(name, "-")) && count < MAX_WORDS; count++) {
        const size_t length = strcspn(name, "-");
        memcpy(words[count].text, name, length);
        words[count].role = role_of(words[count].text, !count, parameters);
        name += length;
    }
    settle_roles(words, count);

    rq_label *const homes[TYPE + 1] = {[BASENAME] = &parts.basename,
                                       [SIZE] = &parts.size_label,
                                       [FINETUNE] = &parts.finetune,
                                       [VERSION] = &parts.version};
    for (size_t i = 0; i < count; i++)
        if (homes[words[i].role])
            append(homes[words[i].role], '-', words[i].text);
    /* With no other part, it is a name and no more. */
    if (!*parts.size_label.text && !*parts.finetune.text && !*parts.version.text)
        *parts.basename.text = '\0';
    return parts;
}

rq_label rq_model_title(const char *name) {
    rq_label title = {""};
    while (*(name += strspn(name, "- "))) {
        rq_label word;
        const size_t length = strcspn(name, "- ");
        snprintf(word.text, sizeof word.text, "%.*s", (int)length, name);
        const bool keeps_case =
            fnmatch("@(*[[:upper:]]*|[0-9]*|v+([0-9])*(.+([0-9])))", word.text, FNM_EXTMATCH) == 0;
        for (char *at = word.text; !keeps_case && *at; at++)
            if (at == word.text || !(isalpha((unsigned char)at[-1]) || at[-1] & 0x80))
                *at = (char)toupper((unsigned char)*at);
        append(&title, ' ', word.text);
        name += length;
    }
    rq_utf8_scrub(title.text);
    return title;
}

rq_label rq_parameters_label(uint64_t parameters) {
    double size = (double)parameters / 1000;
    const char *unit = units;
    for (; size > 1000 && unit[1]; unit++)
        size /= 1000;
    rq_label label;
    snprintf(label.text, sizeof label.text, "%.*f%c", (size <= 0.5) + (size < 9.5), size, *unit);
    return label;
}
