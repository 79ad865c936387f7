/* Which model a checkpoint is, as far as its files say. None of it holds a path. */
#pragma once

#include "formats/checkpoint.h"

/* What is not known is NULL or empty. */
typedef struct rq_identity {
    const char *repository; /* on the Hub, as "ORG/NAME" */
    const char *license, *license_name, *license_link;
    rq_names base_models; /* the repositories that it was made from */
    rq_names tags, languages;
} rq_identity;

#define RQ_HUB_URL "https://huggingface.co/"

/* From its place in the Hub's cache and the front matter of its README.md, or a GGUF's keys. */
bool rq_identify(rq_identity *identity, const rq_checkpoint *checkpoint, rq_arena *arena,
                 rq_error *error);
