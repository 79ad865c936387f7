#include "text/chat/jinja/builtins.h"

#include <string.h>
#include <time.h>

#include "base/arith.h"
#include "base/text.h"
#include "text/chat/jinja/lexer.h"
#include "text/tokenizer/unicode.h"

#define KIND(name) (1u << RQ_VALUE_##name)
#define ANY_KIND (~0u)

static rq_value argument(const rq_invocation *call, size_t index) {
    return call->arguments.items[index];
}

static rq_value make_namespace(rq_heap *heap, const rq_invocation *call) {
    /* Fields are added behind a nameless first one, so that every copy sees them. */
    return (rq_value){.kind = RQ_VALUE_NAMESPACE,
                      .fields = rq_bind(heap, call->keywords, "", (rq_value){0})};
}

static rq_value raise_exception(rq_heap *heap, const rq_invocation *call) {
    return rq_refusal(heap, "the template says \"%s\"", argument(call, 0).text);
}

static rq_value strftime_now(rq_heap *heap, const rq_invocation *call) {
    const char *format = argument(call, 0).text;
    static const char *const only_python[] = {"*%[fzZ:]*", NULL};
    const time_t now = time(NULL);
    struct tm local;
    char text[256];
    if (rq_matches_any(format, only_python) || !localtime_r(&now, &local) ||
        !strftime(text, sizeof text, format, &local))
        return rq_refusal(heap, "the date format \"%s\" is not supported", format);
    return rq_value_format(heap, RQ_VALUE_STRING, "%s", text);
}

static rq_value starts_with(rq_heap *heap, const rq_invocation *call) {
    (void)heap;
    return rq_value_boolean(rq_starts_with(call->subject.text, argument(call, 0).text));
}

static rq_value ends_with(rq_heap *heap, const rq_invocation *call) {
    (void)heap;
    return rq_value_boolean(rq_ends_with(call->subject.text, argument(call, 0).text));
}

static rq_value substring(rq_heap *heap, const char *start, size_t size) {
    return rq_value_format(heap, RQ_VALUE_STRING, "%.*s", (int)size, start);
}

static bool is_stripped(rq_heap *heap, const rq_invocation *call, int32_t character) {
    if (!call->arguments.count)
        return rq_is_python_space(character);
    const rq_string set = rq_string_of(argument(call, 0).text);
    for (size_t at = 0; at < set.size && rq_heap_charge(heap, set.size);)
        if (rq_next_character(set, &at) == character)
            return true;
    return false;
}

/* Also lstrip and rstrip. */
static rq_value strip(rq_heap *heap, const rq_invocation *call) {
    const rq_string text = rq_string_of(call->subject.text);
    size_t start = 0, end = text.size;
    for (size_t at = start; *call->name != 'r' && start < end; start = at)
        if (!is_stripped(heap, call, rq_next_character(text, &at)))
            break;
    for (size_t at = end; *call->name != 'l' && start < end; end = at)
        if (!is_stripped(heap, call, rq_previous_character(text, &at)))
            break;
    return substring(heap, text.data + start, end - start);
}

static rq_value split(rq_heap *heap, const rq_invocation *call) {
    const char *rest = call->subject.text, *separator = argument(call, 0).text;
    if (!*separator)
        return rq_refusal(heap, "split needs a separator that is not empty");
    rq_value pieces = {.kind = RQ_VALUE_LIST};
    for (const char *end; (end = strstr(rest, separator)); rest = end + strlen(separator))
        pieces = rq_value_append(heap, pieces, substring(heap, rest, (size_t)(end - rest)));
    return rq_value_append(heap, pieces, rq_value_string(rest));
}

static rq_value get(rq_heap *heap, const rq_invocation *call) {
    (void)heap;
    const rq_binding *binding = rq_binding_find(call->subject.fields, argument(call, 0).text);
    return binding ? binding->value : (rq_value){.kind = RQ_VALUE_NONE};
}

static rq_value length(rq_heap *heap, const rq_invocation *call) {
    (void)heap;
    if (call->subject.kind != RQ_VALUE_STRING)
        return rq_value_integer((int64_t)call->subject.count);
    const rq_string text = rq_string_of(call->subject.text);
    int64_t characters = 0;
    for (size_t at = 0; at < text.size; characters++)
        rq_next_character(text, &at);
    return rq_value_integer(characters);
}

static rq_value or_default(rq_heap *heap, const rq_invocation *call) {
    (void)heap;
    return call->subject.kind == RQ_VALUE_UNDEFINED ? argument(call, 0) : call->subject;
}

static rq_value select_attribute(rq_heap *heap, const rq_invocation *call) {
    if (strcmp(argument(call, 1).text, "equalto") != 0)
        return rq_refusal(heap, "selectattr supports only equalto");
    rq_value selected = {.kind = RQ_VALUE_LIST};
    for (size_t i = 0; i < call->subject.count; i++) {
        const rq_value item = call->subject.items[i];
        const rq_value attribute = rq_value_item(heap, item, argument(call, 0));
        const rq_value is_equal = rq_value_operate(heap, attribute, "==", argument(call, 2));
        if (is_equal.kind == RQ_VALUE_REFUSAL)
            return is_equal;
        if (rq_value_is_true(is_equal))
            selected = rq_value_append(heap, selected, item);
    }
    if (selected.kind == RQ_VALUE_LIST)
        selected.kind = RQ_VALUE_GENERATOR;
    return selected;
}

