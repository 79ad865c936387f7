/* Cuts a template into lexemes, and drops the white space that tags ask to have dropped. */
#pragma once

#include "text/tokenizer/unicode.h"

typedef enum rq_lexeme_kind {
    RQ_LEXEME_END,
    RQ_LEXEME_TEXT, /* outside tags */
    RQ_LEXEME_NAME,
    RQ_LEXEME_STRING, /* with its escapes undone */
    RQ_LEXEME_NUMBER,
    RQ_LEXEME_SYMBOL, /* an operator, a tag's delimiter, or anything else */
} rq_lexeme_kind;

typedef struct rq_lexeme {
    rq_lexeme_kind kind;
    const char *text; /* with a zero after its `size` bytes */
    size_t size, line;
} rq_lexeme;

/* An array that ends with RQ_LEXEME_END twice, so that a parser can always look one ahead. `source`
 * is valid UTF-8. */
const rq_lexeme *rq_jinja_lex(const char *source, rq_arena *arena, rq_error *error);

/* White space as Python's str.strip sees it, and a text without it at either end. */
bool rq_is_python_space(int32_t character);
rq_string rq_python_strip(rq_string text);
