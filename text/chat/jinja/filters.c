/* The filters that take one value, and the tests. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/lexer.h"
#include "text/chat/jinja/print.h"

static rq_value plain_method(rq_jinja *run, const char *name, rq_value text) {
    return rq_call_string_method(&(rq_invocation){.run = run, .keywords = RQ_EMPTY_DICTIONARY},
                                 name, text);
}

static rq_value as_method(const rq_invocation *call) {
    return rq_call_string_method(call, call->builtin->name, call->subject);
}

static rq_value trim(const rq_invocation *call) {
    return rq_call_string_method(call, "strip", call->subject);
}

static rq_value replace(const rq_invocation *call) {
    if (call->arguments.count + call->keywords.list.count < 2)
        rq_jinja_fail(call->run, "replace needs the old text and the new");
    rq_value arguments[] = {rq_value_print(call->run, rq_argument(call, 0, RQ_UNDEFINED)),
                            rq_value_print(call->run, rq_argument(call, 1, RQ_UNDEFINED)),
                            rq_argument(call, 2, RQ_NONE)};
    const rq_invocation method = {
        .run = call->run, .arguments = {arguments, 3}, .keywords = RQ_EMPTY_DICTIONARY};
    return rq_value_string(rq_call_string_method(&method, "replace", call->subject).string);
}

static bool is_in_word(int32_t character) {
    return !rq_is_python_space(character) &&
           !(character > 0 && character < 0x80 && strchr("-({[<", character));
}

/* Its words are not those of the method. */
static rq_value title(const rq_invocation *call) {
    rq_buffer out = {0};
    for (rq_string rest = rq_value_print(call->run, call->subject).string; rest.size;) {
        size_t size = rest.size - rq_strip_start(rest, is_in_word).size;
        if (size < rest.size)
            rq_next_character(rest, &size);
        const rq_value word = rq_value_string(rq_string_slice(rest, 0, size));
        rq_buffer_write(call->run, &out, plain_method(call->run, "capitalize", word).string);
        rest = rq_string_slice(rest, size, rest.size);
    }
    return rq_buffer_value(out);
}

/* A string, or a number of spaces. */
static rq_string indentation(rq_jinja *run, rq_value width) {
    return (width.kind == RQ_VALUE_STRING ? width
                                          : rq_value_operate(run, rq_value_text(" "), "*", width))
        .string;
}

static rq_value indent(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_string margin = indentation(run, rq_argument(call, 0, rq_value_integer(4)));
    const rq_value text = rq_value_operate(run, call->subject, "+", rq_value_text("\n"));
    const rq_list lines = plain_method(run, "splitlines", text).list;
    rq_buffer out = {0};
    for (size_t i = 0; i < lines.count; i++) {
        rq_buffer_put(run, &out, i ? "\n" : "");
        if (i ? lines.items[i].string.size || rq_flag(call, 2) : rq_flag(call, 1))
            rq_buffer_write(run, &out, margin);
        rq_buffer_write(run, &out, lines.items[i].string);
    }
    return rq_buffer_value(out);
}

static rq_value center(const rq_invocation *call) {
    rq_value width = rq_argument(call, 0, rq_value_integer(80));
    const rq_invocation method = {
        .run = call->run, .arguments = {&width, 1}, .keywords = RQ_EMPTY_DICTIONARY};
    return rq_call_string_method(&method, "center", call->subject);
}

