#include "text/tokenizer/pattern.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/arena.h"
#include "base/text.h"

/* Oniguruma's \s. That of PCRE2 also takes U+180E, which Unicode no longer counts as a space. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

/* Since 10.40, PCRE2 takes the bare name of a script to include its extensions, such as "、". */
#define HAN "\\p{Han}"
#if PCRE2_MINOR >= 40
#define HAN_SCRIPT "\\p{sc:Han}"
#else
#define HAN_SCRIPT HAN
#endif

/* The bytes that one byte of a pattern can become. */
enum { MAX_GROWTH = 16 };

static bool is_one_of(char character, const char *set) {
    return character && strchr(set, character);
}

static bool is_shared_escape(const char *escape) {
    /* General categories only. */
    if (is_one_of(escape[1], "pP"))
        return escape[2] == '{' && is_one_of(escape[3], "CLMNPSZ") &&
               (escape[4] == '}' || (escape[4] && escape[5] == '}'));
    return !isalnum((uint8_t)escape[1]) || is_one_of(escape[1], "dDfnrt") ||
           rq_starts_with(escape, "\\x{");
}

static bool is_shared_group(const char *group) {
    if (group[1] != '?')
        return group[1] != '*';
    return is_one_of(group[2], ":=!>") || rq_starts_with(group, "(?i:") ||
           rq_starts_with(group, "(?<=") || rq_starts_with(group, "(?<!");
}

/* Only Oniguruma reads {,n} as a count, and only PCRE2 reads {n,m}+ as possessive. */
static bool is_shared_count(const char *count) {
    const size_t length = strspn(count + 1, "0123456789,");
    const char *close = count + 1 + length;
    return *close != '}' || (count[1] != ',' && !is_one_of(close[1], "+?"));
}

/* Whether both engines read what starts at `at` alike. */
static bool is_shared(const char *at, bool in_class) {
    if (*at == '\\')
        return is_shared_escape(at);
    if (in_class)
        return *at != '[' && !rq_starts_with(at, "&&");
    if (*at == '[')
        return at[1 + (at[1] == '^')] != ']';
    if (*at == '(')
        return is_shared_group(at);
    return *at != '{' || is_shared_count(at);
}

/* Past the general categories that a class starts with. */
static const char *skip_categories(const char *at) {
    while (rq_starts_with(at, "\\p") && is_shared_escape(at))
        at = strchr(at, '}') + 1;
    return at;
}

static bool lists(const char *start, const char *end, const char *category, int letters) {
    char escape[8];
    const int size = snprintf(escape, sizeof escape, "\\p{%.*s}", letters, category);
    return memmem(start, (size_t)(end - start), escape, (size_t)size);
}

/* PCRE2 has no intersection, but [A&&[^B]] is the class without B and what A leaves out. A group
 * with a lookahead would do too, but takes stack for each character of a run. */
static char *exclude_other_categories(const char *start, const char *end, char *out) {
    static const char all[] = "CcCfCnCoCsLlLmLoLtLuMcMeMnNdNlNoPcPdPePfPiPoPsScSkSmSoZlZpZs";
    out = stpcpy(out, "[^");
    for (const char *category = all; *category; category += 2)
        if (!lists(start, end, category, 1) && !lists(start, end, category, 2))
            out = stpcpy(mempcpy(stpcpy(out, "\\p{"), category, 2), "}");
    return out;
}

/* Translates a class of the form [CATEGORIES&&[^\p{Han}]], if one is next. */
static bool take_intersection(const char **at, char **out) {
    static const char ending[] = "&&[^" HAN "]]";
    const char *end = **at == '[' ? skip_categories(*at + 1) : NULL;
    if (!end || end == *at + 1 || !rq_starts_with(end, ending))
        return false;
    *out = stpcpy(exclude_other_categories(*at, end, *out), HAN_SCRIPT "]");
    *at = end + strlen(ending);
    return true;
}

static bool translate(const char *pattern, char *out, rq_error *error) {
    bool in_class = false;
    for (const char *at = pattern; *at;) {
        if (!in_class && take_intersection(&at, &out))
            continue;
        size_t length = at[0] == '\\' && at[1] ? 2 : 1;
        if (rq_starts_with(at, HAN)) {
            out = stpcpy(out, HAN_SCRIPT);
            length = strlen(HAN);
        } else if (rq_starts_with(at, "\\s"))
            out = stpcpy(out, in_class ? SPACES : "[" SPACES "]");
        else if (rq_starts_with(at, "\\S") && !in_class)
            out = stpcpy(out, "[^" SPACES "]");
        else if (is_shared(at, in_class))
            out = mempcpy(out, at, length);
        else
            return rq_fail(error, "the syntax at \"%.12s\" is not supported", at);
        in_class = *at == '[' || (in_class && *at != ']');
        at += length;
    }
    return true;
}

bool rq_pattern_fail(int code, rq_error *error) {
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(code, message, sizeof message);
    return rq_fail(error, "%s", (const char *)message);
}

pcre2_code *rq_pattern_compile(const char *pattern, rq_error *error) {
    rq_arena scratch = {0};
    pcre2_code *code = NULL;
    char *translated = rq_arena_alloc(&scratch, strlen(pattern) + 1, MAX_GROWTH, error);
    if (translated && translate(pattern, translated, error)) {
        int status;
        PCRE2_SIZE offset;
        code = pcre2_compile((PCRE2_SPTR)translated, PCRE2_ZERO_TERMINATED,
                             PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &status, &offset, NULL);
        if (code)
            pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* or else it is interpreted */
        else
            rq_pattern_fail(status, error);
    }
    rq_arena_free(&scratch);
    return code;
}
