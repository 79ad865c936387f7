#include "text/chat/jinja/expression.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "text/chat/jinja/render.h"

static const rq_value NONE = {.kind = RQ_VALUE_NONE};

typedef enum precedence {
    OR,
    AND,
    NOT,
    COMPARISON,
    SUM,
    CONCATENATION,
    PRODUCT,
    OPERAND
} precedence;

static const struct {
    const char *symbol;
    precedence level;
} OPERATORS[] = {
    {"or", OR},         {"and", AND},       {"==", COMPARISON}, {"!=", COMPARISON},
    {"<", COMPARISON},  {"<=", COMPARISON}, {">", COMPARISON},  {">=", COMPARISON},
    {"in", COMPARISON}, {"+", SUM},         {"-", SUM},         {"~", CONCATENATION},
    {"%", PRODUCT},
};

static rq_value negate_if(bool wanted, rq_value value) {
    return wanted && value.kind != RQ_VALUE_REFUSAL ? rq_value_boolean(!rq_value_is_true(value))
                                                    : value;
}

static rq_value read_list(rq_parser *in) {
    rq_value list = {.kind = RQ_VALUE_LIST};
    for (bool is_first = true; rq_parser_has_item(in, is_first, "]"); is_first = false)
        list = rq_value_append(in->heap, list, rq_read_expression(in));
    return list;
}

static rq_value read_dictionary(rq_parser *in) {
    rq_value dictionary = {.kind = RQ_VALUE_DICTIONARY};
    for (bool is_first = true; rq_parser_has_item(in, is_first, "}"); is_first = false) {
        const char *key = rq_parser_take(in, RQ_LEXEME_STRING);
        if (!key)
            rq_parser_unexpected(in);
        rq_parser_expect(in, ":");
        const rq_value value = rq_read_expression(in);
        if (value.kind == RQ_VALUE_REFUSAL)
            dictionary = value;
        else if (key)
            dictionary.fields = rq_bind(in->heap, dictionary.fields, key, value);
    }
    return dictionary;
}

/* Reads the arguments, if there are any. */
static rq_value read_call(rq_parser *in, rq_callee_kind kind, const char *name, rq_value subject) {
    rq_invocation call = {kind, name, subject, .arguments = {.kind = RQ_VALUE_LIST}};
    const bool has_arguments = rq_parser_accept(in, "(");
    for (bool is_first = true; has_arguments && rq_parser_has_item(in, is_first, ")");
         is_first = false) {
        const char *keyword = rq_parser_sees(in, 1, "=") ? rq_parser_expect_name(in) : NULL;
        if (keyword)
            rq_parser_expect(in, "=");
        const rq_value value = rq_read_expression(in);
        if (keyword && value.kind != RQ_VALUE_REFUSAL)
            call.keywords = rq_bind(in->heap, call.keywords, keyword, value);
        else
            call.arguments = rq_value_append(in->heap, call.arguments, value);
    }
    return kind == RQ_CALL_FUNCTION && subject.kind == RQ_VALUE_MACRO
               ? rq_jinja_call_macro(in, &call)
               : rq_builtin_call(in->heap, &call);
}

rq_value rq_read_variable(rq_parser *in, const char *name) {
    rq_binding *variable = rq_binding_find(in->variables, name);
    if (!variable)
        return rq_builtin_global(name);
    variable->read_depths |= UINT64_C(1) << in->loop_depth;
    return variable->value;
}

static rq_value read_name(rq_parser *in) {
    if (rq_parser_accept(in, "true") || rq_parser_accept(in, "True"))
        return rq_value_boolean(true);
    if (rq_parser_accept(in, "false") || rq_parser_accept(in, "False"))
        return rq_value_boolean(false);
    if (rq_parser_accept(in, "none") || rq_parser_accept(in, "None"))
        return NONE;
    const char *name = rq_parser_expect_name(in);
    const rq_value value = rq_read_variable(in, name);
    if (!rq_parser_sees(in, 0, "("))
        return value;
    return read_call(in, RQ_CALL_FUNCTION, value.kind == RQ_VALUE_FUNCTION ? value.text : name,
                     value);
}

