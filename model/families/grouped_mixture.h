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

/* For rq_gguf_family. The first tells the files that route otherwise, or hold only a predictor.
 * `is_usual` says how llama.cpp takes one that names no routing. */
bool rq_is_no_grouped_mixture(const rq_gguf_facts *facts, bool is_usual);
const char *rq_grouped_mixture_obstacle(const rq_architecture *a);
rq_gguf_entries rq_grouped_mixture_entries(rq_config_reader *config, const rq_architecture *a);
extern const rq_gguf_key rq_grouped_mixture_keys[];
void rq_complete_grouped_mixture(rq_json_builder *config, const rq_gguf_facts *facts);
