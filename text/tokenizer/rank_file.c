#include "text/tokenizer/rank_file.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define BLANKS " \t\r"

static const char BASE64[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

typedef struct line {
    rq_string digits; /* of base64, without the padding */
    unsigned long rank;
    const char *end;
} line;

static const char *start_of(const rq_side_file *file) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    return file->data + (rq_starts_with(file->data, byte_order_mark) ? strlen(byte_order_mark) : 0);
}

static bool parse_line(const char *at, line *parsed) {
    parsed->digits = (rq_string){at, strspn(at, BASE64)};
    at += parsed->digits.size;
    const size_t padding = strspn(at, "="), gap = strspn(at + padding, BLANKS);
    at += padding + gap;
    const size_t figures = strspn(at, "0123456789");
    parsed->rank = strtoul(at, NULL, 10);
    parsed->end = at + figures + strspn(at + figures, BLANKS);
    return parsed->digits.size && padding < 3 && (parsed->digits.size + padding) % 4 == 0 && gap &&
           figures && (!*parsed->end || *parsed->end == '\n');
}

bool rq_is_rank_file(const rq_side_file *file) {
    const char *start = start_of(file);
    return parse_line(start + strspn(start, BLANKS "\n"), &(line){0});
}

static rq_string decode(rq_string digits, char *buffer) {
    size_t size = 0;
    unsigned bits = 0, held = 0;
    for (size_t i = 0; i < digits.size; i++) {
        bits = (bits & 0xFF) << 6 | (unsigned)(strchr(BASE64, digits.data[i]) - BASE64);
        held += 6;
        if (held >= 8) {
            held -= 8;
            buffer[size++] = (char)(bits >> held);
        }
    }
    return (rq_string){buffer, size};
}

static bool read_line(const char *at, line *parsed, rq_rank_sink *sink, void *context,
                      rq_error *error) {
    char bytes[RQ_MAX_RANKED_BYTES];
    if (!parse_line(at, parsed))
        return rq_fail(error, "it is cut short, or is not a token in base64 and its rank");
    if (parsed->digits.size * 3 / 4 > sizeof bytes)
        return rq_fail(error, "a token may have at most %zu bytes", sizeof bytes);
    if (parsed->rank >= RQ_MAX_JSON_ITEMS)
        return rq_fail(error, "a rank must be below %d", RQ_MAX_JSON_ITEMS);
    return sink(context, decode(parsed->digits, bytes), (uint32_t)parsed->rank, error);
}

bool rq_read_ranks(const rq_side_file *file, rq_rank_sink *sink, void *context, rq_error *error) {
    size_t number = 1, count = 0;
    for (const char *at = start_of(file); at < file->data + file->size;) {
        if (*at && strchr(BLANKS "\n", *at)) {
            number += *at++ == '\n';
            continue;
        }
        line parsed;
        if (++count > RQ_MAX_JSON_ITEMS)
            return rq_fail(error, "it has more than %d tokens", RQ_MAX_JSON_ITEMS);
        if (!read_line(at, &parsed, sink, context, error))
            return rq_fail_in(error, "line %zu", number);
        at = parsed.end;
    }
    return count || rq_fail(error, "it has no tokens");
}
