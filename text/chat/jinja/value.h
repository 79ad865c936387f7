/* The values of a template, and Python's operators on them. */
#pragma once

#include "base/arena.h"

typedef enum rq_value_kind {
    RQ_VALUE_UNDEFINED,
    RQ_VALUE_NONE,
    RQ_VALUE_BOOLEAN,
    RQ_VALUE_INTEGER,
    RQ_VALUE_STRING,
    RQ_VALUE_LIST,
    RQ_VALUE_DICTIONARY,
    RQ_VALUE_NAMESPACE,
    RQ_VALUE_LOOP,
    RQ_VALUE_FUNCTION,
    RQ_VALUE_MACRO,
    RQ_VALUE_GENERATOR, /* a list that only the filter `list` can read */
    /* The result of whatever fails or is not supported, and of whatever uses such a result. It is
     * a value so that `and`, `or` and `if` can evaluate both sides, and drop the one not needed. */
    RQ_VALUE_REFUSAL,
} rq_value_kind;

typedef struct rq_value {
    rq_value_kind kind;
    int64_t number;   /* of a boolean or an integer; the lexeme after a macro's name */
    const char *text; /* a string, a function's name, or the reason for a refusal */
    struct rq_value *items;
    size_t count;
    struct rq_binding *fields; /* of a dictionary, a namespace or a loop */
} rq_value;

/* A list of named values, newest first. */
typedef struct rq_binding {
    const char *name;
    rq_value value;
    struct rq_binding *older;
    uint64_t read_depths; /* bit n is set once it is read inside n loops */
} rq_binding;

/* Holds the values, and bounds the time and memory that a template may take. Starts zeroed. */
typedef struct rq_heap {
    rq_arena arena;
    size_t work;      /* in bytes allocated or read */
    size_t allowance; /* of work beyond the usual limit, for a long conversation */
    bool is_exhausted;
} rq_heap;

#define RQ_HEAP_EXHAUSTED "it takes too much time or memory"

/* False once the heap is exhausted. */
bool rq_heap_charge(rq_heap *heap, size_t work);

rq_value rq_value_boolean(bool truth);
rq_value rq_value_integer(int64_t number);
rq_value rq_value_string(const char *text);
RQ_PRINTF(3) rq_value rq_value_format(rq_heap *heap, rq_value_kind kind, const char *format, ...);
#define rq_refusal(heap, ...) rq_value_format(heap, RQ_VALUE_REFUSAL, __VA_ARGS__)

/* "a list" */
const char *rq_value_description(rq_value value);
bool rq_value_is_true(rq_value value);
/* A string, as {{ value }} prints it. */
rq_value rq_value_print(rq_heap *heap, rq_value value);

/* Where the heap is exhausted, `fields` comes back as it was. */
rq_binding *rq_bind(rq_heap *heap, rq_binding *fields, const char *name, rq_value value);
rq_binding *rq_binding_find(rq_binding *fields, const char *name);

/* For a list that has grown from empty through this function alone. */
rq_value rq_value_append(rq_heap *heap, rq_value list, rq_value item);
/* container[key], and container.key too. */
rq_value rq_value_item(rq_heap *heap, rq_value container, rq_value key);
/* list[start:stop:step], where a bound that is left out is None. */
rq_value rq_value_slice(rq_heap *heap, rq_value list, const rq_value bounds[3]);
rq_value rq_value_operate(rq_heap *heap, rq_value left, const char *symbol, rq_value right);
