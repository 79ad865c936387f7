/* DeepSeek-V3's mixture, which GLM has taken too: some dense layers first, then experts that are
 * chosen within groups, and shared experts that take every token. */
#pragma once

#include "model/families/decoder.h"

extern const rq_naming rq_grouped_mixture_naming;

typedef struct rq_usual_groups {
    size_t dense_layers, groups, kept_groups;
    double scale;
} rq_usual_groups;

/* Once the layers have been counted. */
void rq_read_grouped_mixture(rq_config_reader *config, rq_architecture *a,
                             const rq_usual_sizes *sizes, rq_usual_groups usual);
