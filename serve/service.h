/* What is served, and the limits on what may be asked of it. */
#pragma once

#include "runtime/engine.h"
#include "text/reply/syntax.h"

enum {
    RQ_MAX_BODY_BYTES = 4 << 20,
    RQ_MAX_CHOICES = 256, /* the prompts of a request times its `n` */
    RQ_MAX_STOPS = 32,
    RQ_MAX_STOP_BYTES = 256,
    RQ_MAX_MESSAGES = 1 << 14,
    RQ_MAX_TOOLS = 256,
    RQ_MAX_LOGPROBS = 1 << 20, /* in one answer */
};

/* Never changes once open, so any number of threads may share one. */
typedef struct rq_service {
    const rq_engine *engine;
    const char *name, *alias;     /* a request may give either as its `model` */
    rq_sampling_choices sampling; /* for what a request leaves out */
    rq_reply_syntax syntax;
    rq_tokens chat_stops;
    int64_t started; /* in seconds since 1970 */
} rq_service;

/* Fills in the rest from the first four fields. The weights need not be loaded. */
bool rq_service_prepare(rq_service *service, rq_arena *arena, rq_error *error);

/* Why a request is not answered, as OpenAI's API tells it. */
typedef struct rq_refusal {
    unsigned status;    /* HTTP's */
    const char *code;   /* or NULL */
    char parameter[64]; /* or empty */
    rq_error error;
} rq_refusal;

/* Both are false. The second has status 400, and starts the message with the parameter. */
RQ_PRINTF(4)
bool rq_refuse(rq_refusal *refusal, unsigned status, const char *code, const char *format, ...);
RQ_PRINTF(3)
bool rq_refuse_parameter(rq_refusal *refusal, const char *parameter, const char *format, ...);
