/* From the messages and tools of OpenAI's API to the prompt that the model's template makes. */
#pragma once

#include "serve/parameters.h"

typedef struct rq_chat_prompt {
    rq_tokens tokens;
    cJSON *tools;         /* NULL, or those that the model is offered, for the caller to free */
    size_t earlier_calls; /* in the conversation */
} rq_chat_prompt;

bool rq_prompt_for_messages(rq_chat_prompt *prompt, const rq_service *service,
                            const rq_parameters *parameters, rq_arena *arena, rq_refusal *refusal);
