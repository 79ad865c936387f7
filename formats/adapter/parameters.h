/* Finds an adapter's parameters in its base. PEFT names them as a loaded model does, which may
 * differ from the files in a prefix, and holds a layer's experts in two fused stacks. */
#pragma once

#include "formats/checkpoint.h"

/* One of the base's matrices, and where it lies in a parameter. */
typedef struct rq_piece_of_base {
    rq_tensor *tensor;
    size_t matrix;            /* of the tensor */
    size_t expert, first_row; /* of the parameter */
} rq_piece_of_base;

typedef struct rq_parameter {
    rq_piece_of_base *pieces;
    size_t count;   /* zero where the base has no such parameter */
    rq_shape shape; /* [out, in], or [experts, out, in] where it is a stack */
    bool is_stack;
} rq_parameter;

bool rq_find_parameter(rq_parameter *parameter, rq_checkpoint *base, const char *name,
                       rq_arena *arena, rq_error *error);
