/* Parses expressions. */
#include "base/arith.h"
#include "text/chat/jinja/parser.h"

typedef enum precedence {
    OR,
    AND,
    NOT,
    COMPARISON,
    SUM,
    CONCATENATION,
    PRODUCT,
    POWER,
    OPERAND
} precedence;

static const struct {
    const char *symbol;
    precedence level;
} operators[] = {
    {"or", OR},         {"and", AND},       {"==", COMPARISON}, {"!=", COMPARISON},
    {"<", COMPARISON},  {"<=", COMPARISON}, {">", COMPARISON},  {">=", COMPARISON},
    {"in", COMPARISON}, {"+", SUM},         {"-", SUM},         {"~", CONCATENATION},
    {"*", PRODUCT},     {"/", PRODUCT},     {"//", PRODUCT},    {"%", PRODUCT},
    {"**", POWER},
};

static rq_node *constant(rq_parser *in, rq_value value) {
    return rq_parser_node(in, (rq_node){RQ_NODE_CONSTANT, .constant = value});
}

static rq_node *binary(rq_parser *in, rq_node *left, const char *symbol, rq_node *right) {
    const rq_node_kind kind = *symbol == 'a'   ? RQ_NODE_AND
                              : *symbol == 'o' ? RQ_NODE_OR
                                               : RQ_NODE_OPERATION;
    return rq_parser_node(in, (rq_node){kind, .name = symbol, .subject = left, .operand = right});
}

static rq_node *negation(rq_parser *in, rq_node *subject) {
    return rq_parser_node(in, (rq_node){RQ_NODE_NOT, .subject = subject});
}

static rq_node *parse_argument(rq_parser *in) {
    const char *stars = rq_parser_accept(in, "*") ? "*" : rq_parser_accept(in, "**") ? "**" : NULL;
    if (stars)
        return rq_parser_node(
            in, (rq_node){RQ_NODE_SPREAD, .name = stars, .subject = rq_parse_expression(in)});
    if (!rq_lexeme_is(in->next + 1, "="))
        return rq_parse_expression(in);
    const char *name = rq_parser_name(in);
    rq_parser_advance(in);
    return rq_parser_node(
        in, (rq_node){RQ_NODE_NAMED, .name = name, .subject = rq_parse_expression(in)});
}

/* A key, which has its value as its next. */
static rq_node *parse_pair(rq_parser *in) {
    rq_node *key = rq_parse_expression(in);
    rq_parser_expect(in, ":");
    key->next = rq_parse_expression(in);
    return key;
}

static rq_node *parse_name(rq_parser *in) {
    if (rq_parser_accept(in, "true") || rq_parser_accept(in, "True"))
        return constant(in, rq_value_boolean(true));
    if (rq_parser_accept(in, "false") || rq_parser_accept(in, "False"))
        return constant(in, rq_value_boolean(false));
    if (rq_parser_accept(in, "none") || rq_parser_accept(in, "None"))
        return constant(in, RQ_NONE);
    const char *name = rq_parser_name(in);
    rq_parser_mention(in, name);
    return rq_parser_node(in, (rq_node){RQ_NODE_VARIABLE, .name = name});
}

/* Strings that stand side by side are one. */
static rq_node *parse_strings(rq_parser *in) {
    rq_buffer text = {0};
    for (; in->next->kind == RQ_LEXEME_STRING; rq_parser_advance(in))
        rq_buffer_write(in->run, &text, (rq_string){in->next->text, in->next->size});
    return constant(in, rq_buffer_value(text));
}

static rq_node *parse_primary(rq_parser *in) {
    const rq_lexeme *first = in->next;
    if (first->kind == RQ_LEXEME_STRING)
        return parse_strings(in);
    if (first->kind == RQ_LEXEME_NUMBER) {
        rq_parser_advance(in);
        return constant(in, rq_value_number(first->text));
    }
    if (rq_parser_accept(in, "["))
        return rq_parser_node(
            in, (rq_node){RQ_NODE_LIST, .items = rq_parse_items(in, rq_parse_expression, "]")});
    if (rq_parser_accept(in, "{"))
        return rq_parser_node(
            in, (rq_node){RQ_NODE_DICTIONARY, .items = rq_parse_items(in, parse_pair, "}")});
    if (!rq_parser_accept(in, "("))
        return parse_name(in);
    rq_node *inner = rq_lexeme_is(in->next, ")")
                         ? rq_parser_node(in, (rq_node){.kind = RQ_NODE_TUPLE})
                         : rq_parse_tuple(in, rq_parse_expression);
    rq_parser_expect(in, ")");
    return inner;
}

static rq_node *parse_bound(rq_parser *in) {
    const bool is_absent = rq_lexeme_is(in->next, ":") || rq_lexeme_is(in->next, "]");
    return is_absent ? constant(in, RQ_NONE) : rq_parse_expression(in);
}

static rq_node *parse_subscript(rq_parser *in, rq_node *subject) {
    rq_node *start = parse_bound(in);
    if (rq_parser_accept(in, "]"))
        return rq_parser_node(in,
                              (rq_node){RQ_NODE_SUBSCRIPT, .subject = subject, .operand = start});
    rq_parser_expect(in, ":");
    start->next = parse_bound(in);
    start->next->next = rq_parser_accept(in, ":") ? parse_bound(in) : constant(in, RQ_NONE);
    rq_parser_expect(in, "]");
    return rq_parser_node(in, (rq_node){RQ_NODE_SLICE, .subject = subject, .items = start});
}

