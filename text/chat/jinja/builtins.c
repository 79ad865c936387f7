/* How a builtin is called, the global functions, and the methods of all but strings. */
#include "text/chat/jinja/builtins.h"

#include <string.h>
#include <time.h>

#include "base/text.h"
#include "text/chat/jinja/print.h"

enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */

const rq_builtin *rq_builtin_find(rq_jinja *run, const rq_builtin *table, const char *name) {
    rq_jinja_charge(run, RQ_WORK_OF_A_STEP);
    for (; table->name; table++)
        if (*table->name == *name && strcmp(table->name, name) == 0)
            return table;
    return NULL;
}

rq_value rq_builtin_call(const rq_invocation *call) {
    const char *const *parameters = call->builtin->parameters;
    size_t count = 0, named = 0;
    for (; parameters[count]; count++)
        named += count >= call->arguments.count &&
                 rq_dictionary_find(call->run, call->keywords, rq_value_text(parameters[count]));
    const bool takes_any = count && *parameters[0] == '*';
    if (!takes_any && (call->arguments.count > count || named < call->keywords.list.count))
        rq_jinja_fail(call->run, "%s does not take these arguments", call->builtin->name);
    rq_jinja_enter(call->run);
    const rq_value result = call->builtin->apply(call);
    rq_jinja_leave(call->run);
    return result;
}

rq_value rq_argument(const rq_invocation *call, size_t index, rq_value fallback) {
    if (index < call->arguments.count)
        return call->arguments.items[index];
    const char *name = call->builtin->parameters[index];
    const rq_value *named =
        name ? rq_dictionary_find(call->run, call->keywords, rq_value_text(name)) : NULL;
    return named ? *named : fallback;
}

bool rq_flag(const rq_invocation *call, size_t index) {
    return rq_value_is_true(rq_argument(call, index, RQ_NONE));
}

rq_value rq_unsupported(const rq_invocation *call) {
    rq_jinja_fail(call->run, "%s is not supported", call->builtin->name);
}

static void update(rq_jinja *run, rq_value *dictionary, rq_value other) {
    const rq_list pairs = other.kind == RQ_VALUE_DICTIONARY ? rq_dictionary_pairs(run, other)
                                                            : rq_value_items(run, other);
    for (size_t i = 0; i < pairs.count; i++) {
        const rq_list pair = rq_value_items(run, pairs.items[i]);
        if (pair.count != 2)
            rq_jinja_fail(run, "a dictionary is made of pairs");
        rq_dictionary_set(run, dictionary, pair.items[0], pair.items[1]);
    }
}

static rq_value make_dictionary(const rq_invocation *call) {
    rq_value dictionary = RQ_EMPTY_DICTIONARY;
    if (call->arguments.count > 1)
        rq_jinja_fail(call->run, "%s does not take these arguments", call->builtin->name);
    update(call->run, &dictionary, rq_argument(call, 0, RQ_EMPTY_DICTIONARY));
    update(call->run, &dictionary, call->keywords);
    return dictionary;
}

static rq_value make_namespace(const rq_invocation *call) {
    const rq_value given = make_dictionary(call);
    rq_scope *fields = rq_scope_open(call->run, NULL);
    for (size_t i = 0; i < given.list.count; i++)
        rq_scope_set(call->run, fields, rq_string_for(call->run, given.keys[i], "a field's name"),
                     given.list.items[i]);
    return (rq_value){.kind = RQ_VALUE_NAMESPACE, .fields = fields};
}

