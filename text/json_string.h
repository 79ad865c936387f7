/* The text of a JSON string. rq_json_parse keeps "\u0000" as two other bytes, since cJSON's strings
 * end at a zero. */
#pragma once

#include <string.h>

#include "text/tokenizer/unicode.h"

#define RQ_JSON_ZERO "\xC0\x80"

/* In place. */
static inline rq_string rq_json_restore_zeros(char *text) {
    char *end = text;
    for (const char *at = text; *at; end++) {
        const bool is_zero = at[0] == RQ_JSON_ZERO[0] && at[1] == RQ_JSON_ZERO[1];
        *end = (char)(is_zero ? 0 : *at);
        at += is_zero ? strlen(RQ_JSON_ZERO) : 1;
    }
    return (rq_string){text, (size_t)(end - text)};
}
