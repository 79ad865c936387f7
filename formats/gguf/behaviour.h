/* How a GGUF says what is done with a model's outputs: facts that hold in both directions. */
#pragma once

#include "formats/gguf/container.h"

/* A template's name follows after a dot, unless it is the default. */
#define RQ_GGUF_TEMPLATE_KEY "tokenizer.chat_template"
#define RQ_GGUF_TEMPLATE_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

#define RQ_GGUF_TEMPERATURE_KEY "general.sampling.temp"
#define RQ_GGUF_SUPPRESSED_KEY "tokenizer.ggml.suppress_tokens"

/* Ollama's list of the tokens that end a reply. */
#define RQ_GGUF_STOPS_KEY "tokenizer.ggml.eos_token_ids"

/* Our own, for two choices that llama.cpp leaves to its options. Each is true if it is absent. */
#define RQ_GGUF_SAMPLES_KEY "requant.do_sample"
#define RQ_GGUF_NORMALIZES_KEY "requant.normalize_embeddings"

/* llama.cpp has no such list. It stops at each "tokenizer.ggml.ROLE_token_id" of these roles, and
 * at the tokens that these patterns match. */
enum { RQ_GGUF_STOP_ROLES = 6 };
extern const char *const rq_gguf_stop_roles[RQ_GGUF_STOP_ROLES];
extern const char *const rq_gguf_stops_by_sight[];
/* And at these, unless another token has their role, or for the first, tools are called as in
 * gpt-oss. */
extern const char *const rq_gguf_other_stops[];

/* A key, and its name in generation_config.json. The table ends with a row of zeros. */
typedef struct rq_gguf_sampling_key {
    const char *gguf, *hf;
    rq_gguf_kind kind;
    bool implies_sampling;
} rq_gguf_sampling_key;

extern const rq_gguf_sampling_key rq_gguf_sampling_keys[];

/* A "pooling_type", and sentence-transformers' newer and older names for it. Likewise. */
typedef struct rq_gguf_pooling {
    unsigned type;
    const char *mode, *flag;
} rq_gguf_pooling;

extern const rq_gguf_pooling rq_gguf_poolings[];
