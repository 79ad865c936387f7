/* One run of a template, which is untrusted: its memory, and the bounds on what it may take.
 *
 * All that a run makes lies in its arena, so a failure has nothing to undo on its way out. It jumps
 * straight back to where the run began, and nothing that takes a run returns an error. */
#pragma once

#include <setjmp.h>

#include "base/arena.h"

/* Work is counted in bytes that are read or written. These count as that many. */
enum { RQ_WORK_OF_A_CHARACTER = 8, RQ_WORK_OF_A_STEP = 64 };

typedef struct rq_jinja {
    rq_arena arena;
    uint64_t work_left, memory_left;
    size_t depth;
    size_t line;                     /* for messages */
    struct rq_origin_page **origins; /* a hash table */
    struct rq_origin_page *spare_pages;
    size_t spare_count;
    rq_error *error;
    jmp_buf failure;
} rq_jinja;

RQ_PRINTF(2) _Noreturn void rq_jinja_fail(rq_jinja *run, const char *format, ...);

void rq_jinja_charge(rq_jinja *run, uint64_t work);
/* Zeroed. */
void *rq_jinja_alloc(rq_jinja *run, uint64_t count, size_t size);

/* Around each recursion, to bound the stack. Entering is also a step of work. */
void rq_jinja_enter(rq_jinja *run);
void rq_jinja_leave(rq_jinja *run);
