/* The projections that vLLM and SGLang join into one matrix as they load a model. */
#pragma once

#include "formats/checkpoint.h"

typedef struct rq_fusion {
    size_t members[3]; /* among the source's tensors, in the order of their rows */
    size_t count;
} rq_fusion;

/* It has at least the tensor itself, which is one of the source's. */
rq_fusion rq_fusion_of(const rq_checkpoint *source, const rq_tensor *tensor);

/* Whether all that is fused with a source's NVFP4 tensor has its global scale already. One that an
 * adapter changes does not. */
bool rq_shares_global_scale(const rq_checkpoint *source, size_t index, rq_scratch *scratch,
                            bool *shares, rq_error *error);
