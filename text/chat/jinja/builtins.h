/* The functions, methods, filters and tests that a template may call. */
#pragma once

#include "text/chat/jinja/value.h"

typedef enum rq_callee_kind { RQ_CALL_FUNCTION, RQ_CALL_METHOD, RQ_CALL_FILTER } rq_callee_kind;

typedef struct rq_invocation {
    rq_callee_kind kind;
    const char *name;
    rq_value subject;   /* what a method or a filter applies to */
    rq_value arguments; /* a list */
    rq_binding *keywords;
} rq_invocation;

rq_value rq_builtin_call(rq_heap *heap, const rq_invocation *call);
/* subject is name */
rq_value rq_builtin_test(rq_heap *heap, const char *name, rq_value subject);
/* What a name means where no variable has it: a function, a refusal or nothing. */
rq_value rq_builtin_global(const char *name);