static rq_value shorten(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_value end = rq_argument(call, 2, rq_value_text("...")),
                   slack = rq_argument(call, 3, RQ_NONE);
    const int64_t length =
        rq_integer_for(run, rq_argument(call, 0, rq_value_integer(255)), "truncate");
    const int64_t leeway = slack.kind == RQ_VALUE_NONE ? 5 : rq_integer_for(run, slack, "truncate");
    const int64_t end_length = (int64_t)rq_value_length(run, end);
    if (length < end_length || leeway < 0)
        rq_jinja_fail(run, "truncate needs room for its end, and a leeway of 0 or more");
    if ((int64_t)rq_value_length(run, call->subject) - length <= leeway)
        return call->subject;
    const rq_value bounds[] = {RQ_NONE, rq_value_integer(length - end_length), RQ_NONE};
    rq_string kept = rq_string_for(run, rq_value_slice(run, call->subject, bounds), "truncate");
    const char *space = rq_flag(call, 1) ? NULL : memrchr(kept.data, ' ', kept.size);
    if (space)
        kept.size = (size_t)(space - kept.data);
    return rq_value_operate(run, rq_value_string(kept), "+", end);
}

static rq_value count_words(const rq_invocation *call) {
    const rq_list characters = rq_value_items(call->run, rq_value_print(call->run, call->subject));
    int64_t count = 0;
    bool was_in_word = false;
    for (size_t i = 0; i < characters.count; i++) {
        const rq_value character = characters.items[i];
        const bool is_in =
            *character.string.data == '_' || plain_method(call->run, "isalnum", character).integer;
        count += is_in && !was_in_word;
        was_in_word = is_in;
    }
    return rq_value_integer(count);
}

/* Unlike a dot, it does not find a dictionary's items. */
static rq_value attribute(const rq_invocation *call) {
    const rq_string name = rq_string_for(call->run, rq_argument(call, 0, RQ_NONE), "attr");
    const char *terminated = rq_terminated(call->run, name);
    rq_value method;
    if (call->subject.kind == RQ_VALUE_DICTIONARY &&
        !rq_method_find(call->run, call->subject, terminated, &method))
        return (rq_value){.missing = terminated};
    return rq_value_attribute(call->run, call->subject, terminated);
}

static rq_value string(const rq_invocation *call) {
    return rq_value_print(call->run, call->subject);
}

static rq_value safe(const rq_invocation *call) {
    rq_value markup = string(call);
    markup.is_markup = true;
    return markup;
}

static rq_value escape(const rq_invocation *call) {
    return rq_value_escape(call->run, call->subject);
}

static rq_value format(const rq_invocation *call) {
    const rq_value arguments = call->keywords.list.count
                                   ? call->keywords
                                   : rq_value_array(RQ_VALUE_TUPLE, call->arguments);
    return rq_format_percent(call->run, string(call).string, arguments);
}

/* transformers' own, which unlike Jinja's neither escapes for HTML nor sorts. */
static rq_value to_json(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_value width = rq_argument(call, 1, RQ_NONE),
                   separators = rq_argument(call, 2, RQ_NONE);
    rq_json_style style = {rq_string_of(", "), rq_string_of(": "), .is_ascii = rq_flag(call, 0),
                           .sorts_keys = rq_flag(call, 3)};
    if (width.kind != RQ_VALUE_NONE) {
        style.indent = indentation(run, width);
        style.item_separator = rq_string_of(",");
    }
    if (separators.kind != RQ_VALUE_NONE) {
        const rq_list pair = rq_value_items(run, separators);
        if (pair.count != 2)
            rq_jinja_fail(run, "tojson takes two separators");
        style.item_separator = rq_string_for(run, pair.items[0], "a separator");
        style.key_separator = rq_string_for(run, pair.items[1], "a separator");
    }
    rq_buffer out = {0};
    rq_write_json(run, &out, call->subject, &style);
    return rq_buffer_value(out);
}

static rq_value or_default(const rq_invocation *call) {
    const bool is_missing = call->subject.kind == RQ_VALUE_UNDEFINED ||
                            (rq_flag(call, 1) && !rq_value_is_true(call->subject));
    return is_missing ? rq_argument(call, 0, rq_value_text("")) : call->subject;
}

