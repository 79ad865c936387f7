#include "serve/service.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "text/tokenizer/pipeline.h"

/* Published configs often lack the token with which a model waits for its tools. */
static bool find_chat_stops(rq_service *service, rq_arena *arena, rq_error *error) {
    const rq_engine *engine = service->engine;
    const rq_call_syntax *calls = service->syntax.calls;
    const int32_t handover =
        calls && calls->handover ? rq_leading_token(engine->tokenizer, calls->handover) : -1;
    rq_tokens *stops = &service->chat_stops;
    return rq_tokens_append(stops, engine->stops.ids, engine->stops.count, arena, error) &&
           rq_tokens_append(stops, &handover, handover >= 0, arena, error);
}

bool rq_service_prepare(rq_service *service, rq_arena *arena, rq_error *error) {
    const rq_engine *engine = service->engine;
    rq_request request;
    if (!rq_engine_tokenizer(engine, error) ||
        !rq_engine_request(engine, &service->sampling, &request, error))
        return false;
    if (engine->why_no_chat.status == RQ_OK)
        service->syntax = rq_find_reply_syntax(&engine->chat);
    service->started = time(NULL);
    return find_chat_stops(service, arena, error);
}

static void set_message(rq_refusal *refusal, const char *format, va_list arguments) {
    vsnprintf(refusal->error.message, sizeof refusal->error.message, format, arguments);
}

bool rq_refuse(rq_refusal *refusal, unsigned status, const char *code, const char *format, ...) {
    *refusal = (rq_refusal){status, .code = code};
    va_list arguments;
    va_start(arguments, format);
    set_message(refusal, format, arguments);
    va_end(arguments);
    return false;
}

bool rq_refuse_parameter(rq_refusal *refusal, const char *parameter, const char *format, ...) {
    *refusal = (rq_refusal){.status = 400};
    snprintf(refusal->parameter, sizeof refusal->parameter, "%s", parameter);
    va_list arguments;
    va_start(arguments, format);
    set_message(refusal, format, arguments);
    va_end(arguments);
    return rq_fail_in(&refusal->error, "%s", refusal->parameter);
}
