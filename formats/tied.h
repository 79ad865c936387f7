/* A head that the config ties to the embedding, in a checkpoint that stores both all the same. */
#pragma once

#include "formats/checkpoint.h"

typedef struct rq_second_head {
    const rq_tensor *tensor; /* NULL if there is no such head */
    bool repeats;            /* it has the embedding's bytes; if not, the config is wrong */
} rq_second_head;

/* Reads both tensors, as far as they are alike. */
bool rq_find_second_head(const rq_checkpoint *checkpoint, rq_second_head *head, rq_error *error);
