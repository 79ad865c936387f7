#include "text/chat/jinja/evaluate.h"

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/print.h"

static rq_value evaluate(rq_jinja *run, rq_scope *scope, const rq_node *node);

static rq_value read_variable(rq_jinja *run, const rq_scope *scope, const char *name) {
    const rq_value *found = rq_scope_find(run, scope, rq_string_of(name));
    if (found)
        return *found;
    const rq_builtin *function = rq_builtin_find(run, rq_jinja_functions, name);
    return function ? (rq_value){.kind = RQ_VALUE_FUNCTION, .builtin = function}
                    : (rq_value){.missing = name};
}

static void spread(rq_invocation *call, rq_value value, bool is_named) {
    rq_jinja *run = call->run;
    if (is_named)
        rq_value_expect(run, value, RQ_KIND(DICTIONARY), "**");
    const rq_list items = is_named ? value.list : rq_value_items(run, value);
    for (size_t i = 0; i < items.count; i++) {
        if (is_named)
            rq_dictionary_set(run, &call->keywords, value.keys[i], items.items[i]);
        else
            rq_list_append(run, &call->arguments, items.items[i]);
    }
}

/* With all but its subject and builtin. */
static rq_invocation evaluate_arguments(rq_jinja *run, rq_scope *scope, const rq_node *node) {
    rq_invocation call = {.run = run, .keywords = RQ_EMPTY_DICTIONARY};
    for (const rq_node *item = node->items; item; item = item->next) {
        if (item->kind == RQ_NODE_NAMED)
            rq_dictionary_set(run, &call.keywords, rq_value_text(item->name),
                              evaluate(run, scope, item->subject));
        else if (item->kind == RQ_NODE_SPREAD)
            spread(&call, evaluate(run, scope, item->subject), item->name[1]);
        else
            rq_list_append(run, &call.arguments, evaluate(run, scope, item));
    }
    run->line = node->line;
    return call;
}

static rq_value evaluate_dictionary(rq_jinja *run, rq_scope *scope, const rq_node *node) {
    const rq_list halves = evaluate_arguments(run, scope, node).arguments;
    rq_value dictionary = RQ_EMPTY_DICTIONARY;
    for (size_t i = 0; i < halves.count; i += 2)
        rq_dictionary_set(run, &dictionary, halves.items[i], halves.items[i + 1]);
    return dictionary;
}

/* A default may use the parameters before it. */
static rq_value call_macro(rq_value callee, const rq_invocation *call) {
    rq_jinja *run = call->run;
    rq_scope *scope = rq_scope_open(run, callee.closure);
    const rq_value *caller = rq_dictionary_find(run, call->keywords, rq_value_text("caller"));
    rq_scope_set(run, scope, rq_string_of("caller"), caller ? *caller : RQ_UNDEFINED);
    size_t index = 0, named = caller != NULL;
    for (const rq_node *parameter = callee.macro->items; parameter; parameter = parameter->next) {
        const rq_value name = rq_value_text(parameter->name);
        const rq_value *given =
            index < call->arguments.count ? &call->arguments.items[index] : NULL;
        if (!given && (given = rq_dictionary_find(run, call->keywords, name)))
            named++;
        const rq_value value = given                ? *given
                               : parameter->subject ? evaluate(run, scope, parameter->subject)
                                                    : (rq_value){.missing = parameter->name};
        rq_scope_set(run, scope, name.string, value);
        index++;
    }
    if (index < call->arguments.count || named < call->keywords.list.count)
        rq_jinja_fail(run, "the macro %s does not take these arguments", callee.macro->name);
    return rq_jinja_run_block(run, scope, callee.macro->body);
}

