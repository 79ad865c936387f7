/* How transformers' own checkpoint of floats holds a logical tensor, so that it can be given back.
 */
#pragma once

#include "base/json.h"
#include "quant/encoding.h"

typedef enum rq_stored_share {
    RQ_WHOLE,
    RQ_BY_EXPERT, /* a stack's matrices are stored singly, and the name has a * for the number */
    RQ_GATE_HALF, /* the first rows of each matrix of a fused stack */
    RQ_UP_HALF,   /* and the last */
} rq_stored_share;

typedef struct rq_stored {
    const char *name; /* NULL only while a checkpoint is being opened, where no record says */
    rq_stored_share share;
    bool transposed; /* its matrices are stored [in, out] */
} rq_stored;

/* A manifest's record, for the tensor of this name. It leaves out what is as the tensor has it. */
void rq_stored_to_json(rq_json_builder *json, cJSON *parent, const rq_stored *stored,
                       const char *name);
/* A NULL `json` is no record. `name` must outlive the result. */
bool rq_stored_from_json(rq_stored *stored, const cJSON *json, const char *name,
                         const rq_shape *shape, rq_arena *arena, rq_error *error);
