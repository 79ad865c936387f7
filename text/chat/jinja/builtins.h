/* The functions, methods, filters and tests that a template can call. */
#pragma once

#include "text/chat/jinja/operators.h"

typedef struct rq_invocation {
    rq_jinja *run;
    const struct rq_builtin *builtin;
    rq_value subject; /* of a method, a filter or a test */
    rq_list arguments;
    rq_value keywords; /* a dictionary */
} rq_invocation;

enum { RQ_MAX_PARAMETERS = 4 };

/* A table of them ends with a zeroed one. */
typedef struct rq_builtin {
    const char *name;
    rq_value (*apply)(const rq_invocation *call);
    const char *parameters[RQ_MAX_PARAMETERS + 1]; /* a first one of "*" takes any arguments */
} rq_builtin;

extern const rq_builtin rq_jinja_functions[], rq_string_methods[], rq_value_filters[],
    rq_list_filters[];

/* NULL where the table has none of this name. */
const rq_builtin *rq_builtin_find(rq_jinja *run, const rq_builtin *table, const char *name);
/* Checks the arguments against the parameters first. */
rq_value rq_builtin_call(const rq_invocation *call);
/* The argument for the builtin's parameter at `index`, whether it came by position or by name. */
rq_value rq_argument(const rq_invocation *call, size_t index, rq_value fallback);
/* The same for one that is false by default. */
bool rq_flag(const rq_invocation *call, size_t index);

/* Stands in a table for what Jinja has and we lack, which must not seem to be undefined. */
rq_value rq_unsupported(const rq_invocation *call);

/* Whether Python finds a method under this name. One that would change its value is undefined. */
bool rq_method_find(rq_jinja *run, rq_value self, const char *name, rq_value *method);
/* The string method of this name on a value as it is printed. It takes the call's arguments. */
rq_value rq_call_string_method(const rq_invocation *call, const char *name, rq_value text);
/* These ignore the call's builtin. */
rq_value rq_apply_filter(rq_invocation call, const char *name);
bool rq_apply_test(rq_invocation call, const char *name);

/* A copy in the order of the keys, of which there is one for each item. Ties keep their order. */
rq_list rq_list_sorted(rq_jinja *run, rq_list list, const rq_value *keys, bool is_descending);
