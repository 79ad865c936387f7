/* The methods of a string. Letter case is changed one character at a time. */
#include <string.h>
#include <utf8proc.h>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/lexer.h"
#include "text/chat/jinja/print.h"

static rq_string subject(const rq_invocation *call) {
    return rq_string_for(call->run, call->subject, call->builtin->name);
}

static rq_string string_argument(const rq_invocation *call, size_t index) {
    return rq_string_for(call->run, rq_argument(call, index, RQ_NONE), call->builtin->name);
}

/* A negative one is no limit. */
static uint64_t limit_argument(const rq_invocation *call, size_t index) {
    const rq_value limit = rq_argument(call, index, RQ_NONE);
    return limit.kind == RQ_VALUE_NONE
               ? UINT64_MAX
               : (uint64_t)rq_integer_for(call->run, limit, call->builtin->name);
}

/* Methods come in pairs, such as find and rfind. */
static bool is_from_right(const rq_invocation *call) {
    return *call->builtin->name == 'r';
}

static rq_value like_subject(const rq_invocation *call, rq_string text) {
    rq_value result = rq_value_string(text);
    result.is_markup = call->subject.is_markup;
    return result;
}

/* NULL where it has none. */
static const char *search(rq_jinja *run, rq_string text, rq_string part, bool from_right) {
    rq_jinja_charge(run, RQ_WORK_OF_A_STEP + part.size);
    if (!from_right)
        return memmem(text.data, text.size, part.data, part.size);
    for (size_t end = text.size + 1; end-- > part.size;) {
        rq_jinja_charge(run, part.size);
        if (memcmp(text.data + end - part.size, part.data, part.size) == 0)
            return text.data + end - part.size;
    }
    return NULL;
}

static rq_string before(rq_string text, const char *place) {
    return rq_string_slice(text, 0, (size_t)(place - text.data));
}

static rq_string after(rq_string text, const char *place, size_t size) {
    return rq_string_slice(text, (size_t)(place - text.data) + size, text.size);
}

static bool has_at_end(rq_string text, rq_string part, bool is_suffix) {
    return part.size <= text.size &&
           memcmp(text.data + (is_suffix ? text.size - part.size : 0), part.data, part.size) == 0;
}

/* Also endswith. Each takes one string, or a tuple of them. */
static rq_value starts_with(const rq_invocation *call) {
    rq_value given = rq_argument(call, 0, RQ_NONE);
    const rq_list parts =
        given.kind == RQ_VALUE_TUPLE ? rq_value_items(call->run, given) : (rq_list){&given, 1};
    bool found = false;
    for (size_t i = 0; i < parts.count && !found; i++)
        found = has_at_end(call->subject.string,
                           rq_string_for(call->run, parts.items[i], call->builtin->name),
                           *call->builtin->name == 'e');
    return rq_value_boolean(found);
}

/* Also removesuffix. */
static rq_value remove_prefix(const rq_invocation *call) {
    const bool is_suffix = strcmp(call->builtin->name, "removesuffix") == 0;
    const rq_string text = call->subject.string, part = string_argument(call, 0);
    const size_t cut = has_at_end(text, part, is_suffix) ? part.size : 0;
    return like_subject(call, (rq_string){text.data + (is_suffix ? 0 : cut), text.size - cut});
}

static bool is_stripped(const rq_invocation *call, rq_string character) {
    if (rq_argument(call, 0, RQ_NONE).kind == RQ_VALUE_NONE)
        return rq_is_python_space(rq_next_character(character, &(size_t){0}));
    return search(call->run, string_argument(call, 0), character, false);
}

/* Also lstrip and rstrip. */
static rq_value strip(const rq_invocation *call) {
    const rq_string text = subject(call);
    size_t start = 0, end = text.size;
    for (size_t at = start; !is_from_right(call) && start < end; start = at) {
        rq_next_character(text, &at);
        if (!is_stripped(call, rq_string_slice(text, start, at)))
            break;
    }
    for (size_t at = end; *call->builtin->name != 'l' && start < end; end = at) {
        rq_previous_character(text, &at);
        if (!is_stripped(call, rq_string_slice(text, at, end)))
            break;
    }
    return like_subject(call, rq_string_slice(text, start, end));
}

static bool is_not_space(int32_t character) {
    return !rq_is_python_space(character);
}

