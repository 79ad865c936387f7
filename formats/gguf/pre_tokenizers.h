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
    bool adds_bos;    /* unless the metadata says */
    const char *sign; /* NULL, or a token that tells it from another with the same patterns */
} rq_pre_tokenizer;

/* NULL for a name that we do not know. */
const rq_pre_tokenizer *rq_find_pre_tokenizer(const char *name);

typedef bool rq_token_test(const void *context, const char *token);

/* The reverse, from a list that ends with NULL. `has_token` is asked for signs. */
const rq_pre_tokenizer *rq_match_pre_tokenizer(const char *const *patterns, bool ignore_merges,
                                               rq_token_test *has_token, const void *context);

/* SentencePiece's alphabet with a list of merges. llama.cpp merges each line apart, and always
 * adds a BOS. */
typedef struct rq_merged_pieces {
    const char *name; /* in tokenizer.ggml.model, or in tokenizer.ggml.pre */
    const char *sign;
    const char *shown[8]; /* special tokens that are written as user-defined, so as to be printed */
} rq_merged_pieces;

extern const rq_merged_pieces rq_gguf_merged_pieces;

/* Where general.name has one of some words, llama.cpp strips the white space after most added
 * tokens, and fails unless the vocabulary has each of `rq_stripping_name_needs`. */
extern const char *const rq_stripping_words[], *const rq_stripping_name_needs[];
bool rq_is_stripping_name(const char *name);
bool rq_strips_by_name(const char *token);

/* Our own keys, each a list of ids, for what llama.cpp cannot be told. */
#define RQ_GGUF_LSTRIP_KEY "requant.tokenizer.lstrip_ids"
#define RQ_GGUF_RSTRIP_KEY "requant.tokenizer.rstrip_ids"
#define RQ_GGUF_PREFIX_KEY "requant.tokenizer.prefix_ids"
enum { RQ_MAX_PREFIX_TOKENS = 64 };
