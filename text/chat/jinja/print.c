#include "text/chat/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "text/chat/jinja/builtins.h"
#include "text/tokenizer/added.h"

/* The fewest digits that read back as the number, which is finite. */
static void write_float(rq_jinja *run, rq_buffer *out, double number) {
    char text[32];
    int decimals = -1;
    do {
        rq_jinja_charge(run, 16 * RQ_WORK_OF_A_STEP);
        snprintf(text, sizeof text, "%.*e", ++decimals, number);
    } while (decimals < 16 && strtod(text, NULL) != number);
    const int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        rq_buffer_put(run, out, text);
    else
        rq_buffer_printf(run, out, "%.*f", decimals > exponent ? decimals - exponent : 1, number);
}

/* `words` are those for none, false, true, NaN, infinity and its negative. */
static void write_scalar(rq_jinja *run, rq_buffer *out, rq_value value, const char *const *words) {
    if (value.kind == RQ_VALUE_NONE || value.kind == RQ_VALUE_BOOLEAN)
        rq_buffer_put(run, out, words[value.kind == RQ_VALUE_NONE ? 0 : 1 + value.integer]);
    else if (value.kind == RQ_VALUE_INTEGER)
        rq_buffer_printf(run, out, "%" PRId64, value.integer);
    else if (value.digits)
        rq_buffer_put(run, out, value.digits);
    else if (isfinite(value.real))
        write_float(run, out, value.real);
    else
        rq_buffer_put(run, out, words[isnan(value.real) ? 3 : 4 + (value.real < 0)]);
}

static bool is_printable(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void write_python_character(rq_jinja *run, rq_buffer *out, int32_t character) {
    if (is_printable(character))
        rq_buffer_put_character(run, out, character);
    else if (character < 0x100)
        rq_buffer_printf(run, out, "\\x%02x", character);
    else
        rq_buffer_printf(run, out, character < 0x10000 ? "\\u%04x" : "\\U%08x", character);
}

static void write_json_character(rq_jinja *run, rq_buffer *out, int32_t character, bool is_ascii) {
    if (character == '\b' || character == '\f')
        rq_buffer_put(run, out, character == '\b' ? "\\b" : "\\f");
    else if (character >= ' ' && (character < 0x7F || !is_ascii))
        rq_buffer_put_character(run, out, character);
    else if (character < 0x10000)
        rq_buffer_printf(run, out, "\\u%04x", character);
    else
        rq_buffer_printf(run, out, "\\u%04x\\u%04x", 0xD7C0 + (character >> 10),
                         0xDC00 + (character & 0x3FF));
}

/* As JSON, or with no style as Python. The mark that keeps a control token as text is no part of
 * the string, and has to reach the tokenizer as it is. */
static void write_quoted(rq_jinja *run, rq_buffer *out, rq_string text,
                         const rq_json_style *style) {
    const bool is_double =
        style || (memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size));
    const char quote = is_double ? '"' : '\'';
    const char special[] = {'\n', '\r', '\t', '\\', quote, 0},
               letters[] = {'n', 'r', 't', '\\', quote};
    rq_buffer_put_character(run, out, quote);
    for (size_t at = 0; at < text.size;) {
        if (rq_string_starts_with(rq_string_slice(text, at, text.size), RQ_TEXT_MARK)) {
            rq_buffer_put(run, out, RQ_TEXT_MARK);
            at += strlen(RQ_TEXT_MARK);
            continue;
        }
        const size_t start = out->size;
        const int32_t character = rq_next_character(text, &at);
        const char *found = character && character < 0x80 ? strchr(special, character) : NULL;
        if (found)
            rq_buffer_write(run, out, (rq_string){(char[]){'\\', letters[found - special]}, 2});
        else if (style)
            write_json_character(run, out, character, style->is_ascii);
        else
            write_python_character(run, out, character);
        rq_buffer_derive(run, out, start, text.data + at - 1);
    }
    rq_buffer_put_character(run, out, quote);
}

static void write_python_string(rq_jinja *run, rq_buffer *out, rq_value value) {
    rq_buffer_put(run, out, value.is_markup ? "Markup(" : "");
    write_quoted(run, out, value.string, NULL);
    rq_buffer_put(run, out, value.is_markup ? ")" : "");
}

static void write_python_items(rq_jinja *run, rq_buffer *out, rq_value value) {
    const char *brackets = value.kind == RQ_VALUE_LIST    ? "[]"
                           : value.kind == RQ_VALUE_TUPLE ? "()"
                                                          : "{}";
    rq_buffer_put_character(run, out, brackets[0]);
    for (size_t i = 0; i < value.list.count; i++) {
        rq_buffer_put(run, out, i ? ", " : "");
        if (value.keys) {
            rq_write_repr(run, out, value.keys[i]);
            rq_buffer_put(run, out, ": ");
        }
        rq_write_repr(run, out, value.list.items[i]);
    }
    rq_buffer_put(run, out, value.kind == RQ_VALUE_TUPLE && value.list.count == 1 ? "," : "");
    rq_buffer_put_character(run, out, brackets[1]);
}