static rq_list split_at_spaces(rq_jinja *run, rq_string rest, uint64_t limit, bool from_right) {
    rq_string (*const skip)(rq_string, rq_character_class *) =
        from_right ? rq_strip_end : rq_strip_start;
    rq_list pieces = {0};
    while ((rest = skip(rest, rq_is_python_space)).size) {
        const rq_string beyond =
            pieces.count < limit ? skip(rest, is_not_space) : (rq_string){rest.data, 0};
        const rq_string word = {rest.data + (from_right ? beyond.size : 0),
                                rest.size - beyond.size};
        rq_list_append(run, &pieces, rq_value_string(word));
        rest = beyond;
    }
    return pieces;
}

/* The pieces are in the order in which they are found. */
static rq_list split_at(rq_jinja *run, rq_string rest, rq_string separator, uint64_t limit,
                        bool from_right) {
    if (!separator.size)
        rq_jinja_fail(run, "a separator cannot be empty");
    rq_list pieces = {0};
    for (const char *at; pieces.count < limit && (at = search(run, rest, separator, from_right));) {
        const rq_string sides[] = {before(rest, at), after(rest, at, separator.size)};
        rq_list_append(run, &pieces, rq_value_string(sides[from_right]));
        rest = sides[!from_right];
    }
    rq_list_append(run, &pieces, rq_value_string(rest));
    return pieces;
}

/* Also rsplit. */
static rq_value split(const rq_invocation *call) {
    const bool from_right = is_from_right(call);
    const uint64_t limit = limit_argument(call, 1);
    const rq_list pieces =
        rq_argument(call, 0, RQ_NONE).kind == RQ_VALUE_NONE
            ? split_at_spaces(call->run, subject(call), limit, from_right)
            : split_at(call->run, subject(call), string_argument(call, 0), limit, from_right);
    const rq_value bounds[] = {RQ_NONE, RQ_NONE, rq_value_integer(from_right ? -1 : 1)};
    return rq_value_slice(call->run, rq_value_array(RQ_VALUE_LIST, pieces), bounds);
}

/* Also rpartition. */
static rq_value partition(const rq_invocation *call) {
    const bool from_right = is_from_right(call);
    const rq_string separator = string_argument(call, 0);
    const rq_list pieces = split_at(call->run, subject(call), separator, 1, from_right);
    rq_value *parts = rq_jinja_alloc(call->run, 3, sizeof *parts);
    parts[from_right ? 2 : 0] = pieces.items[0];
    parts[1] = pieces.count > 1 ? rq_value_string(separator) : rq_value_text("");
    parts[from_right ? 0 : 2] = pieces.count > 1 ? pieces.items[1] : parts[1];
    return rq_value_array(RQ_VALUE_TUPLE, (rq_list){parts, 3});
}

static bool is_within_line(int32_t character) {
    return !(character >= '\n' && character <= '\r') && !(character >= 0x1C && character <= 0x1E) &&
           character != 0x85 && character != 0x2028 && character != 0x2029;
}

static rq_value split_lines(const rq_invocation *call) {
    const bool keeps_ends = rq_flag(call, 0);
    rq_list lines = {0};
    for (rq_string rest = subject(call); rest.size;) {
        const rq_string end = rq_strip_start(rest, is_within_line);
        size_t size = rq_string_starts_with(end, "\r\n");
        if (end.size)
            rq_next_character(end, &size);
        rq_list_append(call->run, &lines,
                       rq_value_string(before(rest, end.data + keeps_ends * size)));
        rest = after(end, end.data, size);
    }
    return rq_value_array(RQ_VALUE_LIST, lines);
}

/* An empty string is found around every character. */
static rq_list pieces_between(const rq_invocation *call, uint64_t limit) {
    const rq_string text = subject(call), part = string_argument(call, 0);
    if (part.size)
        return split_at(call->run, text, part, limit, false);
    rq_list pieces = {0};
    size_t start = 0;
    for (size_t end = 0; pieces.count < limit; rq_next_character(text, &end)) {
        rq_list_append(call->run, &pieces, rq_value_string(rq_string_slice(text, start, end)));
        if ((start = end) == text.size)
            break;
    }
    rq_list_append(call->run, &pieces, rq_value_string(rq_string_slice(text, start, text.size)));
    return pieces;
}

static rq_value joined(const rq_invocation *call, rq_list pieces, rq_string separator) {
    rq_buffer out = {0};
    for (size_t i = 0; i < pieces.count; i++) {
        if (i)
            rq_buffer_write(call->run, &out, separator);
        rq_buffer_write(call->run, &out, rq_string_for(call->run, pieces.items[i], "join"));
    }
    return like_subject(call, rq_buffer_value(out).string);
}

