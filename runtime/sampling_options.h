/* The sampling that a user asks for, over what the model's makers chose. */
#pragma once

#include "base/options.h"
#include "formats/checkpoint.h"
#include "runtime/sampler.h"

typedef struct rq_sampling_choices {
    double temperature, top_p, min_p, repetition_penalty;
    uint64_t top_k, seed;
    bool no_model_sampling;
} rq_sampling_choices;

/* Marks everything as not chosen, draws a seed, and adds the options that set them. */
void rq_sampling_options(rq_options *table, rq_sampling_choices *choices);
/* The same without a seed, for a caller that draws one for each text. */
void rq_unseeded_sampling_options(rq_options *table, rq_sampling_choices *choices);

typedef struct rq_sampling_defaults {
    bool samples;         /* or else it is greedy, whatever the temperature */
    rq_sampling sampling; /* with transformers' value for each setting that is left out */
    /* NULL, or a setting that we lack: one that changes any text, and one only a sampled text. */
    const char *unsupported, *unsupported_cutoff;
    rq_side_source files;
    const char *file;
} rq_sampling_defaults;

/* As transformers reads them: from generation_config.json, or without that from config.json. */
bool rq_default_sampling(const rq_checkpoint *checkpoint, rq_sampling_defaults *defaults,
                         rq_error *error);

/* Choosing a cutoff, such as top-p, is choosing to sample. */
bool rq_sampling_choose(const rq_sampling_choices *choices, const rq_sampling_defaults *defaults,
                        rq_sampling *sampling, rq_error *error);
