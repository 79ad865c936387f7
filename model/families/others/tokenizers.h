/* transformers' tokenizer classes, which add to what a tokenizer's files say. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct rq_tokenizer_class {
    const char *name; /* without "Fast" */
    /* The tokens that it gives these roles where the files say nothing, or NULL. */
    const char *bos, *eos, *unk, *pad, *mask;
    bool prepends_space; /* in a way of its own, whatever tokenizer.json says */
} rq_tokenizer_class;

/* A class that we know nothing of gives zeros. */
const rq_tokenizer_class *rq_tokenizer_class_named(const char *name);

/* What the code that reads a rank file knows, and the file does not say. */
typedef struct rq_rank_convention {
    const char *splitting; /* by its name in GGUF */
    /* The tokens after the ranks, where no file names them. A NULL is reserved. */
    const char *const *specials;
    size_t special_count;
} rq_rank_convention;

/* From a checkpoint's auto_map, tokenizer_class and model_type. Each may be NULL, and so may the
 * result. */
const rq_rank_convention *rq_rank_convention_of(const char *code, const char *class,
                                                const char *model_type);