static rq_node *parse_attribute(rq_parser *in, rq_node *subject) {
    if (in->next->kind == RQ_LEXEME_NUMBER)
        return rq_parser_node(
            in, (rq_node){RQ_NODE_SUBSCRIPT, .subject = subject, .operand = parse_primary(in)});
    return rq_parser_node(
        in, (rq_node){RQ_NODE_ATTRIBUTE, .name = rq_parser_name(in), .subject = subject});
}

/* A primary with its subscripts, attributes and calls. */
static rq_node *parse_postfixed(rq_parser *in) {
    for (rq_node *node = parse_primary(in);;) {
        if (rq_parser_accept(in, "["))
            node = parse_subscript(in, node);
        else if (rq_parser_accept(in, "."))
            node = parse_attribute(in, node);
        else if (rq_parser_accept(in, "("))
            node = rq_parser_node(in, (rq_node){RQ_NODE_CALL, .subject = node,
                                                .items = rq_parse_items(in, parse_argument, ")")});
        else
            return node;
    }
}

rq_node *rq_parse_filter(rq_parser *in, rq_node *subject) {
    rq_node *node = rq_parser_node(
        in, (rq_node){RQ_NODE_FILTER, .name = rq_parser_name(in), .subject = subject});
    if (rq_parser_accept(in, "("))
        node->items = rq_parse_items(in, parse_argument, ")");
    return node;
}

static bool starts_bare_argument(const rq_lexeme *next) {
    if (next->kind == RQ_LEXEME_NAME)
        return !rq_lexeme_is(next, "else") && !rq_lexeme_is(next, "or") &&
               !rq_lexeme_is(next, "and");
    return next->kind == RQ_LEXEME_STRING || next->kind == RQ_LEXEME_NUMBER ||
           rq_lexeme_is(next, "[") || rq_lexeme_is(next, "{");
}

/* It reads as a filter does, but that one argument needs no parentheses. */
static rq_node *parse_test(rq_parser *in, rq_node *subject) {
    const bool is_negated = rq_parser_accept(in, "not");
    const bool is_bare = starts_bare_argument(in->next + 1);
    rq_node *test = rq_parse_filter(in, subject);
    test->kind = RQ_NODE_TEST;
    if (is_bare)
        test->items = parse_postfixed(in);
    return is_negated ? negation(in, test) : test;
}

static rq_node *parse_signed(rq_parser *in) {
    int64_t sign = 1;
    bool has_sign = false;
    for (; rq_lexeme_is(in->next, "-") || rq_lexeme_is(in->next, "+"); has_sign = true) {
        sign *= rq_lexeme_is(in->next, "-") ? -1 : 1;
        rq_parser_advance(in);
    }
    rq_node *node = parse_postfixed(in);
    if (!has_sign)
        return node;
    /* Adding zero lets only a number through. */
    node = binary(in, node, "+", constant(in, rq_value_integer(0)));
    return binary(in, node, "*", constant(in, rq_value_integer(sign)));
}

static rq_node *parse_operand(rq_parser *in) {
    for (rq_node *node = parse_signed(in);;) {
        if (rq_parser_accept(in, "|"))
            node = rq_parse_filter(in, node);
        else if (rq_parser_accept(in, "is"))
            node = parse_test(in, node);
        else
            return node;
    }
}

static const char *accept_operator(rq_parser *in, precedence level) {
    if (level == COMPARISON && rq_lexeme_is(in->next + 1, "in") && rq_parser_accept(in, "not")) {
        rq_parser_advance(in);
        return "not in";
    }
    for (size_t i = 0; i < RQ_COUNT(operators); i++)
        if (operators[i].level == level && rq_parser_accept(in, operators[i].symbol))
            return operators[i].symbol;
    return NULL;
}

/* Operands joined by the operators of this level, and by those that bind tighter. */
static rq_node *parse_level(rq_parser *in, precedence level) {
    if (level == OPERAND)
        return parse_operand(in);
    rq_jinja_enter(in->run);
    const bool is_negated = level == NOT && rq_parser_accept(in, "not");
    rq_node *node = is_negated ? negation(in, parse_level(in, NOT)) : parse_level(in, level + 1);
    rq_node *last = NULL;
    for (const char *symbol; (symbol = accept_operator(in, level));) {
        rq_node *right = parse_level(in, level + 1);
        /* a < b < c means a < b and b < c. */
        node = level == COMPARISON && last
                   ? binary(in, node, "and", binary(in, last, symbol, right))
                   : binary(in, node, symbol, right);
        last = right;
    }
    rq_jinja_leave(in->run);
    return node;
}

rq_node *rq_parse_unconditional(rq_parser *in) {
    return parse_level(in, OR);
}

rq_node *rq_parse_expression(rq_parser *in) {
    rq_jinja_enter(in->run);
    rq_node *node = rq_parse_unconditional(in);
    while (rq_parser_accept(in, "if")) {
        node = rq_parser_node(in, (rq_node){RQ_NODE_CONDITIONAL, .subject = node,
                                            .condition = rq_parse_unconditional(in)});
        node->otherwise =
            rq_parser_accept(in, "else") ? rq_parse_expression(in) : constant(in, RQ_UNDEFINED);
    }
    rq_jinja_leave(in->run);
    return node;
}

static bool ends_tuple(const rq_lexeme *next) {
    return rq_lexeme_is(next, ")") || rq_lexeme_is(next, "}}") || rq_lexeme_is(next, "%}");
}

rq_node *rq_parse_tuple(rq_parser *in, rq_node *(*parse_item)(rq_parser *in)) {
    rq_node *first = parse_item(in);
    if (!rq_lexeme_is(in->next, ","))
        return first;
    for (rq_node *last = first; rq_parser_accept(in, ",") && !ends_tuple(in->next);
         last = last->next)
        last->next = parse_item(in);
    return rq_parser_node(in, (rq_node){RQ_NODE_TUPLE, .items = first});
}
