#include "text/chat/jinja/value.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/arith.h"
#include "text/chat/jinja/origins.h"

rq_value rq_value_boolean(bool truth) {
    return (rq_value){.kind = RQ_VALUE_BOOLEAN, .integer = truth};
}

rq_value rq_value_integer(int64_t number) {
    return (rq_value){.kind = RQ_VALUE_INTEGER, .integer = number};
}

rq_value rq_value_float(double number) {
    return (rq_value){.kind = RQ_VALUE_FLOAT, .real = number};
}

rq_value rq_value_number(const char *spelling) {
    char *end;
    errno = 0;
    const int64_t integer = strtoll(spelling, &end, 10);
    if (!*end && !errno)
        return rq_value_integer(integer);
    rq_value number = rq_value_float(strtod(spelling, NULL));
    number.digits = *end ? NULL : spelling;
    return number;
}

rq_value rq_value_string(rq_string text) {
    return (rq_value){.kind = RQ_VALUE_STRING, .string = text};
}

rq_value rq_value_text(const char *text) {
    return rq_value_string(rq_string_of(text));
}

rq_value rq_value_array(rq_value_kind kind, rq_list list) {
    return (rq_value){.kind = kind, .list = list};
}

rq_value rq_value_generator(rq_jinja *run, rq_list list) {
    rq_list *unread = rq_jinja_alloc(run, 1, sizeof list);
    *unread = list;
    return (rq_value){.kind = RQ_VALUE_GENERATOR, .unread = unread};
}

rq_value rq_value_pair(rq_jinja *run, rq_value first, rq_value second) {
    rq_value *items = rq_jinja_alloc(run, 2, sizeof first);
    items[0] = first;
    items[1] = second;
    return rq_value_array(RQ_VALUE_TUPLE, (rq_list){items, 2});
}

bool rq_value_is(rq_value value, unsigned kinds) {
    return kinds >> value.kind & 1;
}

bool rq_value_is_true(rq_value value) {
    if (rq_value_is(value, RQ_INTEGERS))
        return value.integer;
    if (value.kind == RQ_VALUE_FLOAT)
        return value.real != 0;
    if (value.kind == RQ_VALUE_STRING)
        return value.string.size;
    if (rq_value_is(value, RQ_ARRAYS | RQ_KIND(DICTIONARY)))
        return value.list.count;
    return !rq_value_is(value, RQ_KIND(UNDEFINED) | RQ_KIND(NONE));
}

const char *rq_value_description(rq_value value) {
    static const char *const by_kind[] = {"an undefined value",
                                          "none",
                                          "a boolean",
                                          "an integer",
                                          "a float",
                                          "a string",
                                          "a list",
                                          "a tuple",
                                          "a range",
                                          "a view",
                                          "a dictionary",
                                          "a generator",
                                          "a namespace",
                                          "a loop",
                                          "a function",
                                          "a macro"};
    return by_kind[value.kind];
}

void rq_value_expect(rq_jinja *run, rq_value value, unsigned kinds, const char *what) {
    if (rq_value_is(value, kinds))
        return;
    if (value.kind == RQ_VALUE_UNDEFINED && value.missing)
        rq_jinja_fail(run, "%s is undefined", value.missing);
    rq_jinja_fail(run, "%s does not take %s", what, rq_value_description(value));
}

int64_t rq_integer_for(rq_jinja *run, rq_value value, const char *what) {
    rq_value_expect(run, value, RQ_INTEGERS, what);
    return value.integer;
}

double rq_real_for(rq_jinja *run, rq_value value, const char *what) {
    rq_value_expect(run, value, RQ_NUMBERS, what);
    return value.kind == RQ_VALUE_FLOAT ? value.real : (double)value.integer;
}

rq_string rq_string_for(rq_jinja *run, rq_value value, const char *what) {
    rq_value_expect(run, value, RQ_KIND(STRING), what);
    rq_jinja_charge(run, RQ_WORK_OF_A_CHARACTER * value.string.size);
    return value.string;
}

static rq_list characters(rq_jinja *run, rq_value text) {
    rq_list list = {rq_jinja_alloc(run, rq_value_length(run, text), sizeof text), 0};
    for (size_t start = 0, end = 0; end < text.string.size; start = end) {
        rq_next_character(text.string, &end);
        list.items[list.count++] = rq_value_string(rq_string_slice(text.string, start, end));
    }
    return list;
}

rq_list rq_value_items(rq_jinja *run, rq_value value) {
    rq_value_expect(run, value, RQ_SIZED | RQ_KIND(GENERATOR), "a loop");
    rq_list list = {0};
    if (value.kind == RQ_VALUE_STRING) {
        list = characters(run, value);
    } else if (value.kind == RQ_VALUE_GENERATOR) {
        list = *value.unread;
        value.unread->count = 0;
    } else if (value.kind != RQ_VALUE_UNDEFINED) {
        list = (rq_list){value.keys ? value.keys : value.list.items, value.list.count};
    }
    rq_jinja_charge(run, RQ_WORK_OF_A_STEP * list.count);
    return list;
}

