/* A model's name in the parts of GGUF's naming convention, as llama.cpp's converter takes it. */
#pragma once

#include "base/text.h"

/* "Qwen2.5-Coder-7B-Instruct-v2" has "Qwen2.5-Coder", "7B", "Instruct" and "v2". A part that the
 * name lacks is empty. */
typedef struct rq_name_parts {
    rq_label basename, size_label, finetune, version;
} rq_name_parts;

/* The number of parameters tells a size from the length of a context. */
rq_name_parts rq_split_model_name(const char *name, uint64_t parameters);

/* With spaces for its hyphens, and capitals for its words in lower case. */
rq_label rq_model_title(const char *name);

/* "1.7B" */
rq_label rq_parameters_label(uint64_t parameters);
