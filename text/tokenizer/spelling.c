#include "text/tokenizer/spelling.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

/* Printable Latin-1 spells itself. The other bytes take the characters from U+0100 on, in order. */
static int32_t character_of(uint8_t byte) {
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

/* -1 for a character that spells no byte. */
static int32_t byte_of(int32_t character) {
    if (character < 0x100)
        return character_of((uint8_t)character) == character ? character : -1;
    if (character < 0x121)
        return character - 0x100;
    if (character < 0x143)
        return character - 0x121 + 0x7F;
    return character == 0x143 ? 0xAD : -1;
}

rq_string rq_spell(rq_string bytes, char *buffer) {
    char *end = buffer;
    for (size_t i = 0; i < bytes.size; i++)
        end += utf8proc_encode_char(character_of((uint8_t)bytes.data[i]), (uint8_t *)end);
    return (rq_string){buffer, (size_t)(end - buffer)};
}

/* A spelling with any other character stands for itself. */
static rq_string unspell_byte_level(rq_string spelling, char *buffer) {
    size_t size = 0;
    for (size_t at = 0; at < spelling.size;) {
        const int32_t byte = byte_of(rq_next_character(spelling, &at));
        if (byte < 0)
            return spelling;
        buffer[size++] = (char)byte;
    }
    return (rq_string){buffer, size};
}

int rq_named_byte(rq_string spelling) {
    const char *text = spelling.data;
    const bool names_one = spelling.size == 6 && rq_string_starts_with(spelling, "<0x") &&
                           isxdigit((uint8_t)text[3]) && isxdigit((uint8_t)text[4]) &&
                           text[5] == '>';
    return names_one ? (int)strtol(text + 3, NULL, 16) : -1;
}

static rq_string unspell_piece(rq_string spelling, char *buffer) {
    const int byte = rq_named_byte(spelling);
    if (byte >= 0) {
        *buffer = (char)byte;
        return (rq_string){buffer, 1};
    }
    size_t size = 0;
    for (size_t at = 0; at < spelling.size; size++) {
        if (rq_string_starts_with(rq_string_slice(spelling, at, spelling.size), RQ_SPACE_MARK)) {
            rq_next_character(spelling, &at);
            buffer[size] = ' ';
        } else {
            buffer[size] = spelling.data[at++];
        }
    }
    return (rq_string){buffer, size};
}

rq_string rq_unspell(rq_alphabet alphabet, rq_string spelling, char *buffer) {
    return alphabet == RQ_BYTE_LEVEL ? unspell_byte_level(spelling, buffer)
                                     : unspell_piece(spelling, buffer);
}
