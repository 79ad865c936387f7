#include "text/chat/jinja/lexer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/arith.h"
#include "base/text.h"
#include "text/chat/jinja/value.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

typedef struct lexer {
    rq_jinja *run; /* whose line is that of `at` */
    const char *start, *at, *end;
    rq_lexeme *lexemes;
    size_t count;
} lexer;

bool rq_is_python_space(int32_t character) {
    return rq_is_space(character) || (character >= 0x1C && character <= 0x1F);
}

rq_string rq_python_strip(rq_string text) {
    return rq_strip_end(rq_strip_start(text, rq_is_python_space), rq_is_python_space);
}

static rq_string between(const char *start, const char *end) {
    return (rq_string){start, (size_t)(end - start)};
}

static void move_to(lexer *in, const char *position) {
    for (; in->at < position; in->at++)
        in->run->line += *in->at == '\n';
}

static const char *past_spaces(const lexer *in, const char *position) {
    return rq_strip_start(between(position, in->end), rq_is_python_space).data;
}

static void emit(lexer *in, rq_lexeme_kind kind, rq_string text) {
    rq_jinja *run = in->run;
    in->lexemes = rq_arena_grow(&run->arena, in->lexemes, in->count, sizeof(rq_lexeme), run->error);
    if (!in->lexemes)
        longjmp(run->failure, 1);
    in->lexemes[in->count++] = (rq_lexeme){kind, rq_terminated(run, text), text.size, run->line};
}

static void take(lexer *in, rq_lexeme_kind kind, size_t size) {
    emit(in, kind, (rq_string){in->at, size});
    move_to(in, in->at + size);
}

/* Reads from `least` to `most` digits of a character's number. */
static int32_t read_code(lexer *in, int base, size_t least, size_t most) {
    char digits[9] = "";
    const size_t size =
        strspn(strncpy(digits, in->at, most), base == 8 ? "01234567" : DIGITS "abcdefABCDEF");
    digits[size] = '\0';
    const long code = strtol(digits, NULL, base);
    if (size < least || code > 0x10FFFF || !utf8proc_codepoint_valid((int32_t)code))
        rq_jinja_fail(in->run, "an escape in a string names no character");
    in->at += size;
    return (int32_t)code;
}

/* From after the backslash. As in Python, one that starts no escape stays. */
static void read_escape(lexer *in, rq_buffer *out) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"",
                      sized[] = "xuU";
    const char letter = *in->at;
    if (strchr(letters, letter)) {
        rq_buffer_put_character(in->run, out, meanings[strchr(letters, *in->at++) - letters]);
    } else if (strchr(sized, letter)) {
        const size_t size = (size_t)2 << (strchr(sized, *in->at++) - sized);
        rq_buffer_put_character(in->run, out, read_code(in, 16, size, size));
    } else if (letter >= '0' && letter <= '7') {
        rq_buffer_put_character(in->run, out, read_code(in, 8, 1, 3));
    } else if (letter == '\n') {
        move_to(in, in->at + 1);
    } else {
        rq_buffer_put(in->run, out, "\\");
    }
}

static void take_string(lexer *in) {
    const char stops[] = {*in->at++, '\\', '\0'};
    rq_buffer text = {0};
    for (;;) {
        const char *stop = in->at + strcspn(in->at, stops);
        if (stop + (*stop == '\\') >= in->end)
            rq_jinja_fail(in->run, "a string is not closed");
        rq_buffer_write(in->run, &text, between(in->at, stop));
        move_to(in, stop + 1);
        if (*stop != '\\')
            break;
        read_escape(in, &text);
    }
    emit(in, RQ_LEXEME_STRING, rq_buffer_value(text).string);
}

static bool is_sign(char character) {
    return character == '-' || character == '+';
}

/* After a dot it is an index, as in a.0.1. */
static size_t size_of_number(const char *text) {
    size_t size = strspn(text, DIGITS);
    if (text[-1] == '.')
        return size;
    if (text[size] == '.' && strspn(text + size + 1, DIGITS))
        size += 1 + strspn(text + size + 1, DIGITS);
    if (text[size] != 'e' && text[size] != 'E')
        return size;
    const size_t exponent = size + 1 + is_sign(text[size + 1]),
                 digits = strspn(text + exponent, DIGITS);
    return digits ? exponent + digits : size;
}

static size_t size_of_symbol(const lexer *in) {
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
    for (size_t i = 0; i < RQ_COUNT(pairs); i++)
        if (rq_starts_with(in->at, pairs[i]))
            return 2;
    size_t size = 0;
    rq_next_character(between(in->at, in->end), &size);
    return size;
}

