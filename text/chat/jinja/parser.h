/* A template that is being run. It is evaluated as it is parsed, so there is no syntax tree. */
#pragma once

#include "text/chat/jinja/lexer.h"
#include "text/chat/jinja/value.h"

typedef struct rq_parser {
    const rq_lexeme *first, *next;
    rq_binding *variables;
    rq_binding *given; /* the variables that it started with */
    rq_binding *top;   /* inside a loop or a macro, those outside them all */
    rq_heap *heap;
    size_t depth, loop_depth; /* a macro counts as a loop */
    bool is_in_macro;
    /* After the first failure no lexeme matches, so every loop ends without a check of its own. */
    bool has_failed;
    rq_error *error;
} rq_parser;

RQ_PRINTF(2) void rq_parser_fail(rq_parser *in, const char *format, ...);
void rq_parser_unexpected(rq_parser *in);

/* Moves over the next lexeme if it is of this kind, and returns its text. Otherwise NULL. */
const char *rq_parser_take(rq_parser *in, rq_lexeme_kind kind);

/* Each looks for a name or a symbol. The last two move over it, and the last fails without it. */
bool rq_parser_sees(const rq_parser *in, size_t ahead, const char *word);
bool rq_parser_accept(rq_parser *in, const char *word);
void rq_parser_expect(rq_parser *in, const char *word);
/* Never NULL. */
const char *rq_parser_expect_name(rq_parser *in);

/* Whether a list that `close` ends has another item. It may have a comma after its last. */
bool rq_parser_has_item(rq_parser *in, bool is_first, const char *close);

/* Around each recursion, to bound the stack. */
void rq_parser_enter(rq_parser *in);
void rq_parser_leave(rq_parser *in);