static rq_value replace(const rq_invocation *call) {
    return joined(call, pieces_between(call, limit_argument(call, 2)), string_argument(call, 1));
}

static rq_value count(const rq_invocation *call) {
    return rq_value_integer((int64_t)pieces_between(call, UINT64_MAX).count - 1);
}

static rq_value join(const rq_invocation *call) {
    return joined(call, rq_value_items(call->run, rq_argument(call, 0, RQ_NONE)), subject(call));
}

/* Also rfind, index and rindex. */
static rq_value find(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_value start = rq_argument(call, 1, RQ_NONE), end = rq_argument(call, 2, RQ_NONE);
    const bool is_part = start.kind != RQ_VALUE_NONE || end.kind != RQ_VALUE_NONE;
    const rq_string text =
        is_part ? rq_value_slice(run, call->subject, (rq_value[]){start, end, RQ_NONE}).string
                : subject(call);
    const char *at = search(run, text, string_argument(call, 0), is_from_right(call));
    if (!at && strstr(call->builtin->name, "index"))
        rq_jinja_fail(run, "index: the string has no such part");
    if (!at)
        return rq_value_integer(-1);
    size_t index = rq_value_length(run, rq_value_string(before(text, at)));
    if (start.kind != RQ_VALUE_NONE)
        index += rq_value_length(
            run, rq_value_slice(run, call->subject, (rq_value[]){RQ_NONE, start, RQ_NONE}));
    return rq_value_integer((int64_t)index);
}

static bool is_in(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    return utf8proc_category(character) >= first && utf8proc_category(character) <= last;
}

