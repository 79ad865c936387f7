/* The answer to a request, as one JSON object or as a stream of events. */
#pragma once

#include "serve/logprobs.h"

/* How much of a choice has been written. */
typedef struct rq_written {
    size_t content, reasoning;
    rq_logprobs_place logprobs;
    bool has_begun, has_ended;
} rq_written;

typedef struct rq_answer {
    const rq_api_request *request;
    rq_choice *choices;
    rq_written *written;
    rq_random random; /* for ids */
    char id[40];
    int64_t created;
    bool is_done;
} rq_answer;

/* Close it even after a failure, and before the request. */
bool rq_answer_open(rq_answer *answer, rq_api_request *request, rq_error *error);
/* Takes one that is zeroed. */
void rq_answer_close(rq_answer *answer);

/* Appends what can be sent of the tasks' progress: events, or the whole object once it is done. */
bool rq_answer_advance(rq_answer *answer, rq_growing_text *out, rq_error *error);

/* Each frees the document, and appends it as a body or as an event. */
bool rq_write_document(rq_json_builder *json, bool as_event, rq_growing_text *out, rq_error *error);
bool rq_write_refusal(const rq_refusal *refusal, bool as_event, rq_growing_text *out,
                      rq_error *error);
