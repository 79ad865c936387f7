#include "text/chat/jinja/operators.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "text/chat/jinja/print.h"

rq_value *rq_dictionary_find(rq_jinja *run, rq_value dictionary, rq_value key) {
    rq_value_expect(run, key, ~(RQ_KIND(LIST) | RQ_KIND(DICTIONARY)), "a dictionary's key");
    for (size_t i = 0; i < dictionary.list.count; i++)
        if (rq_values_equal(run, dictionary.keys[i], key))
            return &dictionary.list.items[i];
    return NULL;
}

void rq_dictionary_set(rq_jinja *run, rq_value *dictionary, rq_value key, rq_value value) {
    rq_value *found = rq_dictionary_find(run, *dictionary, key);
    if (found) {
        *found = value;
        return;
    }
    rq_list keys = {dictionary->keys, dictionary->list.count};
    rq_list_append(run, &keys, key);
    rq_list_append(run, &dictionary->list, value);
    dictionary->keys = keys.items;
}

rq_list rq_dictionary_pairs(rq_jinja *run, rq_value dictionary) {
    const size_t count = dictionary.list.count;
    rq_value *pairs = rq_jinja_alloc(run, count, sizeof *pairs);
    for (size_t i = 0; i < count; i++)
        pairs[i] = rq_value_pair(run, dictionary.keys[i], dictionary.list.items[i]);
    return (rq_list){pairs, count};
}

static bool both(rq_value a, rq_value b, unsigned kinds) {
    return rq_value_is(a, kinds) && rq_value_is(b, kinds);
}

static bool are_like_arrays(rq_value a, rq_value b) {
    return a.kind == b.kind && rq_value_is(a, RQ_KIND(LIST) | RQ_KIND(TUPLE));
}

static bool contents_equal(rq_jinja *run, rq_value a, rq_value b) {
    bool is_equal = a.list.count == b.list.count;
    rq_jinja_enter(run);
    for (size_t i = 0; is_equal && i < a.list.count; i++) {
        const rq_value *other = a.keys ? rq_dictionary_find(run, b, a.keys[i]) : &b.list.items[i];
        is_equal = other && rq_values_equal(run, a.list.items[i], *other);
    }
    rq_jinja_leave(run);
    return is_equal;
}

bool rq_values_equal(rq_jinja *run, rq_value a, rq_value b) {
    rq_jinja_charge(run, 2 * RQ_WORK_OF_A_CHARACTER);
    if (both(a, b, RQ_INTEGERS))
        return a.integer == b.integer;
    if (both(a, b, RQ_NUMBERS))
        return rq_real_for(run, a, "==") == rq_real_for(run, b, "==");
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case RQ_VALUE_STRING:
        rq_jinja_charge(run, a.string.size == b.string.size ? a.string.size : 0);
        return rq_string_equals(a.string, b.string);
    case RQ_VALUE_LIST:
    case RQ_VALUE_TUPLE:
    case RQ_VALUE_RANGE:
    case RQ_VALUE_VIEW:
    case RQ_VALUE_DICTIONARY:
        return contents_equal(run, a, b);
    case RQ_VALUE_UNDEFINED:
    case RQ_VALUE_NONE:
        return true;
    default: /* each of the others starts with a pointer, and equals only itself */
        return a.fields == b.fields;
    }
}

