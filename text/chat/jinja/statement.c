/* Parses statements. Blocks that only give some text become expressions. */
#include "base/arith.h"
#include "base/text.h"
#include "text/chat/jinja/parser.h"

static rq_node *parse_body(rq_parser *in);

static bool accept_tag(rq_parser *in, const char *keyword) {
    return rq_lexeme_is(in->next + 1, keyword) && rq_parser_accept(in, "{%") &&
           rq_parser_accept(in, keyword);
}

/* Leaves its tag to be closed, as each parser of a statement does. */
static void expect_end(rq_parser *in, const char *keyword) {
    if (!accept_tag(in, keyword))
        rq_jinja_fail(in->run, "expected {%% %s %%}", keyword);
}

/* From the end of the tag that opens it. */
static rq_node *parse_branch(rq_parser *in) {
    rq_parser_accept(in, ":");
    rq_parser_expect(in, "%}");
    return parse_body(in);
}

/* The same for a body that has its own variables. */
static rq_node *parse_scope(rq_parser *in, bool is_in_loop) {
    const rq_parser outer = *in;
    in->is_in_scope = true;
    in->is_in_loop = is_in_loop;
    rq_node *body = parse_branch(in);
    in->is_in_scope = outer.is_in_scope;
    in->is_in_loop = outer.is_in_loop;
    return body;
}

static rq_node *printing(rq_parser *in, rq_node *subject) {
    return rq_parser_node(in, (rq_node){RQ_NODE_PRINT, .subject = subject});
}

static rq_node *variable(rq_parser *in, const char *name) {
    return rq_parser_node(in, (rq_node){RQ_NODE_VARIABLE, .name = name});
}

/* A name, a namespace's field, or a tuple of them in parentheses. */
static rq_node *parse_target(rq_parser *in) {
    if (!rq_parser_accept(in, "(")) {
        rq_node *name = variable(in, rq_parser_name(in));
        if (!rq_parser_accept(in, "."))
            return name;
        return rq_parser_node(
            in, (rq_node){RQ_NODE_ATTRIBUTE, .name = rq_parser_name(in), .subject = name});
    }
    rq_jinja_enter(in->run);
    rq_node *inner = rq_parse_tuple(in, parse_target);
    rq_jinja_leave(in->run);
    rq_parser_expect(in, ")");
    return inner;
}

/* Where the top level's first use of a name is to set it, outside any `if`, Jinja has it undefined
 * until then even in loops and macros, whatever the template was given. */
static rq_node *assignment(rq_parser *in, rq_node *target, rq_node *value) {
    if (target->kind == RQ_NODE_VARIABLE && rq_parser_mention(in, target->name) &&
        !in->is_in_branch) {
        rq_node *undefined =
            rq_parser_node(in, (rq_node){RQ_NODE_CONSTANT, .constant = {.missing = target->name}});
        in->prologue = rq_parser_node(in, (rq_node){RQ_NODE_SET, .target = target,
                                                    .subject = undefined, .next = in->prologue});
    }
    return rq_parser_node(in, (rq_node){RQ_NODE_SET, .target = target, .subject = value});
}

/* What a body prints, through the filters that its tag lists. */
static rq_node *parse_block(rq_parser *in, bool starts_with_filter, const char *end) {
    rq_node *block = rq_parser_node(in, (rq_node){.kind = RQ_NODE_BLOCK});
    rq_node *result = starts_with_filter ? rq_parse_filter(in, block) : block;
    while (rq_parser_accept(in, "|"))
        result = rq_parse_filter(in, result);
    block->body = parse_scope(in, false);
    expect_end(in, end);
    return result;
}

static rq_node *parse_set(rq_parser *in) {
    rq_node *target = rq_parse_tuple(in, parse_target);
    return assignment(in, target,
                      rq_parser_accept(in, "=") ? rq_parse_tuple(in, rq_parse_expression)
                                                : parse_block(in, false, "endset"));
}

static rq_node *parse_filter(rq_parser *in) {
    return printing(in, parse_block(in, true, "endfilter"));
}

/* It marks the assistant's words for training, and changes no text. */
static rq_node *parse_generation(rq_parser *in) {
    return printing(in, parse_block(in, false, "endgeneration"));
}

static rq_node *parse_if(rq_parser *in) {
    const bool was_in_branch = in->is_in_branch;
    in->is_in_branch = true;
    rq_node *node = rq_parser_node(in, (rq_node){.kind = RQ_NODE_IF}), **end = &node->items;
    do {
        *end =
            rq_parser_node(in, (rq_node){.condition = rq_parse_tuple(in, rq_parse_unconditional)});
        (*end)->body = parse_branch(in);
        end = &(*end)->next;
    } while (accept_tag(in, "elif"));
    if (accept_tag(in, "else"))
        *end = rq_parser_node(in, (rq_node){.body = parse_branch(in)});
    in->is_in_branch = was_in_branch;
    expect_end(in, "endif");
    return node;
}

static rq_node *parse_for(rq_parser *in) {
    rq_node *node =
        rq_parser_node(in, (rq_node){RQ_NODE_FOR, .target = rq_parse_tuple(in, parse_target)});
    rq_parser_expect(in, "in");
    node->subject = rq_parse_tuple(in, rq_parse_unconditional);
    if (rq_parser_accept(in, "if"))
        node->condition = rq_parse_expression(in);
    if (rq_lexeme_is(in->next, "recursive"))
        rq_parser_unexpected(in);
    node->body = parse_scope(in, true);
    if (accept_tag(in, "else"))
        node->otherwise = parse_scope(in, in->is_in_loop);
    expect_end(in, "endfor");
    return node;
}

