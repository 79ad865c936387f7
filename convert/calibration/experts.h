/* Calibrating a mixture one expert at a time, so that only that expert's moments are held. */
#pragma once

#include "convert/calibration/draft.h"
#include "runtime/backend.h"

typedef struct rq_expert_drafts {
    const rq_draft *gate, *up, *down;
} rq_expert_drafts;

typedef struct rq_mixture_drafts {
    const rq_draft *router, *shared_share; /* the second, and `shared`, only if there is one */
    rq_expert_drafts routed, shared;
} rq_mixture_drafts;

/* `inputs` is the normed stream, [count, hidden]. Experts that no token reaches stay as they are,
 * and are listed in a warning. */
bool rq_calibrate_mixture(const rq_mixture_drafts *drafts, const rq_architecture *architecture,
                          const float *inputs, size_t count, rq_gpu_sums gpu, rq_effort *effort,
                          rq_error *error);
