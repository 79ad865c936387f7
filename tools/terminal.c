#include "tools/terminal.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/text.h"

enum { MAX_CHARACTER_BYTES = 4 };

static size_t write_escaped(FILE *stream, const char *text, size_t size, bool layout, bool last) {
    size_t done = 0;
    while (done < size) {
        const uint8_t *next = (const uint8_t *)text + done;
        int32_t character;
        const ssize_t bytes = utf8proc_iterate(next, (ssize_t)(size - done), &character);
        if (bytes < 0 && !last && size - done < MAX_CHARACTER_BYTES)
            break;
        if (bytes > 0 && (utf8proc_category(character) != UTF8PROC_CATEGORY_CC ||
                          (layout && (character == '\n' || character == '\t')))) {
            fwrite(next, 1, (size_t)bytes, stream);
            done += (size_t)bytes;
        } else {
            fprintf(stream, "\\x%02x", *next);
            done++;
        }
    }
    return done;
}

void cli_line(FILE *stream, const char *format, ...) {
    char line[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    write_escaped(stream, line, strlen(line), false, true);
    fputc('\n', stream);
}

void cli_put_argument(FILE *out, const char *word) {
    const bool is_bare = *word && !strpbrk(word, " \t\n!\"#$&'()*;<>?[\\]^`{|}~");
    fputs(is_bare ? " " : " '", out);
    for (; *word; word++)
        fprintf(out, *word == '\'' ? "%c\\''" : "%c", *word);
    fputs(is_bare ? "" : "'", out);
}

size_t cli_text(const char *text, size_t size, bool last) {
    const size_t done = write_escaped(stdout, text, size, true, last);
    fflush(stdout);
    return done;
}

void cli_meter_clear(cli_meter *meter) {
    if (meter->drawn)
        fputs("\r\033[K", stderr);
    fflush(stderr);
    meter->drawn = false;
}

/* ", 12:05 left", or nothing while that is not known. */
static rq_label time_left_label(double seconds) {
    rq_label label = {""};
    const long left = isnan(seconds) ? -1 : lround(seconds);
    if (left >= 3600)
        sprintf(label.text, ", %ld:%02ld:%02ld left", left / 3600, left / 60 % 60, left % 60);
    else if (left >= 0)
        sprintf(label.text, ", %ld:%02ld left", left / 60, left % 60);
    return label;
}

static void show_progress(void *context, const char *stage, uint64_t done, uint64_t total) {
    cli_meter *meter = context;
    const double now = rq_now();
    if (!done) {
        meter->started = meter->shown = now;
        meter->pace = (rq_pace){0};
    }
    if (done >= total)
        cli_meter_clear(meter);
    if (!done || done >= total)
        return;
    const double left = rq_pace_seconds_left(&meter->pace, now, done, total);
    if (now - meter->shown < 0.1)
        return;
    /* A log gets a line each time the job's age grows by half. */
    const bool terminal = isatty(STDERR_FILENO);
    if (!terminal && now - meter->shown < 1 + (meter->shown - meter->started) / 2)
        return;

    const double rate = (double)done / (now - meter->started);
    fprintf(stderr, "%s%s: %.0f%% of %s, %s/s%s%s", terminal ? "\r\033[K" : "", stage,
            100 * (double)done / (double)total, rq_size_label(total).text,
            rq_size_label((uint64_t)rate).text, time_left_label(left).text, terminal ? "" : "\n");
    fflush(stderr);
    meter->shown = now;
    meter->drawn = terminal;
}

static void show_warning(void *context, const char *message) {
    cli_meter *meter = context;
    cli_meter_clear(meter);
    cli_line(stderr, "%s: warning: %s", meter->tool, message);
    rq_warnings_add(&meter->warnings, message);
}

static void show_note(void *meter, const char *message) {
    cli_meter_clear(meter);
    cli_line(stderr, "%s", message);
}

rq_observer cli_observer(cli_meter *meter) {
    return (rq_observer){.progress = meter->quiet ? NULL : show_progress,
                         .warning = show_warning,
                         .note = meter->quiet ? NULL : show_note,
                         .context = meter};
}
