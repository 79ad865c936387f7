/* A text cut into windows of tokens, to measure or calibrate a model on one layer at a time. */
#pragma once

#include "runtime/streaming.h"
#include "text/reading.h"

typedef struct rq_corpus {
    rq_tokens tokens; /* the windows, end to end */
    size_t window;    /* the last may be short */
    uint64_t xxh3;    /* of as much of the text as was read */
} rq_corpus;

/* Where the tokenizer adds a BOS, that replaces the first token of each window. */
bool rq_corpus_load(rq_corpus *corpus, const rq_reading *text, size_t window, rq_arena *arena,
                    rq_error *error);

/* The residual stream before the first layer: [tokens, hidden]. It reads only those rows of the
 * embedding, so it checks no hashes. */
bool rq_corpus_embed(const rq_corpus *corpus, const rq_model *model, const rq_tensor *embedding,
                     float *stream, rq_error *error);

/* Takes each window of a batch as long as the corpus through the model's loaded layer. */
bool rq_corpus_run_layer(const rq_corpus *corpus, rq_model *model, const rq_batch *whole,
                         rq_blocks blocks, rq_error *error);

/* The quickest back end that runs this checkpoint without rounding activations to int8. */
const rq_backend *rq_float_backend(const rq_checkpoint *checkpoint);
