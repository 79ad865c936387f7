#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/text.h"

rq_string rq_string_of(const char *text) {
    return (rq_string){text, strlen(text)};
}

rq_string rq_string_slice(rq_string text, size_t start, size_t end) {
    return (rq_string){text.data + start, end - start};
}

bool rq_string_equals(rq_string a, rq_string b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

bool rq_string_starts_with(rq_string text, const char *prefix) {
    const size_t size = strlen(prefix);
    return text.size >= size && memcmp(text.data, prefix, size) == 0;
}

int32_t rq_next_character(rq_string text, size_t *at) {
    int32_t character;
    *at += (size_t)utf8proc_iterate((const uint8_t *)text.data + *at,
                                    (utf8proc_ssize_t)(text.size - *at), &character);
    return character;
}

int32_t rq_previous_character(rq_string text, size_t *at) {
    do
        --*at;
    while ((text.data[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return rq_next_character(text, &start);
}

static bool is_between(int32_t value, int32_t first, int32_t last) {
    return value >= first && value <= last;
}

static bool in_categories(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    return is_between((int32_t)utf8proc_category(character), (int32_t)first, (int32_t)last);
}

bool rq_is_space(int32_t character) {
    return is_between(character, '\t', '\r') || character == 0x85 ||
           in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool rq_is_word(int32_t character) {
    const bool is_joiner = is_between(character, 0x200C, 0x200D);
    const bool is_enclosed_letter =
        is_between(character, 0x24B6, 0x24E9) || is_between(character, 0x1F130, 0x1F149) ||
        is_between(character, 0x1F150, 0x1F169) || is_between(character, 0x1F170, 0x1F189);
    /* LU to NL are the letters, the marks, the digits and the numbers that are letters. */
    return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           utf8proc_category(character) == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter;
}

rq_string rq_strip_start(rq_string text, rq_character_class *is_stripped) {
    size_t start = 0, next = 0;
    while (start < text.size && is_stripped(rq_next_character(text, &next)))
        start = next;
    return rq_string_slice(text, start, text.size);
}

rq_string rq_strip_end(rq_string text, rq_character_class *is_stripped) {
    size_t end = text.size, previous = text.size;
    while (end > 0 && is_stripped(rq_previous_character(text, &previous)))
        end = previous;
    return rq_string_slice(text, 0, end);
}

bool rq_check_utf8(rq_string text, const char *what, rq_error *error) {
    const size_t valid = rq_utf8_valid_prefix(text.data, text.size);
    return valid == text.size || rq_fail(error, "%s is not UTF-8: byte 0x%02X at offset %zu", what,
                                         (uint8_t)text.data[valid], valid);
}

static const utf8proc_option_t NFC = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

typedef struct mark {
    size_t position;
    int32_t character, combining_class;
} mark;

static int32_t combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

static int compare_marks(const void *left, const void *right) {
    const mark *a = left, *b = right;
    if (a->combining_class != b->combining_class)
        return a->combining_class - b->combining_class;
    return (a->position > b->position) - (a->position < b->position);
}

static bool sort_marks(int32_t *characters, size_t count, rq_error *error) {
    mark *marks = calloc(count, sizeof *marks);
    if (!marks)
        return rq_fail_memory(error);
    for (size_t i = 0; i < count; i++)
        marks[i] = (mark){i, characters[i], combining_class(characters[i])};
    qsort(marks, count, sizeof *marks, compare_marks);
    for (size_t i = 0; i < count; i++)
        characters[i] = marks[i].character;
    free(marks);
    return true;
}

/* Overwrites decomposed characters with the UTF-8 of their composition. utf8proc takes U+11A7 for
 * a final consonant, and drops it after a syllable, so each one starts a run of its own. */
static rq_string compose(int32_t *characters, size_t count) {
    uint8_t *const bytes = (uint8_t *)characters;
    size_t size = 0;
    for (size_t start = 0, end = 1; start < count; start = end++) {
        while (end < count && characters[end] != 0x11A7)
            end++;
        int32_t *run = characters + start;
        const ptrdiff_t length = utf8proc_normalize_utf32(run, (ptrdiff_t)(end - start), NFC);
        for (ptrdiff_t i = 0; i < length; i++)
            size += (size_t)utf8proc_encode_char(run[i], bytes + size);
    }
    return (rq_string){(const char *)bytes, size};
}

static bool is_ascii(int32_t character) {
    return character < 0x80;
}

/* utf8proc_map does all this in one call, but sorts a run of marks in quadratic time. */
bool rq_normalize_nfc(rq_string *text, rq_arena *arena, rq_error *error) {
    if (rq_strip_start(*text, is_ascii).size == 0)
        return true;
    /* Two bytes decompose into three characters at most. */
    const size_t capacity = 2 * text->size;
    int32_t *characters = rq_arena_buffer(arena, capacity, sizeof *characters, error);
    if (!characters)
        return false;

    size_t count = 0;
    for (size_t at = 0; at < text->size;)
        count += (size_t)utf8proc_decompose_char(rq_next_character(*text, &at), characters + count,
                                                 (utf8proc_ssize_t)(capacity - count), NFC, NULL);

    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(characters[end]))
            end++;
        if (end - start > 1 && !sort_marks(characters + start, end - start, error))
            return false;
    }
    *text = compose(characters, count);
    return true;
}
