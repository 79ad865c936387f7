/* What budgets and advice know of GGUF's types, besides their size and their error on a sample. */
#pragma once

#include "quant/encoding.h"

/* What a candidate's noise is multiplied by, in a matrix whose blocks must divide `width`. It is
 * infinite for one that is not to be chosen there. */
double rq_handicap(rq_encoding candidate, size_t width, bool calibrates);
