#include "text/chat/jinja/parser.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The depth fits the bits of a binding's read_depths. */
enum { MAX_DEPTH = 60, WORK_OF_A_LEXEME = 1024 };

void rq_parser_fail(rq_parser *in, const char *format, ...) {
    if (in->has_failed)
        return;
    char reason[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    rq_fail(in->error, "line %zu: %s", in->next->line, reason);
    in->has_failed = true;
}

void rq_parser_unexpected(rq_parser *in) {
    rq_parser_fail(in, "\"%s\" is not supported here", in->next->text);
}

const char *rq_parser_take(rq_parser *in, rq_lexeme_kind kind) {
    if (!rq_heap_charge(in->heap, in->next->kind == kind ? WORK_OF_A_LEXEME : 0))
        rq_parser_fail(in, RQ_HEAP_EXHAUSTED);
    if (in->has_failed || in->next->kind != kind || kind == RQ_LEXEME_END)
        return NULL;
    return in->next++->text;
}

bool rq_parser_sees(const rq_parser *in, size_t ahead, const char *word) {
    const rq_lexeme *lexeme = in->next;
    for (; ahead && lexeme->kind != RQ_LEXEME_END; ahead--)
        lexeme++;
    const bool is_word = lexeme->kind == RQ_LEXEME_NAME || lexeme->kind == RQ_LEXEME_SYMBOL;
    return !in->has_failed && is_word && strcmp(lexeme->text, word) == 0;
}

bool rq_parser_accept(rq_parser *in, const char *word) {
    return rq_parser_sees(in, 0, word) && rq_parser_take(in, in->next->kind);
}

void rq_parser_expect(rq_parser *in, const char *word) {
    if (!rq_parser_accept(in, word))
        rq_parser_fail(in, "expected \"%s\", not \"%s\"", word, in->next->text);
}

const char *rq_parser_expect_name(rq_parser *in) {
    const char *name = rq_parser_take(in, RQ_LEXEME_NAME);
    if (!name)
        rq_parser_unexpected(in);
    return name ? name : "";
}

bool rq_parser_has_item(rq_parser *in, bool is_first, const char *close) {
    if (!is_first && !rq_parser_sees(in, 0, close))
        rq_parser_expect(in, ",");
    return !rq_parser_accept(in, close) && !in->has_failed;
}

void rq_parser_enter(rq_parser *in) {
    if (++in->depth > MAX_DEPTH)
        rq_parser_fail(in, "it is nested too deeply");
}

void rq_parser_leave(rq_parser *in) {
    in->depth--;
}