static rq_value range(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const bool has_start = call->arguments.count > 1;
    int64_t next = has_start ? rq_integer_for(run, call->arguments.items[0], "range") : 0;
    const int64_t stop = rq_integer_for(run, rq_argument(call, has_start, RQ_NONE), "range");
    const int64_t step = rq_integer_for(run, rq_argument(call, 2, rq_value_integer(1)), "range");
    const uint64_t span =
        step < 0 ? (uint64_t)next - (uint64_t)stop : (uint64_t)stop - (uint64_t)next;
    if (!step)
        rq_jinja_fail(run, "a range cannot have a step of 0");
    const uint64_t count = (step < 0 ? next > stop : next < stop)
                               ? (span - 1) / (step < 0 ? -(uint64_t)step : (uint64_t)step) + 1
                               : 0;
    if (count > MAX_RANGE)
        rq_jinja_fail(run, "a range is past the limit of %d", MAX_RANGE);
    rq_value *items = rq_jinja_alloc(run, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = rq_value_integer(i ? next += step : next);
    return rq_value_array(RQ_VALUE_RANGE, (rq_list){items, count});
}

/* The fault is the conversation's, and so the caller's. */
static rq_value raise_exception(const rq_invocation *call) {
    rq_jinja *run = call->run;
    const rq_value message = rq_value_print(run, rq_argument(call, 0, RQ_UNDEFINED));
    rq_fail_usage(run->error, "it refuses these messages: %s", rq_terminated(run, message.string));
    longjmp(run->failure, 1);
}

static rq_value strftime_now(const rq_invocation *call) {
    static const char *const only_python[] = {"*%[fzZ:]*", NULL};
    rq_jinja *run = call->run;
    const rq_string form = rq_string_for(run, rq_argument(call, 0, RQ_NONE), "strftime_now");
    const char *format = rq_terminated(run, form);
    rq_jinja_charge(run, 256 * RQ_WORK_OF_A_STEP);
    const time_t now = time(NULL);
    struct tm local;
    char text[256] = "";
    if (form.size >= sizeof text || rq_matches_any(format, only_python) ||
        !localtime_r(&now, &local) || (*format && !strftime(text, sizeof text, format, &local)))
        rq_jinja_fail(run, "the date format \"%s\" is not supported", format);
    rq_utf8_scrub(text);
    rq_buffer date = {0};
    rq_buffer_put(run, &date, text);
    for (size_t i = 0; i < form.size; i++)
        rq_buffer_derive(run, &date, 0, form.data + i);
    return rq_buffer_value(date);
}

/* Its subject is the separator, and whether it has been called. */
static rq_value next_separator(const rq_invocation *call) {
    rq_value *state = call->subject.list.items;
    const bool is_first = !state[1].integer;
    state[1] = rq_value_boolean(true);
    return is_first ? rq_value_text("") : state[0];
}

static rq_value joiner(const rq_invocation *call) {
    static const rq_builtin next = {"a joiner", next_separator, {0}};
    rq_value *state = rq_jinja_alloc(call->run, 1, sizeof *state);
    *state = rq_value_pair(call->run, rq_argument(call, 0, rq_value_text(", ")),
                           rq_value_boolean(false));
    return (rq_value){.kind = RQ_VALUE_FUNCTION, .builtin = &next, .self = state};
}

const rq_builtin rq_jinja_functions[] = {
    {"cycler", rq_unsupported, {"*"}},
    {"dict", make_dictionary, {"*"}},
    {"joiner", joiner, {"sep"}},
    {"lipsum", rq_unsupported, {"*"}},
    {"namespace", make_namespace, {"*"}},
    {"raise_exception", raise_exception, {"message"}},
    {"range", range, {"", "", ""}},
    {"strftime_now", strftime_now, {"format"}},
    {0},
};

static rq_value get(const rq_invocation *call) {
    const rq_value *found =
        rq_dictionary_find(call->run, call->subject, rq_argument(call, 0, RQ_NONE));
    return found ? *found : rq_argument(call, 1, RQ_NONE);
}

static rq_value items(const rq_invocation *call) {
    return rq_value_array(RQ_VALUE_VIEW, rq_dictionary_pairs(call->run, call->subject));
}

static rq_value keys(const rq_invocation *call) {
    return rq_value_array(RQ_VALUE_VIEW, (rq_list){call->subject.keys, call->subject.list.count});
}

static rq_value values(const rq_invocation *call) {
    return rq_value_array(RQ_VALUE_VIEW, call->subject.list);
}

static rq_value copy(const rq_invocation *call) {
    return call->subject;
}

/* Also index. */
static rq_value count(const rq_invocation *call) {
    const bool wants_index = *call->builtin->name == 'i';
    const rq_list list = call->subject.list;
    const rq_value wanted = rq_argument(call, 0, RQ_UNDEFINED);
    int64_t found = 0;
    for (size_t i = 0; i < list.count; i++) {
        found += rq_values_equal(call->run, list.items[i], wanted);
        if (found && wants_index)
            return rq_value_integer((int64_t)i);
    }
    if (wants_index)
        rq_jinja_fail(call->run, "index: the list has no such item");
    return rq_value_integer(found);
}

static rq_value cycle(const rq_invocation *call) {
    if (!call->arguments.count)
        rq_jinja_fail(call->run, "cycle needs some values");
    return call->arguments.items[call->subject.loop->index % call->arguments.count];
}

static rq_value changed(const rq_invocation *call) {
    rq_value *last = &call->subject.loop->last_changed;
    const rq_value now = rq_value_array(RQ_VALUE_TUPLE, call->arguments);
    const bool is_same = rq_values_equal(call->run, *last, now);
    *last = now;
    return rq_value_boolean(!is_same);
}

/* Those without a function would change their value, which the sandbox forbids. */
static const rq_builtin dictionary_methods[] = {
    {"get", get, {"", ""}},
    {"items", items, {0}},
    {"keys", keys, {0}},
    {"values", values, {0}},
    {"copy", copy, {0}},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};
static const rq_builtin list_methods[] = {
    {"count", count, {""}}, {"index", count, {""}}, {"copy", copy, {0}},
    {.name = "append"},     {.name = "extend"},     {.name = "insert"},
    {.name = "pop"},        {.name = "remove"},     {0},
};
static const rq_builtin loop_methods[] = {
    {"cycle", cycle, {"*"}}, {"changed", changed, {"*"}}, {0}};

bool rq_method_find(rq_jinja *run, rq_value self, const char *name, rq_value *method) {
    static const rq_builtin *const by_kind[RQ_VALUE_MACRO + 1] = {
        [RQ_VALUE_STRING] = rq_string_methods,
        [RQ_VALUE_LIST] = list_methods,
        [RQ_VALUE_TUPLE] = list_methods,
        [RQ_VALUE_DICTIONARY] = dictionary_methods,
        [RQ_VALUE_LOOP] = loop_methods};
    const rq_builtin *found =
        by_kind[self.kind] ? rq_builtin_find(run, by_kind[self.kind], name) : NULL;
    if (found && found->apply) {
        rq_value *kept = rq_jinja_alloc(run, 1, sizeof self);
        *kept = self;
        *method = (rq_value){.kind = RQ_VALUE_FUNCTION, .builtin = found, .self = kept};
    } else {
        *method = (rq_value){.missing = "a method that changes its value is unsafe, and so"};
    }
    return found;
}
