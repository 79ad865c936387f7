/* What the parsers of expressions and of statements share. */
#pragma once

#include "text/chat/jinja/lexer.h"
#include "text/chat/jinja/syntax.h"

typedef struct rq_parser {
    rq_jinja *run;
    const rq_lexeme *next;
    bool is_in_scope, is_in_branch, is_in_loop; /* of any kind, of an `if`, and of a `for` */
    rq_scope *known;                            /* the names that the top level has used so far */
    rq_node *prologue;                          /* statements to run before the template's own */
} rq_parser;

rq_node *rq_parser_node(rq_parser *in, rq_node node);

/* Each looks for a name or a symbol. The last two move over it, and the last fails without it. */
bool rq_lexeme_is(const rq_lexeme *lexeme, const char *word);
bool rq_parser_accept(rq_parser *in, const char *word);
void rq_parser_expect(rq_parser *in, const char *word);
const char *rq_parser_name(rq_parser *in);
void rq_parser_advance(rq_parser *in);
_Noreturn void rq_parser_unexpected(rq_parser *in);

/* Items with commas between them, and perhaps one after the last, up to and over `close`. */
rq_node *rq_parse_items(rq_parser *in, rq_node *(*parse_item)(rq_parser *in), const char *close);

/* Notes a use of a variable. True if it is the first at the top level. */
bool rq_parser_mention(rq_parser *in, const char *name);

rq_node *rq_parse_expression(rq_parser *in);
/* One that leaves an `if` to its statement. */
rq_node *rq_parse_unconditional(rq_parser *in);
/* One item, or a tuple of several with commas between them. */
rq_node *rq_parse_tuple(rq_parser *in, rq_node *(*parse_item)(rq_parser *in));
/* From the filter's name on. */
rq_node *rq_parse_filter(rq_parser *in, rq_node *subject);
