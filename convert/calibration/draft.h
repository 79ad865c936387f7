/* A tensor encoded in memory: by the recipe's own method, and then as calibration improves it. */
#pragma once

#include "convert/calibration/moments.h"
#include "formats/tensor.h"

typedef struct rq_draft {
    const rq_tensor *source;
    const rq_tensor *result; /* the source itself where that is kept, or too large to encode */
    rq_band *bands;          /* of each matrix; NULL where calibration has nothing to improve */
    bool unsound;            /* it was refused for a value that is not finite */
} rq_draft;

/* Refuses values that are not finite, as a conversion does. */
bool rq_draft_begin(rq_draft *draft, const rq_tensor *source, rq_encoding encoding,
                    rq_method method, rq_arena *arena, rq_error *error);

/* Factors the moments, and calibrates one matrix of each draft on them. */
bool rq_drafts_calibrate(const rq_draft *const *drafts, size_t count, size_t matrix,
                         rq_moments *moments, rq_error *error);

bool rq_drafts_can_improve(const rq_draft *const *drafts, size_t count);
