#include "text/chat/jinja/render.h"

#include <string.h>

#include "text/chat/jinja/expression.h"

/* Each run_ function appends what it prints to `output`, a list of strings. */
static void run_body(rq_parser *in, rq_value *output);

/* A refusal that reaches a statement ends the run. */
static rq_value checked(rq_parser *in, rq_value value) {
    if (value.kind == RQ_VALUE_REFUSAL)
        rq_parser_fail(in, "%s", value.text);
    return value;
}

static bool sees_statement(const rq_parser *in, const char *keyword) {
    return rq_parser_sees(in, 0, "{%") && rq_parser_sees(in, 1, keyword);
}

static bool accept_statement(rq_parser *in, const char *keyword) {
    return sees_statement(in, keyword) && rq_parser_accept(in, "{%") &&
           rq_parser_accept(in, keyword);
}

static void expect_end(rq_parser *in, const char *keyword) {
    if (!accept_statement(in, keyword))
        rq_parser_fail(in, "expected {%% %s %%}", keyword);
    rq_parser_expect(in, "%}");
}

static bool sees_block_start(const rq_parser *in) {
    return sees_statement(in, "if") || sees_statement(in, "for") || sees_statement(in, "macro");
}

static bool sees_block_end(const rq_parser *in) {
    return sees_statement(in, "endif") || sees_statement(in, "endfor") ||
           sees_statement(in, "endmacro");
}

static bool sees_body_end(const rq_parser *in) {
    return sees_block_end(in) || sees_statement(in, "elif") || sees_statement(in, "else");
}

/* Moves to the tag that ends the body, from inside it or from the tag that starts it. */
static void skip_body(rq_parser *in) {
    for (size_t depth = 0; depth || !sees_body_end(in);) {
        if (sees_statement(in, "raw")) /* it may hold tags that are not tags */
            rq_parser_fail(in, "{%% raw %%} is not supported");
        depth += sees_block_start(in);
        depth -= sees_block_end(in);
        if (!rq_parser_take(in, in->next->kind))
            return;
    }
}

/* Returns whether the branch was taken. */
static bool run_branch(rq_parser *in, bool has_condition, rq_value *output) {
    const bool is_taken =
        !has_condition || rq_value_is_true(checked(in, rq_read_unconditional(in)));
    rq_parser_expect(in, "%}");
    if (is_taken)
        run_body(in, output);
    else
        skip_body(in);
    return is_taken;
}

static void run_if(rq_parser *in, rq_value *output) {
    bool is_done = run_branch(in, true, output);
    for (;;) {
        const bool is_elif = accept_statement(in, "elif");
        if (!is_elif && !accept_statement(in, "else"))
            break;
        if (is_done)
            skip_body(in);
        else
            is_done = run_branch(in, is_elif, output);
    }
    expect_end(in, "endif");
}

static rq_value loop_variable(rq_heap *heap, size_t index, size_t count) {
    rq_binding *fields = rq_bind(heap, NULL, "index0", rq_value_integer((int64_t)index));
    fields = rq_bind(heap, fields, "index", rq_value_integer((int64_t)index + 1));
    fields = rq_bind(heap, fields, "first", rq_value_boolean(index == 0));
    fields = rq_bind(heap, fields, "last", rq_value_boolean(index + 1 == count));
    return (rq_value){.kind = RQ_VALUE_LOOP, .fields = fields};
}

static void run_for(rq_parser *in, rq_value *output) {
    const char *name = rq_parser_expect_name(in);
    rq_parser_expect(in, "in");
    const rq_value list = checked(in, rq_read_unconditional(in));
    if (list.kind != RQ_VALUE_LIST && list.kind != RQ_VALUE_UNDEFINED)
        rq_parser_fail(in, "a loop over %s is not supported", rq_value_description(list));
    rq_parser_expect(in, "%}");

    const rq_lexeme *body = in->next;
    rq_binding *outer = in->variables; /* what one pass sets is gone by the next */
    if (!in->loop_depth)
        in->top = outer;
    for (size_t i = 0; i < list.count && !in->has_failed; i++) {
        in->next = body;
        in->variables = rq_bind(in->heap, outer, "loop", loop_variable(in->heap, i, list.count));
        in->variables = rq_bind(in->heap, in->variables, name, list.items[i]);
        in->loop_depth++;
        run_body(in, output);
        in->loop_depth--;
    }
    in->variables = outer;
    skip_body(in); /* of an empty loop */
    expect_end(in, "endfor");
}

/* Jinja may hide a given variable from the loops that come before an assignment to its name. */
static void check_not_hidden(rq_parser *in, const char *name) {
    const rq_binding *given = rq_binding_find(in->given, name);
    if (given && !(given->read_depths & 1) && given->read_depths >> in->loop_depth > 1)
        rq_parser_fail(in, "setting %s after a loop that reads it is not supported", name);
}

