#include "formats/hf/front_matter.h"

#include <string.h>

#include "base/text.h"

#define BLANKS " \t"
#define LINE_ENDS "\r\n"

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + (*line != '\0');
}

static bool is_fence(const char *line) {
    return rq_starts_with(line, "---") && strchr(LINE_ENDS, line[3 + strspn(line + 3, BLANKS)]);
}

/* Each of these two copies a scalar, if it fits, and gives what follows it. */
static const char *take_quoted(const char *at, rq_label *word) {
    const char quote = *at++;
    for (size_t size = 0; !strchr(LINE_ENDS, *at) && size + 1 < sizeof word->text; at++) {
        const bool escapes = quote == '"' ? *at == '\\' && (at[1] == '"' || at[1] == '\\')
                                          : *at == quote && at[1] == quote;
        if (!escapes && *at == quote)
            return at + 1;
        at += escapes;
        word->text[size++] = *at;
    }
    *word->text = '\0';
    return at + strcspn(at, LINE_ENDS);
}

static const char *take_plain(const char *at, const char *ends, rq_label *word) {
    size_t size = 0;
    while (!strchr(ends, at[size]) && !(at[size] == '#' && (!size || strchr(BLANKS, at[size - 1]))))
        size++;
    const char *rest = at + size;
    while (size && strchr(BLANKS, at[size - 1]))
        size--;
    if (size < sizeof word->text)
        memcpy(word->text, at, size);
    static const char *const no_words[] = {"null", "~", "[|>&*!{[]*", "*: *", "*:", NULL};
    if (rq_matches_any(word->text, no_words))
        *word->text = '\0';
    return rest;
}

/* Gives what follows it, or NULL after a failure. */
static const char *add_scalar(const char *at, const char *ends, rq_names *values, rq_arena *arena,
                              rq_error *error) {
    rq_label word = {""};
    at += strspn(at, BLANKS);
    at = *at == '"' || *at == '\'' ? take_quoted(at, &word) : take_plain(at, ends, &word);
    return !*word.text || rq_names_add(values, arena, word.text, error) ? at : NULL;
}

/* [a, b] */
static bool add_flow_list(const char *at, rq_names *values, rq_arena *arena, rq_error *error) {
    do {
        at += 1 + strspn(at + 1, BLANKS LINE_ENDS);
        if (!(at = add_scalar(at, ",]" LINE_ENDS, values, arena, error)))
            return false;
        at += strspn(at, BLANKS);
    } while (*at == ',');
    return true;
}

/* Lines that start with a dash, all as deep as the first. */
static bool add_block_list(const char *line, rq_names *values, rq_arena *arena, rq_error *error) {
    for (size_t depth = SIZE_MAX; *line; line = next_line(line)) {
        const size_t indent = strspn(line, BLANKS);
        if (strchr("#" LINE_ENDS, line[indent]) || indent > depth)
            continue;
        if (!rq_starts_with(line + indent, "- "))
            break;
        depth = indent;
        if (!add_scalar(line + indent + 1, LINE_ENDS, values, arena, error))
            return false;
    }
    return true;
}

bool rq_front_matter_values(const char *card, const char *key, rq_names *values, rq_arena *arena,
                            rq_error *error) {
    if (rq_starts_with(card, "\xEF\xBB\xBF"))
        card += 3;
    if (!is_fence(card))
        return true;
    for (const char *line = next_line(card); *line && !is_fence(line); line = next_line(line)) {
        if (!rq_starts_with(line, key) || line[strlen(key)] != ':')
            continue;
        const char *value = line + strlen(key) + 1;
        value += strspn(value, BLANKS);
        if (*value == '[')
            return add_flow_list(value, values, arena, error);
        if (strchr("#" LINE_ENDS, *value))
            return add_block_list(next_line(line), values, arena, error);
        return add_scalar(value, LINE_ENDS, values, arena, error);
    }
    return true;
}