size_t rq_value_length(rq_jinja *run, rq_value value) {
    rq_value_expect(run, value, RQ_SIZED, "length");
    if (value.kind != RQ_VALUE_STRING)
        return value.kind == RQ_VALUE_UNDEFINED ? 0 : value.list.count;
    rq_jinja_charge(run, value.string.size);
    size_t count = 0;
    for (size_t i = 0; i < value.string.size; i++)
        count += (value.string.data[i] & 0xC0) != 0x80;
    return count;
}

void rq_list_append(rq_jinja *run, rq_list *list, rq_value item) {
    /* Capacity is the next power of two. */
    if (!(list->count & (list->count - 1))) {
        rq_value *larger = rq_jinja_alloc(run, rq_max(2 * list->count, 1), sizeof item);
        if (list->count)
            memcpy(larger, list->items, list->count * sizeof item);
        list->items = larger;
    }
    list->items[list->count++] = item;
}

/* With room for a zero after them. */
static char *extend(rq_jinja *run, rq_buffer *buffer, size_t size) {
    rq_jinja_charge(run, RQ_WORK_OF_A_CHARACTER + size);
    if (size >= buffer->capacity - buffer->size) {
        buffer->capacity = rq_max(2 * buffer->capacity, buffer->size + size + 32);
        char *larger = rq_jinja_alloc(run, buffer->capacity, 1);
        buffer->data = rq_copy_text(run, larger, rq_buffer_value(*buffer).string);
    }
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

void rq_buffer_write(rq_jinja *run, rq_buffer *buffer, rq_string text) {
    rq_copy_text(run, extend(run, buffer, text.size), text);
}

void rq_buffer_put(rq_jinja *run, rq_buffer *buffer, const char *text) {
    rq_buffer_write(run, buffer, rq_string_of(text));
}

void rq_buffer_put_character(rq_jinja *run, rq_buffer *buffer, int32_t character) {
    uint8_t bytes[4];
    const size_t size = (size_t)utf8proc_encode_char(character, bytes);
    rq_buffer_write(run, buffer, (rq_string){(char *)bytes, size});
}

void rq_buffer_repeat(rq_jinja *run, rq_buffer *buffer, rq_string text, int64_t times) {
    for (; times > 0 && text.size; times--)
        rq_buffer_write(run, buffer, text);
}

void rq_buffer_printf(rq_jinja *run, rq_buffer *buffer, const char *format, ...) {
    rq_jinja_charge(run, 8 * RQ_WORK_OF_A_STEP);
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = extend(run, buffer, size);
    va_start(arguments, format);
    vsnprintf(text, size + 1, format, arguments);
    va_end(arguments);
}

void rq_buffer_derive(rq_jinja *run, const rq_buffer *buffer, size_t start, const char *source) {
    const rq_string made = rq_string_slice(rq_buffer_value(*buffer).string, start, buffer->size);
    rq_origin_set(run, made, rq_origin_get(run, source));
}

rq_value rq_buffer_value(rq_buffer buffer) {
    return rq_value_string((rq_string){buffer.data ? buffer.data : "", buffer.size});
}

char *rq_terminated(rq_jinja *run, rq_string text) {
    return rq_copy_text(run, rq_jinja_alloc(run, text.size + 1, 1), text);
}

typedef struct rq_binding {
    rq_string name;
    rq_value value;
    bool is_set;
    struct rq_binding *older;
} rq_binding;

rq_scope *rq_scope_open(rq_jinja *run, rq_scope *outer) {
    rq_scope *scope = rq_jinja_alloc(run, 1, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static rq_binding *find_binding(rq_jinja *run, const rq_scope *scope, rq_string name) {
    rq_binding *binding = scope->bindings;
    for (; binding; binding = binding->older) {
        rq_jinja_charge(run,
                        RQ_WORK_OF_A_CHARACTER + (binding->name.size == name.size) * name.size);
        if (rq_string_equals(binding->name, name))
            break;
    }
    return binding;
}

const rq_value *rq_scope_find(rq_jinja *run, const rq_scope *scope, rq_string name) {
    for (; scope; scope = scope->outer) {
        const rq_binding *binding = find_binding(run, scope, name);
        if (binding && binding->is_set)
            return &binding->value;
        rq_jinja_charge(run, RQ_WORK_OF_A_CHARACTER);
    }
    return NULL;
}

void rq_scope_set(rq_jinja *run, rq_scope *scope, rq_string name, rq_value value) {
    rq_binding *binding = find_binding(run, scope, name);
    if (!binding) {
        binding = rq_jinja_alloc(run, 1, sizeof *binding);
        *binding = (rq_binding){.name = name, .older = scope->bindings};
        scope->bindings = binding;
    }
    binding->value = value;
    binding->is_set = true;
}

void rq_scope_clear(rq_jinja *run, rq_scope *scope) {
    for (rq_binding *binding = scope->bindings; binding; binding = binding->older) {
        rq_jinja_charge(run, RQ_WORK_OF_A_CHARACTER);
        binding->is_set = false;
    }
}