/* A function, a filter or a test. */
static rq_value evaluate_call(rq_jinja *run, rq_scope *scope, const rq_node *node,
                              rq_value subject) {
    rq_invocation call = evaluate_arguments(run, scope, node);
    call.subject = subject;
    if (node->kind == RQ_NODE_FILTER)
        return rq_apply_filter(call, node->name);
    if (node->kind == RQ_NODE_TEST)
        return rq_value_boolean(rq_apply_test(call, node->name));
    rq_value_expect(run, subject, RQ_KIND(FUNCTION) | RQ_KIND(MACRO), "a call");
    if (subject.kind == RQ_VALUE_MACRO)
        return call_macro(subject, &call);
    call.builtin = subject.builtin;
    call.subject = subject.self ? *subject.self : RQ_UNDEFINED;
    return rq_builtin_call(&call);
}

static rq_value evaluate_on(rq_jinja *run, rq_scope *scope, const rq_node *node, rq_value subject) {
    switch (node->kind) {
    case RQ_NODE_ATTRIBUTE:
        return rq_value_attribute(run, subject, node->name);
    case RQ_NODE_SUBSCRIPT:
        return rq_value_item(run, subject, evaluate(run, scope, node->operand));
    case RQ_NODE_SLICE:
        return rq_value_slice(run, subject, evaluate_arguments(run, scope, node).arguments.items);
    case RQ_NODE_NOT:
        return rq_value_boolean(!rq_value_is_true(subject));
    case RQ_NODE_AND:
        return rq_value_is_true(subject) ? evaluate(run, scope, node->operand) : subject;
    case RQ_NODE_OR:
        return rq_value_is_true(subject) ? subject : evaluate(run, scope, node->operand);
    case RQ_NODE_OPERATION:
        return rq_value_operate(run, subject, node->name, evaluate(run, scope, node->operand));
    default:
        return evaluate_call(run, scope, node, subject);
    }
}

static bool holds(rq_jinja *run, rq_scope *scope, const rq_node *condition) {
    return !condition || rq_value_is_true(evaluate(run, scope, condition));
}

static rq_value evaluate_kind(rq_jinja *run, rq_scope *scope, const rq_node *node) {
    switch (node->kind) {
    case RQ_NODE_CONSTANT:
        return node->constant;
    case RQ_NODE_VARIABLE:
        return read_variable(run, scope, node->name);
    case RQ_NODE_LIST:
        return rq_value_array(RQ_VALUE_LIST, evaluate_arguments(run, scope, node).arguments);
    case RQ_NODE_TUPLE:
        return rq_value_array(RQ_VALUE_TUPLE, evaluate_arguments(run, scope, node).arguments);
    case RQ_NODE_DICTIONARY:
        return evaluate_dictionary(run, scope, node);
    case RQ_NODE_CONDITIONAL:
        return evaluate(run, scope,
                        holds(run, scope, node->condition) ? node->subject : node->otherwise);
    case RQ_NODE_BLOCK:
        return rq_jinja_run_block(run, scope, node->body);
    case RQ_NODE_MACRO:
        return (rq_value){.kind = RQ_VALUE_MACRO, .macro = node, .closure = scope};
    default:
        return evaluate_on(run, scope, node, evaluate(run, scope, node->subject));
    }
}

static rq_value evaluate(rq_jinja *run, rq_scope *scope, const rq_node *node) {
    run->line = node->line;
    rq_jinja_enter(run);
    const rq_value value = evaluate_kind(run, scope, node);
    rq_jinja_leave(run);
    return value;
}

/* The parser has bounded the depth of a target. */
static void assign(rq_jinja *run, rq_scope *scope, const rq_node *target, rq_value value) {
    if (target->kind == RQ_NODE_ATTRIBUTE) {
        const rq_value owner = evaluate(run, scope, target->subject);
        if (owner.kind != RQ_VALUE_NAMESPACE)
            rq_jinja_fail(run, "%s is not a namespace", target->subject->name);
        scope = owner.fields;
    }
    if (target->kind != RQ_NODE_TUPLE) {
        rq_scope_set(run, scope, rq_string_of(target->name), value);
        return;
    }
    const rq_list parts = rq_value_items(run, value);
    size_t count = 0;
    const rq_node *item = target->items;
    for (; item && count < parts.count; item = item->next)
        assign(run, scope, item, parts.items[count++]);
    if (item || count < parts.count)
        rq_jinja_fail(run, "%zu values are too %s for the names", parts.count,
                      item ? "few" : "many");
}

