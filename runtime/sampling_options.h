/* The sampling that a user asks for, over what the model's makers chose. */
#pragma once

#include "base/options.h"
#include "formats/checkpoint.h"
#include "runtime/sampler.h"

typedef struct rq_sampling_choices {
    double temperature, top_p;
    uint64_t top_k, seed;
} rq_sampling_choices;

/* Marks everything as not chosen, draws a seed, and adds the options that set them. */
void rq_sampling_options(rq_options *table, rq_sampling_choices *choices);

/* What generation_config.json asks for, as transformers reads it. */
bool rq_default_sampling(const rq_checkpoint *checkpoint, rq_sampling *sampling, rq_error *error);

rq_sampling rq_sampling_choose(const rq_sampling_choices *choices, rq_sampling defaults);
