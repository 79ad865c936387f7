/* A template as a tree. */
#pragma once

#include "text/chat/jinja/value.h"

/* Each comment names the members that the kind has. */
typedef enum rq_node_kind {
    RQ_NODE_CONSTANT,    /* constant */
    RQ_NODE_VARIABLE,    /* name */
    RQ_NODE_LIST,        /* [items] */
    RQ_NODE_TUPLE,       /* (items) */
    RQ_NODE_DICTIONARY,  /* {items}, where keys and values alternate */
    RQ_NODE_ATTRIBUTE,   /* subject.name */
    RQ_NODE_SUBSCRIPT,   /* subject[operand] */
    RQ_NODE_SLICE,       /* subject[items], of which there are three */
    RQ_NODE_CALL,        /* subject(items) */
    RQ_NODE_FILTER,      /* subject | name(items) */
    RQ_NODE_TEST,        /* subject is name(items) */
    RQ_NODE_NAMED,       /* name=subject: an argument, or a parameter, which may lack the second */
    RQ_NODE_SPREAD,      /* name subject: arguments after * or ** */
    RQ_NODE_NOT,         /* not subject */
    RQ_NODE_AND,         /* subject and operand */
    RQ_NODE_OR,          /* subject or operand */
    RQ_NODE_OPERATION,   /* subject name operand */
    RQ_NODE_CONDITIONAL, /* subject if condition else otherwise */
    RQ_NODE_BLOCK,       /* what body prints */
    RQ_NODE_MACRO,       /* name(items), and body */

    RQ_NODE_PRINT, /* subject */
    RQ_NODE_SET,   /* target = subject */
    RQ_NODE_IF,    /* items, each with a body and, unless it is `else`, a condition */
    RQ_NODE_FOR,   /* for target in subject if condition: body, else otherwise */
    RQ_NODE_WITH,  /* items, which are assignments, and body */
    RQ_NODE_BREAK,
    RQ_NODE_CONTINUE,
} rq_node_kind;

typedef struct rq_node {
    rq_node_kind kind;
    size_t line;
    const char *name;
    rq_value constant;
    struct rq_node *subject, *operand, *items, *target, *condition, *body, *otherwise;
    struct rq_node *next; /* among the items, or the statements of a body */
} rq_node;

/* The statements, or NULL for none. `source` is valid UTF-8. */
const rq_node *rq_jinja_parse(rq_jinja *run, const char *source);