#define SCALARS (RQ_KIND(NONE) | RQ_NUMBERS)
#define CONTAINERS (RQ_KIND(LIST) | RQ_KIND(TUPLE) | RQ_KIND(DICTIONARY))

void rq_write_repr(rq_jinja *run, rq_buffer *out, rq_value value) {
    static const char *const words[] = {"None", "False", "True", "nan", "inf", "-inf"};
    rq_jinja_enter(run);
    if (value.kind == RQ_VALUE_UNDEFINED)
        rq_buffer_put(run, out, "Undefined");
    else if (value.kind == RQ_VALUE_STRING)
        write_python_string(run, out, value);
    else if (rq_value_is(value, SCALARS))
        write_scalar(run, out, value, words);
    else if (rq_value_is(value, CONTAINERS))
        write_python_items(run, out, value);
    else
        rq_jinja_fail(run, "printing %s is not supported", rq_value_description(value));
    rq_jinja_leave(run);
}

rq_value rq_value_print(rq_jinja *run, rq_value value) {
    if (value.kind == RQ_VALUE_STRING)
        return value;
    rq_buffer text = {0};
    if (value.kind != RQ_VALUE_UNDEFINED)
        rq_write_repr(run, &text, value);
    return rq_buffer_value(text);
}

rq_value rq_value_escape(rq_jinja *run, rq_value value) {
    static const char special[] = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.is_markup)
        return value;
    const rq_string text = rq_value_print(run, value).string;
    rq_buffer out = {0};
    for (size_t i = 0; i < text.size; i++) {
        const char *found = text.data[i] ? strchr(special, text.data[i]) : NULL;
        const size_t start = out.size;
        rq_buffer_write(run, &out,
                        found ? rq_string_of(entities[found - special])
                              : rq_string_slice(text, i, i + 1));
        rq_buffer_derive(run, &out, start, text.data + i);
    }
    rq_value markup = rq_buffer_value(out);
    markup.is_markup = true;
    return markup;
}

typedef struct json_writer {
    rq_jinja *run;
    rq_buffer *out;
    const rq_json_style *style;
    int64_t depth;
} json_writer;

static void write_json(json_writer *self, rq_value value);

static void start_line(json_writer *self) {
    if (!self->style->indent.data)
        return;
    rq_buffer_put(self->run, self->out, "\n");
    rq_buffer_repeat(self->run, self->out, self->style->indent, self->depth);
}

static void write_json_pair(json_writer *self, rq_value key, rq_value value) {
    rq_value_expect(self->run, key, SCALARS | RQ_KIND(STRING), "a key in JSON");
    const char *quote = key.kind == RQ_VALUE_STRING ? "" : "\"";
    rq_buffer_put(self->run, self->out, quote);
    write_json(self, key);
    rq_buffer_put(self->run, self->out, quote);
    rq_buffer_write(self->run, self->out, self->style->key_separator);
    write_json(self, value);
}

static void write_json_items(json_writer *self, rq_value value) {
    rq_jinja *run = self->run;
    const bool is_object = value.kind == RQ_VALUE_DICTIONARY;
    rq_list items = is_object ? rq_dictionary_pairs(run, value) : value.list;
    if (is_object && self->style->sorts_keys)
        items = rq_list_sorted(run, items, value.keys, false);
    rq_buffer_put(run, self->out, is_object ? "{" : "[");
    self->depth++;
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            rq_buffer_write(run, self->out, self->style->item_separator);
        start_line(self);
        if (is_object)
            write_json_pair(self, items.items[i].list.items[0], items.items[i].list.items[1]);
        else
            write_json(self, items.items[i]);
    }
    self->depth--;
    if (items.count)
        start_line(self);
    rq_buffer_put(run, self->out, is_object ? "}" : "]");
}

static void write_json(json_writer *self, rq_value value) {
    static const char *const words[] = {"null", "false", "true", "NaN", "Infinity", "-Infinity"};
    rq_value_expect(self->run, value, SCALARS | RQ_KIND(STRING) | CONTAINERS, "tojson");
    rq_jinja_enter(self->run);
    if (value.kind == RQ_VALUE_STRING)
        write_quoted(self->run, self->out, value.string, self->style);
    else if (rq_value_is(value, SCALARS))
        write_scalar(self->run, self->out, value, words);
    else
        write_json_items(self, value);
    rq_jinja_leave(self->run);
}

void rq_write_json(rq_jinja *run, rq_buffer *out, rq_value value, const rq_json_style *style) {
    write_json(&(json_writer){run, out, style, 0}, value);
}
