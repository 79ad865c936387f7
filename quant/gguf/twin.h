/* mxfp4 and GGUF's MXFP4 have the same codes and scales, and differ only in where those lie. */
#pragma once

#include "quant/band.h"

/* The other of the two. Any other encoding gives itself. */
rq_encoding rq_twin_of(rq_encoding encoding);

/* The bands have the same rows. */
void rq_copy_to_twin(const rq_band *to, const rq_band *from);