static void run_set(rq_parser *in) {
    const char *name = rq_parser_expect_name(in);
    rq_binding **scope = &in->variables;
    if (rq_parser_accept(in, ".")) {
        const rq_value owner = rq_read_variable(in, name);
        /* It would also happen on the side of an `or` or an `if` that is not needed. */
        if (in->is_in_macro)
            rq_parser_fail(in, "changing a namespace in a macro is not supported");
        else if (owner.kind == RQ_VALUE_NAMESPACE && owner.fields)
            scope = &owner.fields->older;
        else
            rq_parser_fail(in, "%s is not a namespace", name);
        name = rq_parser_expect_name(in);
    } else {
        check_not_hidden(in, name);
    }
    rq_parser_expect(in, "=");
    const rq_value value = checked(in, rq_read_expression(in));
    *scope = rq_bind(in->heap, *scope, name, value);
    rq_parser_expect(in, "%}");
}

static void define_macro(rq_parser *in) {
    const char *name = rq_parser_expect_name(in);
    const rq_value macro =
        in->loop_depth ? rq_refusal(in->heap, "a macro in a loop or a macro is not supported")
                       : (rq_value){.kind = RQ_VALUE_MACRO, .number = in->next - in->first};
    in->variables = rq_bind(in->heap, in->variables, name, macro);
    skip_body(in);
    expect_end(in, "endmacro");
}

static void run_statement(rq_parser *in, rq_value *output) {
    if (rq_parser_accept(in, "if"))
        run_if(in, output);
    else if (rq_parser_accept(in, "for"))
        run_for(in, output);
    else if (rq_parser_accept(in, "set"))
        run_set(in);
    else if (rq_parser_accept(in, "macro"))
        define_macro(in);
    else
        rq_parser_unexpected(in);
}

static void print(rq_parser *in, rq_value value, rq_value *output) {
    const rq_value printed = rq_value_print(in->heap, value);
    *output = checked(in, rq_value_append(in->heap, *output, printed));
}

static void run_body(rq_parser *in, rq_value *output) {
    rq_parser_enter(in);
    while (!sees_body_end(in)) {
        const char *text = rq_parser_take(in, RQ_LEXEME_TEXT);
        if (text) {
            print(in, rq_value_string(text), output);
        } else if (rq_parser_accept(in, "{{")) {
            print(in, rq_read_expression(in), output);
            rq_parser_expect(in, "}}");
        } else if (rq_parser_accept(in, "{%")) {
            run_statement(in, output);
        } else {
            break;
        }
    }
    rq_parser_leave(in);
}

static const char *concatenate(rq_parser *in, rq_value strings) {
    size_t size = 1;
    for (size_t i = 0; i < strings.count && !in->heap->is_exhausted; i++) {
        const size_t length = strlen(strings.items[i].text);
        rq_heap_charge(in->heap, length);
        size += length;
    }
    if (in->heap->is_exhausted) {
        rq_parser_fail(in, RQ_HEAP_EXHAUSTED);
        return NULL;
    }
    char *const text = rq_arena_alloc(&in->heap->arena, size, 1, in->error), *end = text;
    for (size_t i = 0; text && i < strings.count; i++)
        end = stpcpy(end, strings.items[i].text);
    return text;
}

static void bind_parameters(rq_parser *in, const rq_invocation *call) {
    size_t count = 0, unused_keywords = 0;
    for (const rq_binding *keyword = call->keywords; keyword; keyword = keyword->older)
        unused_keywords++;
    rq_parser_expect(in, "(");
    for (; rq_parser_has_item(in, !count, ")"); count++) {
        const char *name = rq_parser_expect_name(in);
        const rq_binding *keyword = rq_binding_find(call->keywords, name);
        rq_value value = rq_parser_accept(in, "=") ? rq_read_expression(in) : (rq_value){0};
        if (count < call->arguments.count) {
            value = call->arguments.items[count];
        } else if (keyword) {
            value = keyword->value;
            unused_keywords--;
        }
        in->variables = rq_bind(in->heap, in->variables, name, checked(in, value));
    }
    if (count < call->arguments.count || unused_keywords)
        rq_parser_fail(in, "it does not take these arguments");
    rq_parser_expect(in, "%}");
}

rq_value rq_jinja_call_macro(const rq_parser *caller, const rq_invocation *call) {
    if (call->arguments.kind == RQ_VALUE_REFUSAL || caller->has_failed)
        return call->arguments;
    /* A parser of its own, since a failure counts only if the result is needed. */
    rq_error error;
    rq_parser in = *caller;
    in.next = in.first + call->subject.number;
    in.variables = in.top = caller->loop_depth ? caller->top : caller->variables;
    in.loop_depth++;
    in.is_in_macro = true;
    in.error = &error;

    rq_value output = {.kind = RQ_VALUE_LIST};
    bind_parameters(&in, call);
    run_body(&in, &output);
    const char *text = in.has_failed ? NULL : concatenate(&in, output);
    return text ? rq_value_string(text)
                : rq_refusal(in.heap, "the macro %s: %s", call->name, error.message);
}

const char *rq_jinja_render(const char *source, rq_binding *variables, rq_heap *heap,
                            rq_error *error) {
    rq_parser in = {.variables = variables, .given = variables, .heap = heap, .error = error};
    in.first = in.next = rq_jinja_lex(source, &heap->arena, error);
    if (!in.next)
        return NULL;
    rq_value output = {.kind = RQ_VALUE_LIST};
    run_body(&in, &output);
    if (in.next->kind != RQ_LEXEME_END)
        rq_parser_fail(&in, "this tag belongs to no block");
    return in.has_failed ? NULL : concatenate(&in, output);
}