/* The subject, or the number that it spells, or else none. */
static rq_value as_number(const rq_invocation *call) {
    const rq_value value = call->subject;
    rq_value_expect(call->run, value, ~RQ_KIND(UNDEFINED), call->builtin->name);
    if (value.kind != RQ_VALUE_STRING)
        return rq_value_is(value, RQ_NUMBERS) ? value : RQ_NONE;
    const rq_string text = rq_python_strip(rq_string_for(call->run, value, call->builtin->name));
    char *spelling = rq_terminated(call->run, text), *end;
    strtod(spelling, &end);
    const bool is_number = text.size && end == spelling + text.size && !strpbrk(spelling, "xX(");
    return is_number ? rq_value_number(spelling) : RQ_NONE;
}

static rq_value to_integer(const rq_invocation *call) {
    const rq_value number = as_number(call);
    if (rq_value_is(number, RQ_INTEGERS))
        return rq_value_integer(number.integer);
    if (number.kind == RQ_VALUE_NONE || !isfinite(number.real))
        return rq_argument(call, 0, rq_value_integer(0));
    if (!number.digits && fabs(number.real) >= 0x1p63)
        rq_jinja_fail(call->run, "a number is too large");
    return number.digits ? number : rq_value_integer((int64_t)number.real);
}

static rq_value to_float(const rq_invocation *call) {
    const rq_value number = as_number(call);
    return number.kind == RQ_VALUE_NONE ? rq_argument(call, 0, rq_value_float(0))
                                        : rq_value_float(rq_real_for(call->run, number, "float"));
}

static rq_value absolute(const rq_invocation *call) {
    const bool is_negative = signbit(rq_real_for(call->run, call->subject, "abs"));
    return rq_value_operate(call->run, call->subject, "*", rq_value_integer(is_negative ? -1 : 1));
}

static rq_value rounded(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const double number = rq_real_for(run, call->subject, "round");
    const int64_t decimals =
        rq_integer_for(run, rq_argument(call, 0, rq_value_integer(0)), "round");
    const rq_string method =
        rq_string_for(run, rq_argument(call, 1, rq_value_text("common")), "round");
    if (decimals < 0 || decimals > 22)
        rq_jinja_fail(run, "round takes from 0 to 22 decimals");
    const double scale = pow(10, (double)decimals);
    if (rq_string_equals(method, rq_string_of("ceil")) ||
        rq_string_equals(method, rq_string_of("floor")))
        return rq_value_float((*method.data == 'c' ? ceil : floor)(number * scale) / scale + 0.0);
    if (call->subject.kind != RQ_VALUE_FLOAT)
        return rq_value_integer(call->subject.integer);
    rq_buffer digits = {0};
    rq_buffer_printf(run, &digits, "%.*f", (int)decimals, number);
    return rq_value_float(strtod(digits.data, NULL));
}

