/* Whether a model's KL can be taken with bf16 products, and stay within 2% of the f32 figure. */
#pragma once

#include "verify/lanes.h"

/* From the errors that the report holds of the model's tensors. */
bool rq_errors_dwarf_bf16(const rq_report *report, const rq_model *model);

/* Rounding moves each position's KL either way, and it takes this many for that to cancel. */
enum { RQ_POSITIONS_FOR_BF16 = 500 };

/* Tries the source's head both ways, on the start of its last stream. One whose inputs have a few
 * huge elements, as GPT-2's do, loses more to rounding than all the layers. */
bool rq_head_bears_bf16(const rq_lane *source, float *stream, size_t positions, bool *bears,
                        rq_error *error);
