#include "text/chat/jinja/value.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

enum { MAX_WORK = 256 << 20 };

static const rq_value EXHAUSTED = {.kind = RQ_VALUE_REFUSAL, .text = RQ_HEAP_EXHAUSTED};

bool rq_heap_charge(rq_heap *heap, size_t work) {
    heap->work += work;
    heap->is_exhausted |= heap->work > MAX_WORK + heap->allowance;
    return !heap->is_exhausted;
}

static void *allocate(rq_heap *heap, size_t size) {
    rq_error ignored;
    void *memory =
        rq_heap_charge(heap, size) ? rq_arena_alloc(&heap->arena, size, 1, &ignored) : NULL;
    heap->is_exhausted |= !memory;
    return memory;
}

rq_value rq_value_boolean(bool truth) {
    return (rq_value){.kind = RQ_VALUE_BOOLEAN, .number = truth};
}

/* Held to 32 bits, so that no operator overflows. */
rq_value rq_value_integer(int64_t number) {
    if (number < INT32_MIN || number > INT32_MAX)
        return (rq_value){.kind = RQ_VALUE_REFUSAL, .text = "a number is too large"};
    return (rq_value){.kind = RQ_VALUE_INTEGER, .number = number};
}

rq_value rq_value_string(const char *text) {
    return (rq_value){.kind = RQ_VALUE_STRING, .text = text};
}

rq_value rq_value_format(rq_heap *heap, rq_value_kind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *text = allocate(heap, size);
    if (!text)
        return EXHAUSTED;
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return (rq_value){.kind = kind, .text = text};
}

const char *rq_value_description(rq_value value) {
    static const char *const by_kind[] = {
        "an undefined value", "none",        "a boolean", "an integer", "a string", "a list",
        "a dictionary",       "a namespace", "a loop",    "a function", "a macro",  "a generator",
        "a refusal"};
    return by_kind[value.kind];
}

bool rq_value_is_true(rq_value value) {
    return value.number || value.count || value.fields || (value.text && *value.text) ||
           value.kind == RQ_VALUE_GENERATOR;
}

rq_value rq_value_print(rq_heap *heap, rq_value value) {
    switch (value.kind) {
    case RQ_VALUE_STRING:
    case RQ_VALUE_REFUSAL:
        return value;
    case RQ_VALUE_UNDEFINED:
        return rq_value_string("");
    case RQ_VALUE_INTEGER:
        return rq_value_format(heap, RQ_VALUE_STRING, "%" PRId64, value.number);
    default:
        return rq_refusal(heap, "printing %s is not supported", rq_value_description(value));
    }
}

rq_binding *rq_bind(rq_heap *heap, rq_binding *fields, const char *name, rq_value value) {
    rq_binding *binding = allocate(heap, sizeof *binding);
    if (!binding)
        return fields;
    *binding = (rq_binding){.name = name, .value = value, .older = fields};
    return binding;
}

rq_binding *rq_binding_find(rq_binding *fields, const char *name) {
    while (fields && strcmp(fields->name, name) != 0)
        fields = fields->older;
    return fields;
}

rq_value rq_value_append(rq_heap *heap, rq_value list, rq_value item) {
    if (list.kind == RQ_VALUE_REFUSAL || item.kind == RQ_VALUE_REFUSAL)
        return list.kind == RQ_VALUE_REFUSAL ? list : item;
    rq_error ignored;
    rq_value *items = rq_arena_grow(&heap->arena, list.items, list.count, sizeof item, &ignored);
    if (!items || !rq_heap_charge(heap, 4 * sizeof item))
        return EXHAUSTED;
    items[list.count++] = item;
    list.items = items;
    return list;
}

static rq_value field(rq_heap *heap, rq_value container, const char *name) {
    /* Python finds a dictionary's methods under these names, and a loop has more than is bound. */
    static const char *const methods[] = {"items",  "keys",     "values",     "get",
                                          "copy",   "fromkeys", "pop",        "popitem",
                                          "update", "clear",    "setdefault", NULL};
    const rq_binding *binding = rq_binding_find(container.fields, name);
    if (rq_matches_any(name, methods) || (!binding && container.kind == RQ_VALUE_LOOP))
        return rq_refusal(heap, "the attribute %s is not supported", name);
    return binding ? binding->value : (rq_value){0};
}

rq_value rq_value_item(rq_heap *heap, rq_value container, rq_value key) {
    if (container.kind == RQ_VALUE_REFUSAL || key.kind == RQ_VALUE_REFUSAL)
        return container.kind == RQ_VALUE_REFUSAL ? container : key;
    if (container.kind == RQ_VALUE_LIST && key.kind == RQ_VALUE_INTEGER) {
        const int64_t count = (int64_t)container.count;
        const int64_t index = key.number < 0 ? key.number + count : key.number;
        return index >= 0 && index < count ? container.items[index] : (rq_value){0};
    }
    if ((container.kind == RQ_VALUE_DICTIONARY || container.fields) && key.kind == RQ_VALUE_STRING)
        return field(heap, container, key.text);
    return rq_refusal(heap, "indexing %s by %s is not supported", rq_value_description(container),
                      rq_value_description(key));
}