static void take_lexeme(lexer *in) {
    if (*in->at == '\'' || *in->at == '"')
        take_string(in);
    else if (strchr(DIGITS, *in->at))
        take(in, RQ_LEXEME_NUMBER, size_of_number(in->at));
    else if (strchr(LETTERS, *in->at))
        take(in, RQ_LEXEME_NAME, strspn(in->at, LETTERS DIGITS));
    else
        take(in, RQ_LEXEME_SYMBOL, size_of_symbol(in));
}

/* Moves over a delimiter that may have a sign before it, and over the white space that it takes. */
static void close_tag(lexer *in) {
    const char first = *in->at;
    move_to(in, in->at + is_sign(first) + 2);
    if (first == '-')
        move_to(in, past_spaces(in, in->at));
    else if ((first == '%' || first == '#') && *in->at == '\n') /* Jinja's trim_blocks */
        move_to(in, in->at + 1);
}

static void lex_comment(lexer *in) {
    const char *close = strstr(in->at, "#}");
    if (!close)
        rq_jinja_fail(in->run, "a comment is not closed");
    move_to(in, close - (close > in->at && is_sign(close[-1])));
    close_tag(in);
}

static void lex_code(lexer *in, const char *open, const char *close) {
    const size_t line = in->run->line;
    emit(in, RQ_LEXEME_SYMBOL, rq_string_of(open));
    long braces = 0; /* those of dictionaries close no tag */
    while (move_to(in, past_spaces(in, in->at)), in->at < in->end) {
        if (braces == 0 && rq_starts_with(in->at + is_sign(*in->at), close)) {
            emit(in, RQ_LEXEME_SYMBOL, rq_string_of(close));
            close_tag(in);
            return;
        }
        braces += (*in->at == '{') - (*in->at == '}');
        take_lexeme(in);
    }
    in->run->line = line;
    rq_jinja_fail(in->run, "a tag is not closed");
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

static void take_text(lexer *in, const char *tag) {
    const rq_string text = text_before(in, tag);
    if (text.size)
        emit(in, RQ_LEXEME_TEXT, text);
    move_to(in, tag);
}

/* The closing delimiter, with its sign, of a statement that is only this word. Otherwise NULL. */
static const char *end_of_bare(const lexer *in, const char *tag, const char *word) {
    if (!rq_starts_with(tag, "{%"))
        return NULL;
    const char *at = past_spaces(in, tag + 2 + is_sign(tag[2]));
    if (!rq_starts_with(at, word))
        return NULL;
    at = past_spaces(in, at + strlen(word));
    return rq_starts_with(at + is_sign(*at), "%}") ? at : NULL;
}

/* From the delimiter that closes {% raw %}, which keeps the newline after it. */
static void lex_raw(lexer *in, const char *close) {
    move_to(in, *close == '-' ? past_spaces(in, close + 3) : close + is_sign(*close) + 2);
    const char *tag = in->at;
    while (!(close = end_of_bare(in, tag, "endraw")))
        if (tag++ == in->end)
            rq_jinja_fail(in->run, "expected {%% endraw %%}");
    take_text(in, tag);
    move_to(in, close);
    close_tag(in);
}

static void lex_tag(lexer *in) {
    const char *tag = in->at, *raw = end_of_bare(in, tag, "raw");
    move_to(in, tag + 2 + is_sign(tag[2]));
    if (raw)
        lex_raw(in, raw);
    else if (tag[1] == '#')
        lex_comment(in);
    else
        lex_code(in, tag[1] == '{' ? "{{" : "{%", tag[1] == '{' ? "}}" : "%}");
}

static const rq_lexeme *lex(rq_jinja *run, const char *source) {
    char *const start = rq_jinja_alloc(run, strlen(source) + 1, 1), *end = start;
    /* Jinja turns every line ending into \n, and drops one that ends the template. */
    for (; *source; source++)
        if (!rq_starts_with(source, "\r\n"))
            *end++ = (char)(*source == '\r' ? '\n' : *source);
    if (end > start && end[-1] == '\n')
        *--end = '\0';

    lexer in = {run, start, start, end, NULL, 0};
    while (in.at < end) {
        const char *tag = in.at;
        while (tag < end && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
            tag++;
        take_text(&in, tag);
        if (tag < end)
            lex_tag(&in);
    }
    emit(&in, RQ_LEXEME_END, rq_string_of("the end"));
    emit(&in, RQ_LEXEME_END, rq_string_of("the end"));
    return in.lexemes;
}

static const rq_lexeme *try_to_lex(rq_jinja *run, const char *source) {
    if (setjmp(run->failure))
        return NULL;
    return lex(run, source);
}

/* Its time and memory go with the size of the source, so they need no other bound. */
const rq_lexeme *rq_jinja_lex(const char *source, rq_arena *arena, rq_error *error) {
    rq_jinja run = {*arena, UINT64_MAX, UINT64_MAX, .line = 1, .error = error};
    const rq_lexeme *lexemes = try_to_lex(&run, source);
    *arena = run.arena;
    return lexemes;
}
