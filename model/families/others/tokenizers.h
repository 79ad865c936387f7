/* transformers' tokenizer classes, which add to what a tokenizer's files say. */
#pragma once

#include <stdbool.h>

typedef struct rq_tokenizer_class {
    const char *name; /* without "Fast" */
    /* The tokens that it gives these roles where the files say nothing, or NULL. */
    const char *bos, *eos, *unk, *pad, *mask;
    bool prepends_space; /* in a way of its own, whatever tokenizer.json says */
} rq_tokenizer_class;

/* A class that we know nothing of gives zeros. */
const rq_tokenizer_class *rq_tokenizer_class_named(const char *name);