static bool is_cased(int32_t character) {
    return is_in(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

/* Also lower, capitalize and title. */
static rq_value upper(const rq_invocation *call) {
    const char method = *call->builtin->name;
    const rq_string text = subject(call);
    rq_buffer out = {0};
    bool is_raised = method != 'l';
    for (size_t at = 0; at < text.size;) {
        const size_t start = out.size;
        const int32_t character = rq_next_character(text, &at);
        if (character == 0xDF && is_raised)
            rq_buffer_put(call->run, &out, method == 'u' ? "SS" : "Ss");
        else
            rq_buffer_put_character(call->run, &out,
                                    (is_raised ? utf8proc_toupper : utf8proc_tolower)(character));
        rq_buffer_derive(call->run, &out, start, text.data + at - 1);
        is_raised = method == 'u' || (method == 't' && !is_cased(character));
    }
    return like_subject(call, rq_buffer_value(out).string);
}

static rq_value casefold(const rq_invocation *call) {
    const rq_string text = subject(call);
    rq_buffer out = {0};
    for (size_t at = 0; at < text.size;) {
        const size_t start = out.size;
        int32_t folded[3]; /* the most that Unicode makes of one */
        const ptrdiff_t count = utf8proc_decompose_char(rq_next_character(text, &at), folded, 3,
                                                        UTF8PROC_CASEFOLD, NULL);
        for (ptrdiff_t i = 0; i < count && i < 3; i++)
            rq_buffer_put_character(call->run, &out, folded[i]);
        rq_buffer_derive(call->run, &out, start, text.data + at - 1);
    }
    return like_subject(call, rq_buffer_value(out).string);
}

/* Also ljust, rjust and zfill, whose zeros go after a sign. */
static rq_value center(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const char method = *call->builtin->name;
    const rq_string text = subject(call);
    const rq_value fill = rq_argument(call, 1, rq_value_text(method == 'z' ? "0" : " "));
    if (fill.kind != RQ_VALUE_STRING || rq_value_length(run, fill) != 1)
        rq_jinja_fail(run, "%s fills with one character", call->builtin->name);
    const int64_t width = rq_integer_for(run, rq_argument(call, 0, RQ_NONE), call->builtin->name);
    const int64_t length = (int64_t)rq_value_length(run, call->subject);
    const int64_t gap = width > length ? width - length : 0;
    const int64_t left = method == 'c' ? gap / 2 + (gap & width & 1) : method == 'l' ? 0 : gap;
    const size_t sign = method == 'z' && text.size && (*text.data == '+' || *text.data == '-');
    rq_buffer out = {0};
    rq_buffer_write(run, &out, rq_string_slice(text, 0, sign));
    rq_buffer_repeat(run, &out, fill.string, left);
    rq_buffer_write(run, &out, rq_string_slice(text, sign, text.size));
    rq_buffer_repeat(run, &out, fill.string, gap - left);
    return like_subject(call, rq_buffer_value(out).string);
}

static bool is_letter(int32_t character) {
    return is_in(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

static bool is_digit(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_ND;
}

static bool is_letter_or_number(int32_t character) {
    return is_letter(character) || is_in(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

static rq_value consists_of(const rq_invocation *call, rq_character_class *is_member) {
    return rq_value_boolean(call->subject.string.size &&
                            !rq_strip_start(subject(call), is_member).size);
}

static rq_value isalpha_method(const rq_invocation *call) {
    return consists_of(call, is_letter);
}

static rq_value isdigit_method(const rq_invocation *call) {
    return consists_of(call, is_digit);
}

static rq_value isalnum_method(const rq_invocation *call) {
    return consists_of(call, is_letter_or_number);
}

static rq_value isspace_method(const rq_invocation *call) {
    return consists_of(call, rq_is_python_space);
}

/* Also islower. */
static rq_value isupper_method(const rq_invocation *call) {
    const utf8proc_category_t wanted =
        strcmp(call->builtin->name, "isupper") == 0 ? UTF8PROC_CATEGORY_LU : UTF8PROC_CATEGORY_LL;
    const rq_string text = subject(call);
    size_t cased = 0, right = 0;
    for (size_t at = 0; at < text.size;) {
        const int32_t character = rq_next_character(text, &at);
        cased += is_cased(character);
        right += utf8proc_category(character) == wanted;
    }
    return rq_value_boolean(cased && right == cased);
}

static rq_value format(const rq_invocation *call) {
    return rq_format_braces(call->run, subject(call), call->arguments, call->keywords);
}

const rq_builtin rq_string_methods[] = {
    {"capitalize", upper, {0}},
    {"casefold", casefold, {0}},
    {"center", center, {"", ""}},
    {"count", count, {""}},
    {"endswith", starts_with, {""}},
    {"find", find, {"", "", ""}},
    {"format", format, {"*"}},
    {"index", find, {"", "", ""}},
    {"isalnum", isalnum_method, {0}},
    {"isalpha", isalpha_method, {0}},
    {"isdigit", isdigit_method, {0}},
    {"islower", isupper_method, {0}},
    {"isspace", isspace_method, {0}},
    {"isupper", isupper_method, {0}},
    {"join", join, {""}},
    {"ljust", center, {"", ""}},
    {"lower", upper, {0}},
    {"lstrip", strip, {"chars"}},
    {"partition", partition, {""}},
    {"removeprefix", remove_prefix, {""}},
    {"removesuffix", remove_prefix, {""}},
    {"replace", replace, {"old", "new", "count"}},
    {"rfind", find, {"", "", ""}},
    {"rindex", find, {"", "", ""}},
    {"rjust", center, {"", ""}},
    {"rpartition", partition, {""}},
    {"rsplit", split, {"sep", "maxsplit"}},
    {"rstrip", strip, {"chars"}},
    {"split", split, {"sep", "maxsplit"}},
    {"splitlines", split_lines, {"keepends"}},
    {"startswith", starts_with, {""}},
    {"strip", strip, {"chars"}},
    {"title", upper, {0}},
    {"upper", upper, {0}},
    {"zfill", center, {""}},
    {"encode", rq_unsupported, {"*"}},
    {"expandtabs", rq_unsupported, {"*"}},
    {"format_map", rq_unsupported, {"*"}},
    {"isascii", rq_unsupported, {"*"}},
    {"isdecimal", rq_unsupported, {"*"}},
    {"isidentifier", rq_unsupported, {"*"}},
    {"isnumeric", rq_unsupported, {"*"}},
    {"isprintable", rq_unsupported, {"*"}},
    {"istitle", rq_unsupported, {"*"}},
    {"maketrans", rq_unsupported, {"*"}},
    {"swapcase", rq_unsupported, {"*"}},
    {"translate", rq_unsupported, {"*"}},
    {0},
};

rq_value rq_call_string_method(const rq_invocation *call, const char *name, rq_value text) {
    rq_invocation method = *call;
    method.builtin = rq_builtin_find(call->run, rq_string_methods, name);
    method.subject = rq_value_print(call->run, text);
    return rq_builtin_call(&method);
}
