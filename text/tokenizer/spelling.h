/* The two ways in which a vocabulary writes bytes as text. */
#pragma once

#include "text/tokenizer/normalizer.h"

typedef enum rq_alphabet {
    RQ_BYTE_LEVEL,    /* each byte is one printable character */
    RQ_SENTENCEPIECE, /* text is itself, but for a space; a lone byte is as in <0x0A> */
} rq_alphabet;

/* In the byte-level alphabet. `buffer` takes up to twice the bytes. */
rq_string rq_spell(rq_string bytes, char *buffer);

/* `buffer` takes up to as many bytes as the spelling has. */
rq_string rq_unspell(rq_alphabet alphabet, rq_string spelling, char *buffer);

/* The byte that a spelling such as <0x0A> names, or -1. */
int rq_named_byte(rq_string spelling);
