/* Strings, classes of characters, and normalization. All of it expects valid UTF-8. */
#pragma once

#include "base/arena.h"

/* Not terminated, and may hold zeros. */
typedef struct rq_string {
    const char *data;
    size_t size;
} rq_string;

rq_string rq_string_of(const char *text);
rq_string rq_string_slice(rq_string text, size_t start, size_t end);
bool rq_string_equals(rq_string a, rq_string b);
bool rq_string_starts_with(rq_string text, const char *prefix);

/* Each returns the character on one side of `*at`, and moves `*at` over it. */
int32_t rq_next_character(rq_string text, size_t *at);
int32_t rq_previous_character(rq_string text, size_t *at);

typedef bool rq_character_class(int32_t character);

/* Unicode's White_Space property. */
bool rq_is_space(int32_t character);
/* What Unicode recommends for \w. */
bool rq_is_word(int32_t character);

/* Each returns the text without the characters of the class that it starts or ends with. */
rq_string rq_strip_start(rq_string text, rq_character_class *is_stripped);
rq_string rq_strip_end(rq_string text, rq_character_class *is_stripped);

/* Fails with the offset of the first byte that is not UTF-8. `what` names the text. */
bool rq_check_utf8(rq_string text, const char *what, rq_error *error);

/* Points `*text` at its NFC form. */
bool rq_normalize_nfc(rq_string *text, rq_arena *arena, rq_error *error);
