#include "text/chat/jinja/run.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/arith.h"

enum { MAX_DEPTH = 500, ALLOCATION_OVERHEAD = 40 };

void rq_jinja_fail(rq_jinja *run, const char *format, ...) {
    char reason[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    rq_fail(run->error, "line %zu: %s", run->line, reason);
    longjmp(run->failure, 1);
}

void rq_jinja_charge(rq_jinja *run, uint64_t work) {
    if (work > run->work_left)
        rq_jinja_fail(run, "it takes too much time");
    run->work_left -= work;
}

void *rq_jinja_alloc(rq_jinja *run, uint64_t count, size_t size) {
    uint64_t bytes;
    if (!rq_checked_mul(count, size, &bytes) || bytes > run->memory_left ||
        run->memory_left - bytes < ALLOCATION_OVERHEAD)
        rq_jinja_fail(run, "it takes too much memory");
    run->memory_left -= bytes + ALLOCATION_OVERHEAD;
    void *memory = rq_arena_alloc(&run->arena, count, size, run->error);
    if (!memory)
        longjmp(run->failure, 1);
    return memory;
}

void rq_jinja_enter(rq_jinja *run) {
    rq_jinja_charge(run, RQ_WORK_OF_A_STEP);
    if (++run->depth > MAX_DEPTH)
        rq_jinja_fail(run, "it is nested too deeply");
}

void rq_jinja_leave(rq_jinja *run) {
    run->depth--;
}
