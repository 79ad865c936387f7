/* Hashes of a few passages of a calibration text. They give none of it away, and they let a later
 * measurement notice that its own text shares a stretch with it, whatever the files are called. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { RQ_PASSAGE_COUNT = 64, RQ_PASSAGE_TOKENS = 32 };

typedef struct rq_passages {
    uint32_t hashes[RQ_PASSAGE_COUNT]; /* zero for none */
} rq_passages;

/* They are evenly spaced. */
rq_passages rq_sample_passages(const int32_t *tokens, size_t count);

/* How many of them a text holds. */
size_t rq_find_passages(const rq_passages *passages, const int32_t *tokens, size_t count);