static int64_t slice_bound(rq_value bound, int64_t count, bool backwards, bool is_start) {
    const int64_t lowest = -(int64_t)backwards, highest = count + lowest;
    if (bound.kind == RQ_VALUE_NONE)
        return is_start == backwards ? highest : lowest;
    const int64_t index = bound.number < 0 ? bound.number + count : bound.number;
    return index < lowest ? lowest : index > highest ? highest : index;
}

rq_value rq_value_slice(rq_heap *heap, rq_value list, const rq_value bounds[3]) {
    const int64_t step = bounds[2].kind == RQ_VALUE_NONE ? 1 : bounds[2].number;
    bool is_supported = list.kind == RQ_VALUE_LIST && step != 0;
    for (size_t i = 0; i < 3; i++)
        is_supported &= bounds[i].kind == RQ_VALUE_NONE || bounds[i].kind == RQ_VALUE_INTEGER;
    if (!is_supported)
        return rq_refusal(heap, "only a list can be sliced, and only by integers");

    const int64_t start = slice_bound(bounds[0], (int64_t)list.count, step < 0, true);
    const int64_t stop = slice_bound(bounds[1], (int64_t)list.count, step < 0, false);
    rq_value slice = {.kind = RQ_VALUE_LIST};
    for (int64_t i = start; step < 0 ? i > stop : i < stop; i += step)
        slice = rq_value_append(heap, slice, list.items[i]);
    return slice;
}

static bool is_number(rq_value value) {
    return value.kind == RQ_VALUE_BOOLEAN || value.kind == RQ_VALUE_INTEGER;
}

static bool is_scalar(rq_value value) {
    return value.kind <= RQ_VALUE_STRING;
}

/* At least one is a scalar. */
static bool are_equal(rq_value a, rq_value b) {
    if (is_number(a) && is_number(b))
        return a.number == b.number;
    return a.kind == b.kind && (a.kind != RQ_VALUE_STRING || strcmp(a.text, b.text) == 0);
}

/* This and the next three are undefined where they do not support their operands. */
static rq_value contains(rq_value container, rq_value wanted) {
    if (container.kind == RQ_VALUE_LIST && is_scalar(wanted)) {
        bool found = false;
        for (size_t i = 0; i < container.count && !found; i++)
            found = are_equal(container.items[i], wanted);
        return rq_value_boolean(found);
    }
    if (container.kind == RQ_VALUE_STRING && wanted.kind == RQ_VALUE_STRING)
        return rq_value_boolean(strstr(container.text, wanted.text));
    if (container.kind == RQ_VALUE_DICTIONARY && wanted.kind == RQ_VALUE_STRING)
        return rq_value_boolean(rq_binding_find(container.fields, wanted.text));
    return (rq_value){0};
}

static rq_value join(rq_heap *heap, rq_value a, rq_value b) {
    if (a.kind == RQ_VALUE_STRING && b.kind == RQ_VALUE_STRING)
        return rq_value_format(heap, RQ_VALUE_STRING, "%s%s", a.text, b.text);
    if (a.kind != RQ_VALUE_LIST || b.kind != RQ_VALUE_LIST)
        return (rq_value){0};
    rq_value list = {.kind = RQ_VALUE_LIST};
    for (size_t i = 0; i < a.count + b.count; i++)
        list = rq_value_append(heap, list, i < a.count ? a.items[i] : b.items[i - a.count]);
    return list;
}

static rq_value calculate(int64_t a, const char *symbol, int64_t b) {
    const bool or_equal = symbol[1] == '=' && a == b;
    switch (symbol[0]) {
    case '+':
        return rq_value_integer(a + b);
    case '-':
        return rq_value_integer(a - b);
    case '%':
        return b > 0 ? rq_value_integer((a % b + b) % b) : (rq_value){0};
    case '<':
        return rq_value_boolean(a < b || or_equal);
    case '>':
        return rq_value_boolean(a > b || or_equal);
    default:
        return (rq_value){0};
    }
}

static rq_value operate(rq_heap *heap, rq_value left, const char *symbol, rq_value right) {
    if (strcmp(symbol, "in") == 0)
        return contains(right, left);
    if (strchr("=!", *symbol) && (is_scalar(left) || is_scalar(right)))
        return rq_value_boolean(are_equal(left, right) == (*symbol == '='));
    if (*symbol == '~')
        return join(heap, rq_value_print(heap, left), rq_value_print(heap, right));
    if (is_number(left) && is_number(right))
        return calculate(left.number, symbol, right.number);
    return *symbol == '+' ? join(heap, left, right) : (rq_value){0};
}

rq_value rq_value_operate(rq_heap *heap, rq_value left, const char *symbol, rq_value right) {
    if (left.kind == RQ_VALUE_REFUSAL)
        return left;
    if (strcmp(symbol, "and") == 0)
        return rq_value_is_true(left) ? right : left;
    if (strcmp(symbol, "or") == 0)
        return rq_value_is_true(left) ? left : right;
    if (right.kind == RQ_VALUE_REFUSAL)
        return right;
    const rq_value result = operate(heap, left, symbol, right);
    if (result.kind != RQ_VALUE_UNDEFINED)
        return result;
    return rq_refusal(heap, "%s is not supported between %s and %s", symbol,
                      rq_value_description(left), rq_value_description(right));
}
