/* Layouts that mlx-lm and quantizers make, and that transformers would pass over in silence,
 * drawing the weights that it misses at random. */
#pragma once

#include "formats/checkpoint.h"

bool rq_refuse_foreign_layouts(const rq_checkpoint *source, rq_error *error);
