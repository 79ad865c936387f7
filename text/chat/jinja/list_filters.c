/* The filters that take the items of a list, or of whatever else a loop can. */
#include <string.h>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/print.h"

static rq_list items_of(const rq_invocation *call) {
    return rq_value_items(call->run, call->subject);
}

/* Follows a path such as "function.name". None is the item itself. */
static rq_value follow(rq_jinja *run, rq_value item, rq_value path) {
    if (path.kind != RQ_VALUE_STRING)
        return path.kind == RQ_VALUE_NONE ? item : rq_value_item(run, item, path);
    const rq_string text = rq_string_for(run, path, "attribute");
    for (size_t start = 0, end = 0; end <= text.size; start = ++end) {
        bool is_index = start < text.size && text.data[start] != '.';
        for (; end < text.size && text.data[end] != '.'; end++)
            is_index &= text.data[end] >= '0' && text.data[end] <= '9';
        const rq_string step = rq_string_slice(text, start, end);
        item = rq_value_item(run, item,
                             is_index ? rq_value_number(rq_terminated(run, step))
                                      : rq_value_string(step));
    }
    return item;
}

/* What the items are compared by. */
static rq_value *keys_of(rq_jinja *run, rq_list list, rq_value path, bool is_case_sensitive) {
    const rq_invocation plain = {.run = run, .keywords = RQ_EMPTY_DICTIONARY};
    rq_value *keys = rq_jinja_alloc(run, list.count, sizeof *keys);
    for (size_t i = 0; i < list.count; i++) {
        keys[i] = follow(run, list.items[i], path);
        if (keys[i].kind == RQ_VALUE_STRING && !is_case_sensitive)
            keys[i] = rq_call_string_method(&plain, "lower", keys[i]);
    }
    return keys;
}

/* A merge sort, since a comparison may fail, and qsort would leak its memory then. `spare` has room
 * for half of them. */
static void sort_indices(rq_jinja *run, size_t *order, size_t count, const rq_value *keys,
                         const char *precedes, size_t *spare) {
    const size_t half = count / 2;
    if (!half)
        return;
    sort_indices(run, order, half, keys, precedes, spare);
    sort_indices(run, order + half, count - half, keys, precedes, spare);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half; left < half;) {
        rq_jinja_charge(run, RQ_WORK_OF_A_STEP);
        size_t *place = &order[left + right - half];
        const bool takes_right =
            right < count &&
            rq_value_operate(run, keys[order[right]], precedes, keys[spare[left]]).integer;
        *place = takes_right ? order[right++] : spare[left++];
    }
}

rq_list rq_list_sorted(rq_jinja *run, rq_list list, const rq_value *keys, bool is_descending) {
    size_t *order = rq_jinja_alloc(run, list.count + list.count / 2, sizeof *order);
    for (size_t i = 0; i < list.count; i++)
        order[i] = i;
    sort_indices(run, order, list.count, keys, is_descending ? ">" : "<", order + list.count);
    rq_value *items = rq_jinja_alloc(run, list.count, sizeof *items);
    for (size_t i = 0; i < list.count; i++)
        items[i] = list.items[order[i]];
    return (rq_list){items, list.count};
}

static rq_value sort(const rq_invocation *call) {
    const rq_list list = items_of(call);
    const rq_value *keys =
        keys_of(call->run, list, rq_argument(call, 2, RQ_NONE), rq_flag(call, 1));
    return rq_value_array(RQ_VALUE_LIST, rq_list_sorted(call->run, list, keys, rq_flag(call, 0)));
}

static rq_value sort_dictionary(const rq_invocation *call) {
    rq_jinja *run = call->run;
    rq_value_expect(run, call->subject, RQ_KIND(DICTIONARY), "dictsort");
    const bool by_value =
        rq_values_equal(run, rq_argument(call, 1, RQ_NONE), rq_value_text("value"));
    const rq_list pairs = rq_dictionary_pairs(run, call->subject);
    const rq_value *keys = keys_of(run, pairs, rq_value_integer(by_value), rq_flag(call, 0));
    return rq_value_array(RQ_VALUE_LIST, rq_list_sorted(run, pairs, keys, rq_flag(call, 2)));
}

