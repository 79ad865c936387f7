/* The operators that reach into a value: subscripts, attributes and slices. */
#include <string.h>

#include "base/arith.h"
#include "text/chat/jinja/builtins.h"

static rq_value loop_field(const rq_loop *loop, const char *name) {
    const int64_t index = (int64_t)loop->index, count = (int64_t)loop->items.count;
    const struct {
        const char *name;
        rq_value_kind kind;
        int64_t number;
    } fields[] = {
        {"first", RQ_VALUE_BOOLEAN, index == 0},
        {"last", RQ_VALUE_BOOLEAN, index + 1 == count},
        {"index0", RQ_VALUE_INTEGER, index},
        {"index", RQ_VALUE_INTEGER, index + 1},
        {"revindex0", RQ_VALUE_INTEGER, count - index - 1},
        {"revindex", RQ_VALUE_INTEGER, count - index},
        {"depth0", RQ_VALUE_INTEGER, 0},
        {"depth", RQ_VALUE_INTEGER, 1},
        {"length", RQ_VALUE_INTEGER, count},
    };
    for (size_t i = 0; i < RQ_COUNT(fields); i++)
        if (strcmp(fields[i].name, name) == 0)
            return (rq_value){.kind = fields[i].kind, .integer = fields[i].number};
    if (strcmp(name, "previtem") == 0 && index > 0)
        return loop->items.items[index - 1];
    if (strcmp(name, "nextitem") == 0 && index + 1 < count)
        return loop->items.items[index + 1];
    return (rq_value){.missing = name};
}

rq_value rq_value_attribute(rq_jinja *run, rq_value container, const char *name) {
    rq_value_expect(run, container, ~RQ_KIND(UNDEFINED), "an attribute");
    const rq_string key = rq_string_of(name);
    rq_jinja_charge(run, key.size);
    rq_value method;
    if (rq_method_find(run, container, name, &method))
        return method;
    if (container.kind == RQ_VALUE_LOOP)
        return loop_field(container.loop, name);
    const rq_value *found = NULL;
    if (container.kind == RQ_VALUE_NAMESPACE)
        found = rq_scope_find(run, container.fields, key);
    if (container.kind == RQ_VALUE_DICTIONARY)
        found = rq_dictionary_find(run, container, rq_value_string(key));
    return found ? *found : (rq_value){.missing = name};
}

/* Moves `*at`, which is before the character `*index`, to before the character `wanted`. */
static rq_string seek_character(rq_string text, size_t *at, int64_t *index, int64_t wanted) {
    for (; *index < wanted; ++*index)
        rq_next_character(text, at);
    for (; *index > wanted; --*index)
        rq_previous_character(text, at);
    size_t end = *at;
    rq_next_character(text, &end);
    return rq_string_slice(text, *at, end);
}

static rq_value item_at(rq_jinja *run, rq_value container, int64_t index) {
    const int64_t count = (int64_t)rq_value_length(run, container);
    index += index < 0 ? count : 0;
    if (index < 0 || index >= count)
        return RQ_UNDEFINED;
    if (container.kind != RQ_VALUE_STRING)
        return container.list.items[index];
    rq_jinja_charge(run, RQ_WORK_OF_A_CHARACTER * (uint64_t)index);
    return rq_value_string(seek_character(container.string, &(size_t){0}, &(int64_t){0}, index));
}

rq_value rq_value_item(rq_jinja *run, rq_value container, rq_value key) {
    rq_value_expect(run, container, ~RQ_KIND(UNDEFINED), "a subscript");
    if (rq_value_is(container, RQ_SEQUENCES) && rq_value_is(key, RQ_INTEGERS))
        return item_at(run, container, key.integer);
    const bool can_be_key = !rq_value_is(key, RQ_KIND(LIST) | RQ_KIND(DICTIONARY));
    const rq_value *found = container.kind == RQ_VALUE_DICTIONARY && can_be_key
                                ? rq_dictionary_find(run, container, key)
                                : NULL;
    if (found)
        return *found;
    if (key.kind != RQ_VALUE_STRING || memchr(rq_string_for(run, key, "").data, 0, key.string.size))
        return RQ_UNDEFINED;
    return rq_value_attribute(run, container, rq_terminated(run, key.string));
}

static int64_t slice_bound(rq_jinja *run, rq_value bound, int64_t count, bool backwards,
                           bool is_start) {
    const int64_t lowest = -(int64_t)backwards, highest = count + lowest;
    if (bound.kind == RQ_VALUE_NONE)
        return is_start == backwards ? highest : lowest;
    int64_t index = rq_integer_for(run, bound, "a slice");
    index += index < 0 ? count : 0;
    return index < lowest ? lowest : index > highest ? highest : index;
}

rq_value rq_value_slice(rq_jinja *run, rq_value container, const rq_value bounds[3]) {
    rq_value_expect(run, container, RQ_SEQUENCES, "a slice");
    const int64_t count = (int64_t)rq_value_length(run, container);
    const int64_t step =
        bounds[2].kind == RQ_VALUE_NONE ? 1 : rq_integer_for(run, bounds[2], "a slice");
    if (!step)
        rq_jinja_fail(run, "a slice cannot have a step of 0");
    const int64_t start = slice_bound(run, bounds[0], count, step < 0, true);
    const int64_t stop = slice_bound(run, bounds[1], count, step < 0, false);
    const int64_t taken = (step < 0 ? start > stop : start < stop)
                              ? (stop - start + (step < 0 ? 1 : -1)) / step + 1
                              : 0;
    if (container.kind == RQ_VALUE_STRING) {
        const rq_string text = rq_string_for(run, container, "a slice");
        rq_buffer slice = {0};
        size_t at = 0;
        for (int64_t i = 0, index = 0; i < taken; i++)
            rq_buffer_write(run, &slice, seek_character(text, &at, &index, start + i * step));
        return rq_buffer_value(slice);
    }
    if (step == 1 && taken)
        return rq_value_array(container.kind,
                              (rq_list){container.list.items + start, (size_t)taken});
    rq_value *items = rq_jinja_alloc(run, (uint64_t)taken, sizeof *items);
    for (int64_t i = 0; i < taken; i++)
        items[i] = container.list.items[start + i * step];
    return rq_value_array(container.kind, (rq_list){items, (size_t)taken});
}