/* Each run_ function returns the `break` or `continue` that ended it, or NULL. */
static const rq_node *run_body(rq_jinja *run, rq_scope *scope, const rq_node *body, rq_buffer *out);

static const rq_node *run_if(rq_jinja *run, rq_scope *scope, const rq_node *node, rq_buffer *out) {
    for (const rq_node *branch = node->items; branch; branch = branch->next)
        if (holds(run, scope, branch->condition))
            return run_body(run, scope, branch->body, out);
    return NULL;
}

static rq_list items_that_pass(rq_jinja *run, rq_scope *inner, const rq_node *node, rq_list all) {
    rq_list kept = {0};
    for (size_t i = 0; i < all.count; i++) {
        assign(run, inner, node->target, all.items[i]);
        if (holds(run, inner, node->condition))
            rq_list_append(run, &kept, all.items[i]);
    }
    return kept;
}

static const rq_node *run_for(rq_jinja *run, rq_scope *scope, const rq_node *node, rq_buffer *out) {
    rq_scope *inner = rq_scope_open(run, scope);
    rq_loop *loop = rq_jinja_alloc(run, 1, sizeof *loop);
    loop->items = rq_value_items(run, evaluate(run, scope, node->subject));
    if (node->condition)
        loop->items = items_that_pass(run, inner, node, loop->items);

    bool has_finished_a_pass = false;
    for (size_t i = 0; i < loop->items.count; i++) {
        loop->index = i;
        rq_scope_clear(run, inner); /* what one pass sets is gone by the next */
        rq_scope_set(run, inner, rq_string_of("loop"),
                     (rq_value){.kind = RQ_VALUE_LOOP, .loop = loop});
        assign(run, inner, node->target, loop->items.items[i]);
        const rq_node *jump = run_body(run, inner, node->body, out);
        if (jump && jump->kind == RQ_NODE_BREAK)
            break;
        has_finished_a_pass |= !jump;
    }
    if (has_finished_a_pass || !node->otherwise)
        return NULL;
    return run_body(run, rq_scope_open(run, scope), node->otherwise, out);
}

static const rq_node *run_with(rq_jinja *run, rq_scope *scope, const rq_node *node,
                               rq_buffer *out) {
    rq_scope *inner = rq_scope_open(run, scope);
    for (const rq_node *item = node->items; item; item = item->next)
        assign(run, inner, item->target, evaluate(run, scope, item->subject));
    return run_body(run, inner, node->body, out);
}

static const rq_node *run_statement(rq_jinja *run, rq_scope *scope, const rq_node *node,
                                    rq_buffer *out) {
    switch (node->kind) {
    case RQ_NODE_PRINT:
        rq_buffer_write(run, out, rq_value_print(run, evaluate(run, scope, node->subject)).string);
        return NULL;
    case RQ_NODE_SET:
        assign(run, scope, node->target, evaluate(run, scope, node->subject));
        return NULL;
    case RQ_NODE_IF:
        return run_if(run, scope, node, out);
    case RQ_NODE_FOR:
        return run_for(run, scope, node, out);
    case RQ_NODE_WITH:
        return run_with(run, scope, node, out);
    default:
        return node;
    }
}

static const rq_node *run_body(rq_jinja *run, rq_scope *scope, const rq_node *body,
                               rq_buffer *out) {
    const rq_node *jump = NULL;
    rq_jinja_enter(run);
    for (; body && !jump; body = body->next)
        jump = run_statement(run, scope, body, out);
    rq_jinja_leave(run);
    return jump;
}

rq_value rq_jinja_run_block(rq_jinja *run, rq_scope *outer, const rq_node *body) {
    rq_buffer out = {0};
    run_body(run, rq_scope_open(run, outer), body, &out);
    return rq_buffer_value(out);
}
