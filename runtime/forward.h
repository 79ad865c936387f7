/* The forward pass, written once over the operations of a back end. */
#pragma once

#include "runtime/model.h"

typedef enum rq_blocks { RQ_FIRST_BLOCK = 1, RQ_SECOND_BLOCK = 2, RQ_BOTH_BLOCKS = 3 } rq_blocks;

/* The whole pass, and its two ends. Each takes an rq_model. */
rq_pass rq_forward, rq_forward_embed, rq_forward_predict;

void rq_forward_layer(rq_device *device, const rq_model *model, size_t index, rq_blocks blocks);
