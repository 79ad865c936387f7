/* NVFP4 has a scale for a whole matrix, which engines share among the projections that they fuse.
 * It comes from their largest magnitude, so they are read once before they are encoded. */
#pragma once

#include "convert/plan.h"

/* Sets the peak of each origin that needs one, in all the files of this one's layer. */
bool rq_find_peaks(const rq_plan *plan, const rq_planned_file *file, rq_error *error);
