/* The values of a template, which are Python's. Only a namespace can be changed. */
#pragma once

#include "text/chat/jinja/run.h"
#include "text/tokenizer/unicode.h"

typedef enum rq_value_kind {
    RQ_VALUE_UNDEFINED,
    RQ_VALUE_NONE,
    RQ_VALUE_BOOLEAN,
    RQ_VALUE_INTEGER,
    RQ_VALUE_FLOAT,
    RQ_VALUE_STRING,
    RQ_VALUE_LIST,
    RQ_VALUE_TUPLE,
    RQ_VALUE_RANGE,
    RQ_VALUE_VIEW, /* a dictionary's keys, values or items */
    RQ_VALUE_DICTIONARY,
    RQ_VALUE_GENERATOR, /* what `map` and its kin give: always true, and empty once it is read */
    RQ_VALUE_NAMESPACE,
    RQ_VALUE_LOOP,
    RQ_VALUE_FUNCTION,
    RQ_VALUE_MACRO,
} rq_value_kind;

#define RQ_KIND(name) (1u << RQ_VALUE_##name)
#define RQ_INTEGERS (RQ_KIND(BOOLEAN) | RQ_KIND(INTEGER))
#define RQ_NUMBERS (RQ_INTEGERS | RQ_KIND(FLOAT))
#define RQ_SEQUENCES (RQ_KIND(STRING) | RQ_KIND(LIST) | RQ_KIND(TUPLE) | RQ_KIND(RANGE))
#define RQ_ARRAYS (RQ_KIND(LIST) | RQ_KIND(TUPLE) | RQ_KIND(RANGE) | RQ_KIND(VIEW))
#define RQ_SIZED (RQ_KIND(UNDEFINED) | RQ_KIND(STRING) | RQ_ARRAYS | RQ_KIND(DICTIONARY))

/* Text that grows. It starts zeroed, and what it holds stays valid as more is written. */
typedef struct rq_buffer {
    char *data;
    size_t size, capacity;
} rq_buffer;

typedef struct rq_list {
    struct rq_value *items;
    size_t count;
} rq_list;

typedef struct rq_value {
    rq_value_kind kind;
    bool is_markup; /* a string from `safe`: what `+` joins to it is escaped for HTML */
    union {
        const char *missing; /* NULL, or the name that was undefined */
        int64_t integer;     /* of a boolean too */
        struct {
            double real;
            const char *digits; /* NULL, or those of an integer that is too large to be one */
        };
        struct {
            rq_string string;
            rq_buffer *buffer; /* NULL, or one that starts with the string */
        };
        struct {
            rq_list list; /* an array's items, or a dictionary's values */
            struct rq_value *keys;
        };
        rq_list *unread; /* of a generator */
        struct rq_scope *fields;
        struct rq_loop *loop;
        struct {
            const struct rq_builtin *builtin;
            const struct rq_value *self; /* of a method */
        };
        struct {
            const struct rq_node *macro;
            struct rq_scope *closure;
        };
    };
} rq_value;

typedef struct rq_loop {
    rq_list items;
    size_t index;
    rq_value last_changed;
} rq_loop;

/* Variables, or a namespace's fields. */
typedef struct rq_scope {
    struct rq_binding *bindings;
    struct rq_scope *outer;
} rq_scope;

#define RQ_UNDEFINED ((rq_value){.kind = RQ_VALUE_UNDEFINED})
#define RQ_NONE ((rq_value){.kind = RQ_VALUE_NONE})

rq_value rq_value_boolean(bool truth);
rq_value rq_value_integer(int64_t number);
rq_value rq_value_float(double number);
/* From its spelling in JSON or in a template, which must last. */
rq_value rq_value_number(const char *spelling);
rq_value rq_value_string(rq_string text);
rq_value rq_value_text(const char *text);
rq_value rq_value_array(rq_value_kind kind, rq_list list);
rq_value rq_value_generator(rq_jinja *run, rq_list list);
rq_value rq_value_pair(rq_jinja *run, rq_value first, rq_value second);

bool rq_value_is(rq_value value, unsigned kinds);
bool rq_value_is_true(rq_value value);
/* "a list" */
const char *rq_value_description(rq_value value);
/* Fails, and says that `what` does not take such a value, unless it is of one of the kinds. */
void rq_value_expect(rq_jinja *run, rq_value value, unsigned kinds, const char *what);
/* The same for one kind, and each gives what the value holds. */
int64_t rq_integer_for(rq_jinja *run, rq_value value, const char *what);
double rq_real_for(rq_jinja *run, rq_value value, const char *what);
rq_string rq_string_for(rq_jinja *run, rq_value value, const char *what);

/* What a loop over it takes. */
rq_list rq_value_items(rq_jinja *run, rq_value value);
size_t rq_value_length(rq_jinja *run, rq_value value);

/* For a list that has grown from empty through this function alone. */
void rq_list_append(rq_jinja *run, rq_list *list, rq_value item);

void rq_buffer_write(rq_jinja *run, rq_buffer *buffer, rq_string text);
void rq_buffer_put(rq_jinja *run, rq_buffer *buffer, const char *text);
void rq_buffer_put_character(rq_jinja *run, rq_buffer *buffer, int32_t character);
void rq_buffer_repeat(rq_jinja *run, rq_buffer *buffer, rq_string text, int64_t times);
RQ_PRINTF(3) void rq_buffer_printf(rq_jinja *run, rq_buffer *buffer, const char *format, ...);
/* What the buffer has from `start` on was made of the character at `source`, and takes its origin.
 */
void rq_buffer_derive(rq_jinja *run, const rq_buffer *buffer, size_t start, const char *source);
rq_value rq_buffer_value(rq_buffer buffer);
/* A copy with a zero after it. */
char *rq_terminated(rq_jinja *run, rq_string text);

rq_scope *rq_scope_open(rq_jinja *run, rq_scope *outer);
/* Looks in the outer scopes too. NULL where none has it. */
const rq_value *rq_scope_find(rq_jinja *run, const rq_scope *scope, rq_string name);
void rq_scope_set(rq_jinja *run, rq_scope *scope, rq_string name, rq_value value);
/* Keeps its memory, so that the passes of a loop take no more than one. */
void rq_scope_clear(rq_jinja *run, rq_scope *scope);