static _Noreturn void mismatch(rq_jinja *run, rq_value a, const char *symbol, rq_value b) {
    rq_value_expect(run, a, ~RQ_KIND(UNDEFINED), symbol);
    rq_value_expect(run, b, ~RQ_KIND(UNDEFINED), symbol);
    rq_jinja_fail(run, "%s does not take %s and %s", symbol, rq_value_description(a),
                  rq_value_description(b));
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* Below, at or above zero, or NaN where they have no order. */
static double compare(rq_jinja *run, rq_value a, const char *symbol, rq_value b) {
    if (both(a, b, RQ_INTEGERS))
        return ORDER(a.integer, b.integer);
    if (both(a, b, RQ_NUMBERS))
        return rq_values_equal(run, a, b)
                   ? 0
                   : rq_real_for(run, a, symbol) - rq_real_for(run, b, symbol);
    if (both(a, b, RQ_KIND(STRING))) {
        const size_t shared = rq_min(a.string.size, b.string.size);
        rq_jinja_charge(run, shared);
        const int order = memcmp(a.string.data, b.string.data, shared);
        return order ? order : ORDER(a.string.size, b.string.size);
    }
    if (!are_like_arrays(a, b))
        mismatch(run, a, symbol, b);
    for (size_t i = 0; i < rq_min(a.list.count, b.list.count); i++)
        if (!rq_values_equal(run, a.list.items[i], b.list.items[i])) {
            rq_jinja_enter(run);
            const double order = compare(run, a.list.items[i], symbol, b.list.items[i]);
            rq_jinja_leave(run);
            return order;
        }
    return ORDER(a.list.count, b.list.count);
}

static bool contains(rq_jinja *run, rq_value container, rq_value wanted) {
    if (container.kind == RQ_VALUE_DICTIONARY)
        return rq_dictionary_find(run, container, wanted);
    if (container.kind == RQ_VALUE_STRING) {
        const rq_string text = rq_string_for(run, container, "in");
        const rq_string part = rq_string_for(run, wanted, "a search in a string");
        return memmem(text.data, text.size, part.data, part.size);
    }
    rq_value_expect(run, container, RQ_SIZED | RQ_KIND(GENERATOR), "in");
    const rq_list list = rq_value_items(run, container);
    for (size_t i = 0; i < list.count; i++)
        if (rq_values_equal(run, list.items[i], wanted)) {
            if (container.kind == RQ_VALUE_GENERATOR)
                *container.unread = (rq_list){list.items + i + 1, list.count - i - 1};
            return true;
        }
    return false;
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* A quotient is rounded down, so a remainder has the divisor's sign. */
static int64_t on_integers(rq_jinja *run, int64_t a, const char *symbol, int64_t b) {
    int64_t result;
    bool overflows;
    if (*symbol == '+') {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (*symbol == '-') {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (*symbol == '*') {
        overflows =
            symbol[1] ? power_overflows(a, b, &result) : __builtin_mul_overflow(a, b, &result);
    } else if (!(overflows = a == INT64_MIN && b == -1)) {
        const bool rounds_up = a % b && (a < 0) != (b < 0);
        result = *symbol == '/' ? a / b - rounds_up : a % b + rounds_up * b;
    }
    if (overflows)
        rq_jinja_fail(run, "a number is too large");
    return result;
}

static double on_floats(double a, const char *symbol, double b) {
    if (*symbol == '+' || *symbol == '-')
        return *symbol == '+' ? a + b : a - b;
    if (*symbol == '*')
        return symbol[1] ? pow(a, b) : a * b;
    if (strcmp(symbol, "/") == 0)
        return a / b;
    double rest = fmod(a, b);
    rest = rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
    return *symbol == '%' ? rest : round((a - rest) / b);
}

static rq_value calculate(rq_jinja *run, rq_value a, const char *symbol, rq_value b) {
    const double left = rq_real_for(run, a, symbol), right = rq_real_for(run, b, symbol);
    if (strchr("/%", *symbol) && right == 0)
        rq_jinja_fail(run, "a division by zero");
    if ((a.kind == RQ_VALUE_FLOAT && a.digits) || (b.kind == RQ_VALUE_FLOAT && b.digits))
        rq_jinja_fail(run, "a number is too large");
    if (strcmp(symbol, "**") == 0 && (left < 0 ? right != floor(right) : left == 0 && right < 0))
        rq_jinja_fail(run, "a power is not a real number");
    const bool is_fraction = strcmp(symbol, "/") == 0 || (strcmp(symbol, "**") == 0 && right < 0);
    if (both(a, b, RQ_INTEGERS) && !is_fraction)
        return rq_value_integer(on_integers(run, a.integer, symbol, b.integer));
    return rq_value_float(on_floats(left, symbol, right));
}

/* A string that ends its buffer grows in place, so gathering a text piece by piece is linear. */
static rq_value join_strings(rq_jinja *run, rq_value a, rq_value b) {
    rq_buffer *buffer = a.buffer;
    if (!buffer || buffer->size != a.string.size) {
        buffer = rq_jinja_alloc(run, 1, sizeof *buffer);
        rq_buffer_write(run, buffer, a.string);
    }
    rq_buffer_write(run, buffer, b.string);
    rq_value joined = rq_buffer_value(*buffer);
    joined.buffer = buffer;
    return joined;
}

static rq_value add_strings(rq_jinja *run, rq_value a, rq_value b) {
    if (!a.is_markup && !b.is_markup)
        return join_strings(run, a, b);
    rq_value markup = join_strings(run, rq_value_escape(run, a), rq_value_escape(run, b));
    markup.is_markup = true;
    return markup;
}

/* `times` the first array, and then the second. */
static rq_value join_arrays(rq_jinja *run, rq_value a, int64_t times, rq_list b) {
    uint64_t repeated;
    if (!rq_checked_mul(times > 0 ? (uint64_t)times : 0, a.list.count, &repeated))
        repeated = INT64_MAX;
    const uint64_t count = rq_min(repeated, INT64_MAX) + b.count;
    rq_value *items = rq_jinja_alloc(run, count, sizeof a);
    for (size_t i = 0; i < count; i++)
        items[i] = i < repeated ? a.list.items[i % a.list.count] : b.items[i - repeated];
    return rq_value_array(a.kind, (rq_list){items, count});
}

static rq_value repeat(rq_jinja *run, rq_value a, rq_value b) {
    const rq_value times = rq_value_is(a, RQ_INTEGERS) ? a : b;
    const rq_value piece = rq_value_is(a, RQ_INTEGERS) ? b : a;
    if (!rq_value_is(times, RQ_INTEGERS) ||
        !rq_value_is(piece, RQ_KIND(STRING) | RQ_KIND(LIST) | RQ_KIND(TUPLE)))
        mismatch(run, a, "*", b);
    if (piece.kind != RQ_VALUE_STRING)
        return join_arrays(run, piece, times.integer, (rq_list){0});
    rq_buffer text = {0};
    rq_buffer_repeat(run, &text, piece.string, times.integer);
    return rq_buffer_value(text);
}

rq_value rq_value_operate(rq_jinja *run, rq_value left, const char *symbol, rq_value right) {
    if (strchr("=!", *symbol))
        return rq_value_boolean(rq_values_equal(run, left, right) == (*symbol == '='));
    if (strchr("<>", *symbol)) {
        const double order = compare(run, left, symbol, right);
        return rq_value_boolean((*symbol == '<' ? order < 0 : order > 0) ||
                                (symbol[1] && order == 0));
    }
    if (strchr("in", *symbol))
        return rq_value_boolean(contains(run, right, left) == (*symbol == 'i'));
    if (*symbol == '~')
        return join_strings(run, rq_value_print(run, left), rq_value_print(run, right));
    if (both(left, right, RQ_NUMBERS))
        return calculate(run, left, symbol, right);
    if (*symbol == '+' && both(left, right, RQ_KIND(STRING)))
        return add_strings(run, left, right);
    if (*symbol == '+' && are_like_arrays(left, right))
        return join_arrays(run, left, 1, right.list);
    if (*symbol == '%' && left.kind == RQ_VALUE_STRING)
        return rq_format_percent(run, left.string, right);
    if (strcmp(symbol, "*") == 0)
        return repeat(run, left, right);
    mismatch(run, left, symbol, right);
}