const rq_builtin rq_value_filters[] = {
    {"abs", absolute, {0}},
    {"attr", attribute, {"name"}},
    {"capitalize", as_method, {0}},
    {"center", center, {"width"}},
    {"d", or_default, {"default_value", "boolean"}},
    {"default", or_default, {"default_value", "boolean"}},
    {"e", escape, {0}},
    {"escape", escape, {0}},
    {"float", to_float, {"default"}},
    {"format", format, {"*"}},
    {"indent", indent, {"width", "first", "blank"}},
    {"int", to_integer, {"default"}},
    {"lower", as_method, {0}},
    {"replace", replace, {"old", "new", "count"}},
    {"round", rounded, {"precision", "method"}},
    {"safe", safe, {0}},
    {"string", string, {0}},
    {"title", title, {0}},
    {"tojson", to_json, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", trim, {"chars"}},
    {"truncate", shorten, {"length", "killwords", "end", "leeway"}},
    {"upper", as_method, {0}},
    {"wordcount", count_words, {0}},
    {0},
};

rq_value rq_apply_filter(rq_invocation call, const char *name) {
    call.builtin = rq_builtin_find(call.run, rq_value_filters, name);
    if (!call.builtin)
        call.builtin = rq_builtin_find(call.run, rq_list_filters, name);
    if (!call.builtin)
        rq_jinja_fail(call.run, "the filter %s is not supported", name);
    return rq_builtin_call(&call);
}

static const struct {
    const char *name;
    unsigned kinds;
} tests_of_kind[] = {
    {"defined", ~RQ_KIND(UNDEFINED)},
    {"undefined", RQ_KIND(UNDEFINED)},
    {"none", RQ_KIND(NONE)},
    {"string", RQ_KIND(STRING)},
    {"mapping", RQ_KIND(DICTIONARY)},
    {"iterable", RQ_SIZED | RQ_KIND(GENERATOR) | RQ_KIND(LOOP)},
    {"sequence", RQ_SIZED & ~RQ_KIND(VIEW)},
    {"boolean", RQ_KIND(BOOLEAN)},
    {"integer", RQ_KIND(INTEGER)},
    {"float", RQ_KIND(FLOAT)},
    {"number", RQ_NUMBERS},
    {"callable", RQ_KIND(UNDEFINED) | RQ_KIND(LOOP) | RQ_KIND(FUNCTION) | RQ_KIND(MACRO)},
};

static const char *const tests_by_operator[][2] = {
    {"equalto", "=="}, {"eq", "=="},      {"==", "=="},         {"ne", "!="},
    {"!=", "!="},      {"lessthan", "<"}, {"lt", "<"},          {"<", "<"},
    {"le", "<="},      {"<=", "<="},      {"greaterthan", ">"}, {"gt", ">"},
    {">", ">"},        {"ge", ">="},      {">=", ">="},         {"in", "in"},
};

static bool leaves(rq_jinja *run, rq_value number, rq_value divisor, int64_t remainder) {
    return rq_values_equal(run, rq_value_operate(run, number, "%", divisor),
                           rq_value_integer(remainder));
}

static bool test_alone(rq_jinja *run, const char *name, rq_value value) {
    for (size_t i = 0; i < RQ_COUNT(tests_of_kind); i++)
        if (strcmp(tests_of_kind[i].name, name) == 0)
            return rq_value_is(value, tests_of_kind[i].kinds);
    if (strcmp(name, "true") == 0 || strcmp(name, "false") == 0)
        return value.kind == RQ_VALUE_BOOLEAN && value.integer == (*name == 't');
    if (strcmp(name, "odd") == 0 || strcmp(name, "even") == 0)
        return leaves(run, value, rq_value_integer(2), *name == 'o');
    if (strcmp(name, "lower") == 0 || strcmp(name, "upper") == 0)
        return plain_method(run, *name == 'l' ? "islower" : "isupper", value).integer;
    rq_jinja_fail(run, "the test %s is not supported with no argument", name);
}

static bool test_against(rq_jinja *run, const char *name, rq_value value, rq_value other) {
    for (size_t i = 0; i < RQ_COUNT(tests_by_operator); i++)
        if (strcmp(tests_by_operator[i][0], name) == 0)
            return rq_value_operate(run, value, tests_by_operator[i][1], other).integer;
    if (strcmp(name, "divisibleby") == 0)
        return leaves(run, value, other, 0);
    if (strcmp(name, "sameas") == 0) /* values do not change, so equal ones may as well be one */
        return value.kind == other.kind && rq_values_equal(run, value, other);
    rq_jinja_fail(run, "the test %s is not supported with an argument", name);
}

bool rq_apply_test(rq_invocation call, const char *name) {
    rq_jinja_charge(call.run, RQ_WORK_OF_A_STEP);
    if (call.arguments.count > 1 || call.keywords.list.count)
        rq_jinja_fail(call.run, "the test %s does not take these arguments", name);
    return call.arguments.count
               ? test_against(call.run, name, call.subject, call.arguments.items[0])
               : test_alone(call.run, name, call.subject);
}
