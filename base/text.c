#include "base/text.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "base/arith.h"

bool rq_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool rq_ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

bool rq_matches_any(const char *text, const char *const *patterns) {
    for (; *patterns; patterns++)
        if (fnmatch(*patterns, text, 0) == 0)
            return true;
    return false;
}

size_t rq_utf8_valid_prefix(const char *text, size_t size) {
    size_t at = 0;
    while (at < size) {
        int32_t code_point;
        const utf8proc_ssize_t length = utf8proc_iterate(
            (const uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &code_point);
        if (length < 0)
            break;
        at += (size_t)length;
    }
    return at;
}

void rq_utf8_scrub(char *text) {
    const char *end = text + strlen(text);
    while ((text += rq_utf8_valid_prefix(text, (size_t)(end - text))) < end)
        *text = '?';
}

bool rq_text_make_plain(char *text, size_t *size, const char *path, rq_error *error) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    if (memchr(text, 0, *size))
        return rq_fail(
            error, "%s: it holds zero bytes, so it is UTF-16 or no text; save it as UTF-8", path);
    const char *from = text + (rq_starts_with(text, byte_order_mark) ? strlen(byte_order_mark) : 0);
    for (*size = 0; *from; from++)
        if (from[0] != '\r' || from[1] != '\n')
            text[(*size)++] = *from == '\r' ? '\n' : *from;
    text[*size] = 0;
    return true;
}

rq_label rq_size_label(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 999.95 && unit + 1 < RQ_COUNT(units); unit++)
        size /= 1000;
    rq_label label;
    snprintf(label.text, sizeof label.text, "%.*f %s", unit > 0, size, units[unit]);
    return label;
}