static rq_value read_primary(rq_parser *in) {
    const char *text = rq_parser_take(in, RQ_LEXEME_STRING);
    if (text)
        return rq_value_string(text);
    text = rq_parser_take(in, RQ_LEXEME_INTEGER);
    if (text)
        return rq_value_integer(strtoll(text, NULL, 10));
    if (rq_parser_accept(in, "["))
        return read_list(in);
    if (rq_parser_accept(in, "{"))
        return read_dictionary(in);
    if (!rq_parser_accept(in, "("))
        return read_name(in);
    const rq_value value = rq_read_expression(in);
    rq_parser_expect(in, ")");
    return value;
}

static rq_value read_subscript(rq_parser *in, rq_value container) {
    rq_value bounds[] = {NONE, NONE, NONE};
    size_t count = 0;
    do {
        if (!rq_parser_sees(in, 0, ":") && !rq_parser_sees(in, 0, "]"))
            bounds[count] = rq_read_expression(in);
    } while (++count < RQ_COUNT(bounds) && rq_parser_accept(in, ":"));
    rq_parser_expect(in, "]");
    return count == 1 ? rq_value_item(in->heap, container, bounds[0])
                      : rq_value_slice(in->heap, container, bounds);
}

/* A primary with its subscripts, attributes and methods. */
static rq_value read_postfixed(rq_parser *in) {
    rq_value value = read_primary(in);
    for (;;) {
        if (rq_parser_accept(in, "[")) {
            value = read_subscript(in, value);
        } else if (rq_parser_accept(in, ".")) {
            const char *name = rq_parser_expect_name(in);
            value = rq_parser_sees(in, 0, "(")
                        ? read_call(in, RQ_CALL_METHOD, name, value)
                        : rq_value_item(in->heap, value, rq_value_string(name));
        } else {
            return value;
        }
    }
}

/* The same with its sign, filters and tests. */
static rq_value read_operand(rq_parser *in) {
    const bool is_negative = rq_parser_accept(in, "-");
    rq_value value = read_postfixed(in);
    if (is_negative)
        value = rq_value_operate(in->heap, rq_value_integer(0), "-", value);
    /* Whatever takes this operand may read all of it. */
    rq_heap_charge(in->heap, value.count * sizeof value + (value.text ? strlen(value.text) : 0));
    for (;;) {
        if (rq_parser_accept(in, "|")) {
            value = read_call(in, RQ_CALL_FILTER, rq_parser_expect_name(in), value);
        } else if (rq_parser_accept(in, "is")) {
            const bool is_not = rq_parser_accept(in, "not");
            value = negate_if(is_not, rq_builtin_test(in->heap, rq_parser_expect_name(in), value));
        } else {
            return value;
        }
    }
}

static const char *accept_operator(rq_parser *in, precedence level) {
    for (size_t i = 0; i < RQ_COUNT(OPERATORS); i++)
        if (OPERATORS[i].level == level && rq_parser_accept(in, OPERATORS[i].symbol))
            return OPERATORS[i].symbol;
    return NULL;
}

/* Operands joined by the operators of this level, and by those that bind tighter. */
static rq_value read_level(rq_parser *in, precedence level) {
    if (level == OPERAND)
        return read_operand(in);
    size_t nots = 0;
    while (level == NOT && rq_parser_accept(in, "not"))
        nots++;
    rq_value value = read_level(in, level + 1);
    for (; nots; nots--)
        value = negate_if(true, value);
    do {
        const bool is_not_in =
            level == COMPARISON && rq_parser_sees(in, 1, "in") && rq_parser_accept(in, "not");
        const char *symbol = accept_operator(in, level);
        if (!symbol)
            break;
        value = rq_value_operate(in->heap, value, symbol, read_level(in, level + 1));
        value = negate_if(is_not_in, value);
    } while (level != COMPARISON); /* a < b < c does not mean (a < b) < c, and is not supported */
    return value;
}

rq_value rq_read_unconditional(rq_parser *in) {
    return read_level(in, OR);
}

rq_value rq_read_expression(rq_parser *in) {
    rq_parser_enter(in);
    rq_value value = rq_read_unconditional(in);
    if (rq_parser_accept(in, "if")) {
        const rq_value condition = rq_read_unconditional(in);
        const rq_value other =
            rq_parser_accept(in, "else") ? rq_read_expression(in) : (rq_value){0};
        if (condition.kind == RQ_VALUE_REFUSAL)
            value = condition;
        else if (!rq_value_is_true(condition))
            value = other;
    }
    rq_parser_leave(in);
    return value;
}