/* Also max. */
static rq_value least(const rq_invocation *call) {
    const char *beats = strcmp(call->builtin->name, "min") == 0 ? "<" : ">";
    const rq_list list = items_of(call);
    const rq_value *keys =
        keys_of(call->run, list, rq_argument(call, 1, RQ_NONE), rq_flag(call, 0));
    size_t best = 0;
    for (size_t i = 1; i < list.count; i++)
        if (rq_value_operate(call->run, keys[i], beats, keys[best]).integer)
            best = i;
    return list.count ? list.items[best] : RQ_UNDEFINED;
}

static rq_value unique(const rq_invocation *call) {
    const rq_list list = items_of(call);
    const rq_value *keys =
        keys_of(call->run, list, rq_argument(call, 1, RQ_NONE), rq_flag(call, 0));
    rq_value firsts = RQ_EMPTY_DICTIONARY;
    for (size_t i = 0; i < list.count; i++)
        if (!rq_dictionary_find(call->run, firsts, keys[i]))
            rq_dictionary_set(call->run, &firsts, keys[i], list.items[i]);
    return rq_value_generator(call->run, firsts.list);
}

static rq_value sum(const rq_invocation *call) {
    const rq_list list = items_of(call);
    const rq_value path = rq_argument(call, 0, RQ_NONE);
    rq_value total = rq_argument(call, 1, rq_value_integer(0));
    for (size_t i = 0; i < list.count; i++)
        total = rq_value_operate(call->run, total, "+", follow(call->run, list.items[i], path));
    return total;
}

static rq_value join(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_list list = items_of(call);
    const rq_string separator = rq_value_print(run, rq_argument(call, 0, RQ_UNDEFINED)).string;
    const rq_value path = rq_argument(call, 1, RQ_NONE);
    rq_buffer out = {0};
    for (size_t i = 0; i < list.count; i++) {
        if (i)
            rq_buffer_write(run, &out, separator);
        rq_buffer_write(run, &out, rq_value_print(run, follow(run, list.items[i], path)).string);
    }
    return rq_buffer_value(out);
}

/* Makes the call one of the filter or test that its argument at `index` names, with those after
 * it. Returns the name, or NULL where there is no such argument. */
static const char *pass_on(rq_invocation *call, size_t index) {
    if (index >= call->arguments.count)
        return NULL;
    const rq_string name =
        rq_string_for(call->run, call->arguments.items[index], call->builtin->name);
    call->arguments =
        (rq_list){call->arguments.items + index + 1, call->arguments.count - index - 1};
    return rq_terminated(call->run, name);
}

/* This and the next take none for an empty list. */
static rq_value map(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_list list = rq_value_is_true(call->subject) ? items_of(call) : (rq_list){0};
    const rq_value *path = rq_dictionary_find(run, call->keywords, rq_value_text("attribute"));
    const rq_value *fallback = rq_dictionary_find(run, call->keywords, rq_value_text("default"));
    rq_invocation each = *call;
    const char *filter = pass_on(&each, 0);
    if (!filter && !path)
        rq_jinja_fail(run, "map needs a filter or an attribute");
    rq_list results = {0};
    for (size_t i = 0; i < list.count; i++) {
        each.subject = list.items[i];
        rq_value result = filter ? rq_apply_filter(each, filter) : follow(run, each.subject, *path);
        if (!filter && result.kind == RQ_VALUE_UNDEFINED && fallback &&
            fallback->kind != RQ_VALUE_NONE)
            result = *fallback;
        rq_list_append(run, &results, result);
    }
    return rq_value_generator(run, results);
}

/* Also reject, selectattr and rejectattr. */
static rq_value select_items(const rq_invocation *call) {
    const bool keeps = *call->builtin->name == 's', has_path = strstr(call->builtin->name, "attr");
    const rq_list list = rq_value_is_true(call->subject) ? items_of(call) : (rq_list){0};
    if (has_path && !call->arguments.count && list.count)
        rq_jinja_fail(call->run, "%s needs an attribute", call->builtin->name);
    const rq_value path = has_path ? rq_argument(call, 0, RQ_UNDEFINED) : RQ_NONE;
    rq_invocation each = *call;
    const char *test = pass_on(&each, has_path);
    rq_list kept = {0};
    for (size_t i = 0; i < list.count; i++) {
        each.subject = follow(call->run, list.items[i], path);
        if ((test ? rq_apply_test(each, test) : rq_value_is_true(each.subject)) == keeps)
            rq_list_append(call->run, &kept, list.items[i]);
    }
    return rq_value_generator(call->run, kept);
}

