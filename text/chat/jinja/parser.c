#include "text/chat/jinja/parser.h"

#include <string.h>

enum { MAX_NAME = 256 }; /* so that looking one up is a step of work */

rq_node *rq_parser_node(rq_parser *in, rq_node node) {
    node.line = in->run->line;
    return memcpy(rq_jinja_alloc(in->run, 1, sizeof node), &node, sizeof node);
}

bool rq_lexeme_is(const rq_lexeme *lexeme, const char *word) {
    const bool is_word = lexeme->kind == RQ_LEXEME_NAME || lexeme->kind == RQ_LEXEME_SYMBOL;
    return is_word && strcmp(lexeme->text, word) == 0;
}

void rq_parser_advance(rq_parser *in) {
    in->run->line = in->next->line;
    in->next += in->next->kind != RQ_LEXEME_END;
}

bool rq_parser_accept(rq_parser *in, const char *word) {
    const bool found = rq_lexeme_is(in->next, word);
    if (found)
        rq_parser_advance(in);
    return found;
}

void rq_parser_expect(rq_parser *in, const char *word) {
    if (!rq_parser_accept(in, word))
        rq_jinja_fail(in->run, "expected \"%s\", not \"%s\"", word, in->next->text);
}

void rq_parser_unexpected(rq_parser *in) {
    in->run->line = in->next->line;
    rq_jinja_fail(in->run, "\"%s\" is not supported here", in->next->text);
}

const char *rq_parser_name(rq_parser *in) {
    const rq_lexeme *name = in->next;
    if (name->kind != RQ_LEXEME_NAME)
        rq_parser_unexpected(in);
    rq_parser_advance(in);
    if (name->size > MAX_NAME)
        rq_jinja_fail(in->run, "a name is longer than %d bytes", MAX_NAME);
    return name->text;
}

static bool has_item(rq_parser *in, bool is_first, const char *close) {
    if (!is_first && !rq_lexeme_is(in->next, close))
        rq_parser_expect(in, ",");
    return !rq_parser_accept(in, close);
}

rq_node *rq_parse_items(rq_parser *in, rq_node *(*parse_item)(rq_parser *in), const char *close) {
    rq_node *first = NULL;
    for (rq_node **end = &first; has_item(in, !first, close);)
        for (*end = parse_item(in); *end;)
            end = &(*end)->next;
    return first;
}

bool rq_parser_mention(rq_parser *in, const char *name) {
    if (in->is_in_scope || rq_scope_find(in->run, in->known, rq_string_of(name)))
        return false;
    rq_scope_set(in->run, in->known, rq_string_of(name), RQ_NONE);
    return true;
}
