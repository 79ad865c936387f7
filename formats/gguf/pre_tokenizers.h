/* GGUF names how text is split before BPE, where a tokenizer.json spells it out. */
#pragma once

#include <stdbool.h>

typedef enum rq_gguf_token_type {
    RQ_GGUF_NORMAL = 1,
    RQ_GGUF_UNKNOWN,
    RQ_GGUF_CONTROL,
    RQ_GGUF_USER_DEFINED,
    RQ_GGUF_UNUSED,
    RQ_GGUF_BYTE,
} rq_gguf_token_type;

typedef struct rq_pre_tokenizer {
    const char *names[6]; /* values of tokenizer.ggml.pre; llama.cpp's converter writes the first */
    const char *patterns[6]; /* each splits the pieces of the one before */
    bool nfc, ignore_merges;
    bool adds_bos; /* unless the metadata says */
} rq_pre_tokenizer;

/* NULL for a name that we do not know. */
const rq_pre_tokenizer *rq_find_pre_tokenizer(const char *name);

/* The reverse, from a list that ends with NULL. */
const rq_pre_tokenizer *rq_match_pre_tokenizer(const char *const *patterns, bool ignore_merges);