/* Also slice, which is given the number of rows, and makes the first ones the longer. */
static rq_value batch(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const bool is_batch = *call->builtin->name == 'b';
    const rq_list list = items_of(call);
    const rq_value fill = rq_argument(call, 1, RQ_NONE);
    const int64_t given = rq_integer_for(run, rq_argument(call, 0, RQ_NONE), call->builtin->name);
    if (given < 1)
        rq_jinja_fail(run, "%s with a count below 1 is not supported", call->builtin->name);
    const uint64_t count = (uint64_t)given, width = is_batch ? count : list.count / count + 1;
    rq_list rows = {0};
    for (size_t at = 0; is_batch ? at < list.count : rows.count < count;) {
        const bool is_short = !is_batch && rows.count >= list.count % count;
        rq_list row = {0};
        while (row.count < width - is_short && at < list.count)
            rq_list_append(run, &row, list.items[at++]);
        while (row.count < width && fill.kind != RQ_VALUE_NONE)
            rq_list_append(run, &row, fill);
        rq_list_append(run, &rows, rq_value_array(RQ_VALUE_LIST, row));
    }
    return rq_value_generator(run, rows);
}

static rq_value first(const rq_invocation *call) {
    const rq_list list = items_of(call);
    if (list.count && call->subject.kind == RQ_VALUE_GENERATOR)
        *call->subject.unread = (rq_list){list.items + 1, list.count - 1};
    return list.count ? list.items[0] : RQ_UNDEFINED;
}

static rq_value last(const rq_invocation *call) {
    rq_value_expect(call->run, call->subject, RQ_SIZED, "last");
    const rq_list list = items_of(call);
    return list.count ? list.items[list.count - 1] : RQ_UNDEFINED;
}

static rq_value length(const rq_invocation *call) {
    return rq_value_integer((int64_t)rq_value_length(call->run, call->subject));
}

static rq_value to_list(const rq_invocation *call) {
    return rq_value_array(RQ_VALUE_LIST, items_of(call));
}

static rq_value reverse(const rq_invocation *call) {
    const rq_value backwards[] = {RQ_NONE, RQ_NONE, rq_value_integer(-1)};
    const rq_value_kind kind = call->subject.kind;
    const rq_value reversed = rq_value_slice(
        call->run, kind == RQ_VALUE_STRING ? call->subject : to_list(call), backwards);
    return kind == RQ_VALUE_STRING || kind == RQ_VALUE_GENERATOR
               ? reversed
               : rq_value_generator(call->run, reversed.list);
}

static rq_value items(const rq_invocation *call) {
    if (call->subject.kind == RQ_VALUE_UNDEFINED)
        return rq_value_generator(call->run, (rq_list){0});
    rq_value_expect(call->run, call->subject, RQ_KIND(DICTIONARY), "items");
    return rq_value_generator(call->run, rq_dictionary_pairs(call->run, call->subject));
}

const rq_builtin rq_list_filters[] = {
    {"batch", batch, {"linecount", "fill_with"}},
    {"count", length, {0}},
    {"dictsort", sort_dictionary, {"case_sensitive", "by", "reverse"}},
    {"first", first, {0}},
    {"items", items, {0}},
    {"join", join, {"d", "attribute"}},
    {"last", last, {0}},
    {"length", length, {0}},
    {"list", to_list, {0}},
    {"map", map, {"*"}},
    {"max", least, {"case_sensitive", "attribute"}},
    {"min", least, {"case_sensitive", "attribute"}},
    {"reject", select_items, {"*"}},
    {"rejectattr", select_items, {"*"}},
    {"reverse", reverse, {0}},
    {"select", select_items, {"*"}},
    {"selectattr", select_items, {"*"}},
    {"slice", batch, {"slices", "fill_with"}},
    {"sort", sort, {"reverse", "case_sensitive", "attribute"}},
    {"sum", sum, {"attribute", "start"}},
    {"unique", unique, {"case_sensitive", "attribute"}},
    {0},
};
