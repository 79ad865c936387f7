/* Matrices that transformers stores as [in, out], where groups would run along the outputs. */
#pragma once

#include "formats/checkpoint.h"

/* Makes each of them a transposing view, or only marks it where its source has turned it. */
bool rq_orient(rq_checkpoint *checkpoint, rq_error *error);