static rq_node *parse_with(rq_parser *in) {
    rq_node *first = NULL;
    for (rq_node **end = &first; !rq_lexeme_is(in->next, "%}"); end = &(*end)->next) {
        if (first)
            rq_parser_expect(in, ",");
        *end = rq_parser_node(in, (rq_node){RQ_NODE_SET, .target = parse_target(in)});
        rq_parser_expect(in, "=");
        (*end)->subject = rq_parse_expression(in);
    }
    rq_node *body = parse_scope(in, in->is_in_loop);
    expect_end(in, "endwith");
    return rq_parser_node(in, (rq_node){RQ_NODE_WITH, .items = first, .body = body});
}

static rq_node *parse_parameter(rq_parser *in) {
    const char *name = rq_parser_name(in);
    rq_node *fallback = rq_parser_accept(in, "=") ? rq_parse_expression(in) : NULL;
    return rq_parser_node(in, (rq_node){RQ_NODE_NAMED, .name = name, .subject = fallback});
}

/* With its parameters, if it has any. */
static rq_node *parse_signature(rq_parser *in, const char *name) {
    rq_node *parameters =
        rq_parser_accept(in, "(") ? rq_parse_items(in, parse_parameter, ")") : NULL;
    return rq_parser_node(in, (rq_node){RQ_NODE_MACRO, .name = name, .items = parameters});
}

static rq_node *parse_macro(rq_parser *in) {
    rq_node *macro = parse_signature(in, rq_parser_name(in));
    macro->body = parse_scope(in, false);
    expect_end(in, "endmacro");
    return assignment(in, variable(in, macro->name), macro);
}

/* The body is a macro, which the call gets as `caller`. */
static rq_node *parse_call(rq_parser *in) {
    rq_node *caller = parse_signature(in, "caller"), *call = rq_parse_expression(in);
    if (call->kind != RQ_NODE_CALL)
        rq_jinja_fail(in->run, "{%% call %%} needs a call");
    call->items = rq_parser_node(
        in, (rq_node){RQ_NODE_NAMED, .name = "caller", .subject = caller, .next = call->items});
    caller->body = parse_scope(in, false);
    expect_end(in, "endcall");
    return printing(in, call);
}

static rq_node *parse_statement(rq_parser *in) {
    static const struct {
        const char *keyword;
        rq_node *(*parse)(rq_parser *in);
    } statements[] = {
        {"if", parse_if},     {"for", parse_for},
        {"set", parse_set},   {"macro", parse_macro},
        {"call", parse_call}, {"filter", parse_filter},
        {"with", parse_with}, {"generation", parse_generation},
    };
    for (size_t i = 0; i < RQ_COUNT(statements); i++)
        if (rq_parser_accept(in, statements[i].keyword))
            return statements[i].parse(in);
    if (in->is_in_loop && rq_parser_accept(in, "break"))
        return rq_parser_node(in, (rq_node){.kind = RQ_NODE_BREAK});
    if (in->is_in_loop && rq_parser_accept(in, "continue"))
        return rq_parser_node(in, (rq_node){.kind = RQ_NODE_CONTINUE});
    rq_parser_unexpected(in);
}

static rq_node *parse_piece(rq_parser *in) {
    const rq_lexeme *first = in->next;
    rq_parser_advance(in);
    if (first->kind == RQ_LEXEME_TEXT)
        return printing(in, rq_parser_node(in, (rq_node){RQ_NODE_CONSTANT,
                                                         .constant = rq_value_text(first->text)}));
    const bool is_statement = rq_lexeme_is(first, "{%");
    rq_node *node =
        is_statement ? parse_statement(in) : printing(in, rq_parse_tuple(in, rq_parse_expression));
    rq_parser_expect(in, is_statement ? "%}" : "}}");
    node->line = first->line;
    return node;
}

static bool ends_body(const rq_lexeme *next) {
    const rq_lexeme *word = next + 1;
    if (!rq_lexeme_is(next, "{%"))
        return next->kind == RQ_LEXEME_END;
    return rq_starts_with(word->text, "end") || rq_lexeme_is(word, "elif") ||
           rq_lexeme_is(word, "else");
}

static rq_node *parse_body(rq_parser *in) {
    rq_jinja_enter(in->run);
    rq_node *first = NULL;
    for (rq_node **end = &first; !ends_body(in->next); end = &(*end)->next)
        *end = parse_piece(in);
    rq_jinja_leave(in->run);
    return first;
}

const rq_node *rq_jinja_parse(rq_jinja *run, const char *source) {
    rq_parser in = {.run = run, .known = rq_scope_open(run, NULL)};
    if (!(in.next = rq_jinja_lex(source, &run->arena, run->error)))
        longjmp(run->failure, 1);
    rq_node *body = parse_body(&in);
    if (rq_parser_accept(&in, "{%"))
        rq_jinja_fail(run, "this tag belongs to no block");
    rq_node **end = &in.prologue;
    while (*end)
        end = &(*end)->next;
    *end = body;
    return in.prologue;
}
