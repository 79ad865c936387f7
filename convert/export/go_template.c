#include "convert/export/go_template.h"

#include <string.h>
#include <time.h>

#include "base/arith.h"

struct writer {
    FILE *out;
    bool is_dated;
};

/* As a string and not as bare text, so that no brace, quote or space in it means anything. */
static void put_string(FILE *out, const char *text, size_t size) {
    if (!size)
        return;
    fputs("{{ \"", out);
    for (const unsigned char *at = (const unsigned char *)text; size--; at++)
        if (*at == '\n')
            fputs("\\n", out);
        else if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            fprintf(out, "\\x%02x", *at);
        else
            fputc(*at, out);
    fputs("\" }}", out);
}

/* Ollama gives the date only as 2006-01-02. */
static void put_date(FILE *out, const char *format) {
    static const char *const months[] = {"January",   "February", "March",    "April",
                                         "May",       "June",     "July",     "August",
                                         "September", "October",  "November", "December"};
    for (; *format; format++) {
        if (*format != '%') {
            put_string(out, format, 1);
        } else if (strchr("Ymd", *++format)) {
            const char *span = *format == 'Y' ? "0 4" : *format == 'm' ? "5 7" : "8 10";
            fprintf(out, "{{ slice currentDate %s }}", span);
        } else {
            for (size_t i = 0; i < RQ_COUNT(months); i++)
                fprintf(out, "{{ %s eq (slice currentDate 5 7) \"%02zu\" }}%.*s",
                        i ? "else if" : "if", i + 1, *format == 'b' ? 3 : 9, months[i]);
            fputs("{{ end }}", out);
        }
    }
}

static void put_text(const struct writer *writer, const char *text) {
    static const char *const formats[] = {"%d %B %Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%d"};
    struct tm today;
    const bool is_dated = writer->is_dated && localtime_r(&(time_t){time(NULL)}, &today);
    for (size_t i = 0; is_dated && i < RQ_COUNT(formats); i++) {
        char date[64];
        const char *at =
            strftime(date, sizeof date, formats[i], &today) ? strstr(text, date) : NULL;
        if (at) {
            put_string(writer->out, text, (size_t)(at - text));
            put_date(writer->out, formats[i]);
            put_text(writer, at + strlen(date));
            return;
        }
    }
    put_string(writer->out, text, strlen(text));
}

/* A line of the template, which adds no space of its own. `text` may be NULL. */
static void put_line(const struct writer *writer, const char *action, const char *text) {
    fprintf(writer->out, "\n{{- %s }}", action);
    if (text)
        put_text(writer, text);
}

static void put_system(const struct writer *writer, const char *condition, const char *before,
                       const rq_chat_form *form) {
    put_line(writer, condition, before);
    fputs("{{ $.System }}", writer->out);
    put_text(writer, form->after_system);
}

void rq_write_go_template(FILE *out, const rq_chat_form *form) {
    const struct writer *writer = &(struct writer){out, form->is_dated};
    fputs("{{- $first := true }}", out);
    put_line(writer, "range $i, $_ := .Messages", NULL);
    put_line(writer, "$last := eq (len (slice $.Messages $i)) 1", NULL);
    put_line(writer, "if ne .Role \"system\"", NULL);

    /* A chat that starts with a reply gets an empty message before it. */
    if (form->before_late_system)
        put_system(writer, "if and $first $last $.System", form->before_system, form);
    else
        put_system(writer, "if and $first $.System", form->before_system, form);
    put_line(writer, "else if $first", form->opening);
    put_line(writer, "else if eq .Role \"assistant\"", NULL);
    if (form->before_late_system)
        put_system(writer, "else if and $last $.System", form->before_late_system, form);
    put_line(writer, "else", form->next);
    put_line(writer, "end", NULL);

    /* A reply that comes last is to be continued. */
    put_line(writer, "if ne .Role \"assistant\"", NULL);
    put_line(writer, ".Content", NULL);
    put_line(writer, "if $last", form->question);
    put_line(writer, "end", NULL);
    put_line(writer, "else if $last", form->question);
    put_line(writer, ".Content", NULL);
    put_line(writer, "else", form->reply);
    put_line(writer, ".Content", NULL);
    put_line(writer, "end", NULL);

    put_line(writer, "$first = false", NULL);
    put_line(writer, "end", NULL);
    put_line(writer, "end", NULL);
}
