#include "text/chat/jinja/lexer.h"

#include <string.h>

#include "base/text.h"
#include "text/tokenizer/unicode.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

typedef struct lexer {
    const char *start, *at, *end;
    size_t line;
    rq_lexeme *lexemes;
    size_t count;
    rq_arena *arena;
    rq_error *error;
} lexer;

bool rq_is_python_space(int32_t character) {
    return rq_is_space(character) || (character >= 0x1C && character <= 0x1F);
}

static rq_string between(const char *start, const char *end) {
    return (rq_string){start, (size_t)(end - start)};
}

static void move_to(lexer *in, const char *position) {
    for (; in->at < position; in->at++)
        in->line += *in->at == '\n';
}

static void skip_spaces(lexer *in) {
    move_to(in, rq_strip_start(between(in->at, in->end), rq_is_python_space).data);
}

/* Returns the lexeme's own copy of the text. */
static char *emit(lexer *in, rq_lexeme_kind kind, rq_string text) {
    char *copy = rq_arena_alloc(in->arena, text.size + 1, 1, in->error);
    in->lexemes = rq_arena_grow(in->arena, in->lexemes, in->count, sizeof(rq_lexeme), in->error);
    if (!copy || !in->lexemes)
        return NULL;
    in->lexemes[in->count++] = (rq_lexeme){kind, memcpy(copy, text.data, text.size), in->line};
    return copy;
}

static bool take(lexer *in, rq_lexeme_kind kind, size_t size) {
    const bool ok = emit(in, kind, (rq_string){in->at, size});
    move_to(in, in->at + size);
    return ok;
}

static bool take_string(lexer *in) {
    static const char escapes[] = "nrt\\'\"", meanings[] = "\n\r\t\\'\"";
    const char *close = in->at + 1;
    bool is_supported = true;
    for (; close < in->end && *close != *in->at; close++)
        if (*close == '\\' && !strchr(escapes, *++close))
            is_supported = false;
    if (close >= in->end)
        return rq_fail(in->error, "line %zu: a string is not closed", in->line);
    if (!is_supported) /* as a symbol, it is an error only where it is reached */
        return take(in, RQ_LEXEME_SYMBOL, (size_t)(close + 1 - in->at));

    char *out = emit(in, RQ_LEXEME_STRING, between(in->at + 1, close));
    if (!out)
        return false;
    for (const char *at = in->at + 1; at < close; at++)
        *out++ = *(*at == '\\' ? &meanings[strchr(escapes, *++at) - escapes] : at);
    *out = '\0';
    move_to(in, close + 1);
    return true;
}

static bool take_lexeme(lexer *in) {
    if (*in->at == '\'' || *in->at == '"')
        return take_string(in);
    if (strchr(DIGITS, *in->at))
        return take(in, RQ_LEXEME_INTEGER, strspn(in->at, DIGITS));
    if (strchr(LETTERS, *in->at))
        return take(in, RQ_LEXEME_NAME, strspn(in->at, LETTERS DIGITS));
    size_t size = 0;
    rq_next_character(between(in->at, in->end), &size);
    return take(in, RQ_LEXEME_SYMBOL, size + (strchr("=!<>", *in->at) && in->at[1] == '='));
}

static bool is_sign(char character) {
    return character == '-' || character == '+';
}

/* Moves over a delimiter that may have a sign before it, and over the white space that it takes. */
static void close_tag(lexer *in) {
    const char first = *in->at;
    move_to(in, in->at + is_sign(first) + 2);
    if (first == '-')
        skip_spaces(in);
    else if ((first == '%' || first == '#') && *in->at == '\n') /* Jinja's trim_blocks */
        move_to(in, in->at + 1);
}

static bool lex_comment(lexer *in) {
    const char *close = strstr(in->at, "#}");
    if (!close)
        return rq_fail(in->error, "line %zu: a comment is not closed", in->line);
    move_to(in, close - (close > in->at && is_sign(close[-1])));
    close_tag(in);
    return true;
}

static bool lex_code(lexer *in, const char *open, const char *close) {
    const size_t line = in->line;
    if (!emit(in, RQ_LEXEME_SYMBOL, rq_string_of(open)))
        return false;
    long braces = 0; /* those of dictionaries close no tag */
    for (skip_spaces(in); in->at < in->end; skip_spaces(in)) {
        if (braces == 0 && rq_starts_with(in->at + is_sign(*in->at), close)) {
            const bool ok = emit(in, RQ_LEXEME_SYMBOL, rq_string_of(close));
            close_tag(in);
            return ok;
        }
        braces += (*in->at == '{') - (*in->at == '}');
        if (!take_lexeme(in))
            return false;
    }
    return rq_fail(in->error, "line %zu: a tag is not closed", line);
}

static bool is_indentation(int32_t character) {
    return character != '\n' && rq_is_python_space(character);
}

static rq_string text_before(const lexer *in, const char *tag) {
    const rq_string text = between(in->at, tag);
    if (tag == in->end || tag[2] == '+')
        return text;
    if (tag[2] == '-')
        return rq_strip_end(text, rq_is_python_space);
    /* Jinja's lstrip_blocks. */
    const rq_string stripped = rq_strip_end(text, is_indentation);
    const char *indentation = stripped.data + stripped.size;
    const bool starts_line = indentation == in->start || indentation[-1] == '\n';
    return starts_line && tag[1] != '{' ? stripped : text;
}

static bool lex_text_and_tag(lexer *in) {
    const char *tag = in->at;
    while (tag < in->end && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
        tag++;
    if (!emit(in, RQ_LEXEME_TEXT, text_before(in, tag)))
        return false;
    move_to(in, tag);
    if (tag == in->end)
        return true;
    move_to(in, tag + 2 + is_sign(tag[2]));
    if (tag[1] == '#')
        return lex_comment(in);
    return tag[1] == '{' ? lex_code(in, "{{", "}}") : lex_code(in, "{%", "%}");
}

const rq_lexeme *rq_jinja_lex(const char *source, rq_arena *arena, rq_error *error) {
    char *const start = rq_arena_alloc(arena, strlen(source) + 1, 1, error), *end = start;
    if (!start)
        return NULL;
    /* Jinja turns every line ending into \n, and drops one that ends the template. */
    for (; *source; source++)
        if (!rq_starts_with(source, "\r\n"))
            *end++ = (char)(*source == '\r' ? '\n' : *source);
    if (end > start && end[-1] == '\n')
        *--end = '\0';

    lexer in = {.start = start, .at = start, .end = end, .line = 1, .arena = arena, .error = error};
    while (in.at < in.end)
        if (!lex_text_and_tag(&in))
            return NULL;
    return emit(&in, RQ_LEXEME_END, rq_string_of("the end")) ? in.lexemes : NULL;
}
