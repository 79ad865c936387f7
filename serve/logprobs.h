/* The `logprobs` of a choice, in the form that each endpoint has for them. */
#pragma once

#include "serve/choice.h"

/* How far they have been written. */
typedef struct rq_logprobs_place {
    size_t token, character;
} rq_logprobs_place;

/* Adds those from `*place` on, or a null if the request wants none. */
void rq_add_logprobs(rq_json_builder *json, cJSON *parent, const rq_choice *choice,
                     rq_logprobs_place *place);
