/* The parameters of a request's body, each checked on its own. */
#pragma once

#include "serve/service.h"

typedef enum rq_endpoint { RQ_COMPLETIONS = 1, RQ_CHAT = 2 } rq_endpoint;

/* The items are the body's, and NULL where it has none. */
typedef struct rq_parameters {
    const cJSON *model, *prompt, *messages, *tools, *stop, *variables, *effort;
    rq_sampling_choices sampling;
    uint64_t max_tokens, n;
    bool wants_logprobs;
    uint64_t alternatives;
    bool streams, streams_usage, echoes, ignores_eos, withholds_tools, allows_many_calls;
} rq_parameters;

/* `body` is from rq_json_parse_verbatim. Whatever we would not obey is refused. */
bool rq_parameters_read(rq_parameters *parameters, const rq_service *service, rq_endpoint endpoint,
                        const cJSON *body, rq_refusal *refusal);

/* False unless a number of such a body is whole, and at most `max`. */
bool rq_whole_number(const cJSON *item, double max, uint64_t *value);