static rq_value to_list(rq_heap *heap, const rq_invocation *call) {
    (void)heap;
    rq_value list = call->subject;
    list.kind = RQ_VALUE_LIST;
    return list;
}

static const struct builtin {
    rq_callee_kind kind;
    const char *name;
    unsigned subject_kinds;
    unsigned argument_count, argument_kinds;
    rq_value (*apply)(rq_heap *heap, const rq_invocation *call);
} BUILTINS[] = {
    {RQ_CALL_FUNCTION, "namespace", KIND(FUNCTION), 0, 0, make_namespace},
    {RQ_CALL_FUNCTION, "raise_exception", KIND(FUNCTION), 1, KIND(STRING), raise_exception},
    {RQ_CALL_FUNCTION, "strftime_now", KIND(FUNCTION), 1, KIND(STRING), strftime_now},
    {RQ_CALL_METHOD, "startswith", KIND(STRING), 1, KIND(STRING), starts_with},
    {RQ_CALL_METHOD, "endswith", KIND(STRING), 1, KIND(STRING), ends_with},
    {RQ_CALL_METHOD, "strip", KIND(STRING), 0, 0, strip},
    {RQ_CALL_METHOD, "lstrip", KIND(STRING), 0, 0, strip},
    {RQ_CALL_METHOD, "rstrip", KIND(STRING), 0, 0, strip},
    {RQ_CALL_METHOD, "strip", KIND(STRING), 1, KIND(STRING), strip},
    {RQ_CALL_METHOD, "lstrip", KIND(STRING), 1, KIND(STRING), strip},
    {RQ_CALL_METHOD, "rstrip", KIND(STRING), 1, KIND(STRING), strip},
    {RQ_CALL_METHOD, "split", KIND(STRING), 1, KIND(STRING), split},
    {RQ_CALL_METHOD, "get", KIND(DICTIONARY), 1, KIND(STRING), get},
    {RQ_CALL_FILTER, "trim", KIND(STRING), 0, 0, strip},
    {RQ_CALL_FILTER, "length", KIND(STRING) | KIND(LIST) | KIND(UNDEFINED), 0, 0, length},
    {RQ_CALL_FILTER, "default", ANY_KIND, 1, ANY_KIND, or_default},
    {RQ_CALL_FILTER, "selectattr", KIND(LIST), 3, KIND(STRING), select_attribute},
    {RQ_CALL_FILTER, "list", KIND(LIST) | KIND(GENERATOR), 0, 0, to_list},
};

static bool is_among(rq_value value, unsigned kinds) {
    return kinds >> value.kind & 1;
}

static bool accepts(const struct builtin *builtin, const rq_invocation *call) {
    for (size_t i = 0; i < call->arguments.count; i++)
        if (!is_among(argument(call, i), builtin->argument_kinds))
            return false;
    return builtin->kind == call->kind && strcmp(builtin->name, call->name) == 0 &&
           is_among(call->subject, builtin->subject_kinds) &&
           call->arguments.count == builtin->argument_count &&
           (!call->keywords || builtin->apply == make_namespace);
}

rq_value rq_builtin_call(rq_heap *heap, const rq_invocation *call) {
    static const char *const by_kind[] = {"function", "method", "filter"};
    if (call->subject.kind == RQ_VALUE_REFUSAL)
        return call->subject;
    if (call->arguments.kind == RQ_VALUE_REFUSAL)
        return call->arguments;
    for (size_t i = 0; i < RQ_COUNT(BUILTINS); i++)
        if (accepts(&BUILTINS[i], call))
            return BUILTINS[i].apply(heap, call);
    return rq_refusal(heap, "this use of the %s %s is not supported", by_kind[call->kind],
                      call->name);
}

rq_value rq_builtin_test(rq_heap *heap, const char *name, rq_value subject) {
    static const struct {
        const char *name;
        unsigned kinds;
    } tests[] = {
        {"defined", ~KIND(UNDEFINED)},
        {"undefined", KIND(UNDEFINED)},
        {"none", KIND(NONE)},
        {"string", KIND(STRING)},
        {"mapping", KIND(DICTIONARY)},
        {"iterable", KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(DICTIONARY) | KIND(LOOP) |
                         KIND(GENERATOR)},
    };
    if (subject.kind == RQ_VALUE_REFUSAL)
        return subject;
    if (strcmp(name, "true") == 0 || strcmp(name, "false") == 0)
        return rq_value_boolean(subject.kind == RQ_VALUE_BOOLEAN &&
                                subject.number == (*name == 't'));
    for (size_t i = 0; i < RQ_COUNT(tests); i++)
        if (strcmp(tests[i].name, name) == 0)
            return rq_value_boolean(is_among(subject, tests[i].kinds));
    return rq_refusal(heap, "the test %s is not supported", name);
}

rq_value rq_builtin_global(const char *name) {
    static const char *const functions[] = {
        "namespace", "raise_exception", "strftime_now", "range", "dict",
        "lipsum",    "cycler",          "joiner",       NULL};
    if (strcmp(name, "self") == 0)
        return (rq_value){.kind = RQ_VALUE_REFUSAL, .text = "self is not supported"};
    if (rq_matches_any(name, functions))
        return (rq_value){.kind = RQ_VALUE_FUNCTION, .text = name};
    return (rq_value){0};
}
