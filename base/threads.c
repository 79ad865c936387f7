#include "base/threads.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/cgroup.h"
#include "base/crowding.h"
#include "base/options.h"
#include "base/waiting.h"

#define DISMISSED UINT32_MAX /* in place of the unclaimed steps and of the wanted threads */

/* What changes together shares a cache line. */
struct pool {
    _Alignas(64) rq_awaited unclaimed; /* steps */
    atomic_uint sharers; /* a claim is this share of what is left; zero for one step */
    /* The loop. It cannot end while a thread has claimed steps, so only such a thread reads it. */
    uint32_t count;
    rq_step *step;
    void *context;

    _Alignas(64) rq_awaited unfinished; /* steps */
    _Alignas(64) rq_awaited wanted;     /* threads; helpers past that number stand aside */

    _Alignas(64) rq_crowding crowding;
    size_t size, started; /* with the caller, and without: the system may refuse some */
    atomic_size_t numbered;
    pthread_t helpers[RQ_MAX_THREADS];
};

static _Thread_local struct pool own_pool;
static _Thread_local size_t chosen_count, thread_index;
static _Thread_local bool in_loop;

/* Set once for the process. */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static size_t quota;
static pthread_key_t at_thread_exit;
static bool can_dismiss;

static void take_steps(struct pool *pool) {
    uint32_t left = atomic_load(&pool->unclaimed.value), taken = 0;
    while (left && left != DISMISSED) {
        const uint32_t sharers = atomic_load(&pool->sharers);
        const uint32_t size = sharers ? (uint32_t)rq_ceil_div(left, sharers) : 1;
        if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - size))
            continue;
        for (uint32_t index = pool->count - left, end = index + size; index < end; index++)
            pool->step(pool->context, index);
        taken += size;
        left = atomic_load(&pool->unclaimed.value);
    }
    if (taken && atomic_fetch_sub(&pool->unfinished.value, taken) == taken)
        rq_wake(&pool->unfinished, 1);
}

/* Under OMP_PROC_BIND, OpenMP has bound the first thread to one place, and helpers inherit that. */
static void leave_callers_place(void) {
    cpu_set_t everywhere;
    CPU_ZERO(&everywhere);
    for (int place = 0; place < omp_get_num_places(); place++) {
        int processors[CPU_SETSIZE];
        const int count = omp_get_place_num_procs(place);
        if (count > CPU_SETSIZE)
            return;
        omp_get_place_proc_ids(place, processors);
        for (int i = 0; i < count; i++)
            CPU_SET(processors[i], &everywhere);
    }
    if (CPU_COUNT(&everywhere))
        sched_setaffinity(0, sizeof everywhere, &everywhere);
}

static void *help(void *context) {
    struct pool *pool = context;
    thread_index = ++pool->numbered;
    in_loop = true;
    leave_callers_place();
    for (uint32_t wanted; (wanted = atomic_load(&pool->wanted.value)) != DISMISSED;)
        if (thread_index >= wanted)
            rq_await_change(&pool->wanted, wanted);
        else if (rq_await_change(&pool->unclaimed, 0) != DISMISSED)
            take_steps(pool);
    return NULL;
}

static void announce(rq_awaited *awaited, uint32_t value) {
    if (atomic_load(&awaited->value) == value)
        return;
    atomic_store(&awaited->value, value);
    rq_wake(awaited, RQ_MAX_THREADS);
}

static void dismiss(void *context) {
    struct pool *pool = context;
    announce(&pool->wanted, DISMISSED);
    announce(&pool->unclaimed, DISMISSED);
    while (pool->started)
        pthread_join(pool->helpers[--pool->started], NULL);
    *pool = (struct pool){0};
}

/* A child inherits no threads, so both sides start theirs anew. */
static void before_fork(void) {
    if (!in_loop)
        dismiss(&own_pool);
}

static void prepare_process(void) {
    quota = getenv("OMP_NUM_THREADS") ? SIZE_MAX : rq_cgroup_processors("");
    can_dismiss = pthread_key_create(&at_thread_exit, dismiss) == 0 &&
                  pthread_atfork(before_fork, NULL, NULL) == 0;
}

static void resize(struct pool *pool, size_t size) {
    dismiss(pool);
    pool->size = size;
    if (pthread_setspecific(at_thread_exit, pool) == 0)
        while (pool->started + 1 < size &&
               pthread_create(&pool->helpers[pool->started], NULL, help, pool) == 0)
            pool->started++;
}

size_t rq_threads(void) {
    pthread_once(&once, prepare_process);
    if (in_loop || omp_in_parallel() || !can_dismiss)
        return 1;
    return rq_min(chosen_count ? chosen_count : rq_min((size_t)omp_get_max_threads(), quota),
                  RQ_MAX_THREADS);
}

size_t rq_set_threads(size_t count) {
    const size_t before = chosen_count;
    chosen_count = count;
    return before;
}

size_t rq_thread_index(void) {
    return thread_index;
}

static void run_alone(size_t count, rq_step *step, void *context) {
    const size_t outer_index = thread_index;
    thread_index = 0;
    for (size_t index = 0; index < count; index++)
        step(context, index);
    thread_index = outer_index;
}

static void run_together(struct pool *pool, uint32_t threads, uint32_t count, bool in_runs,
                         rq_step *step, void *context) {
    announce(&pool->wanted, threads);
    atomic_store_explicit(&pool->unfinished.value, count, memory_order_relaxed);
    pool->count = count;
    pool->step = step;
    pool->context = context;
    atomic_store_explicit(&pool->sharers, in_runs ? threads : 0, memory_order_relaxed);
    atomic_store(&pool->unclaimed.value, count);
    rq_wake(&pool->unclaimed, count - 1);
    in_loop = true;
    take_steps(pool);
    rq_await(&pool->unfinished, 0);
    in_loop = false;
}

void rq_share_steps(size_t count, bool in_runs, rq_step *step, void *context) {
    const size_t threads = count > 1 && count < DISMISSED ? rq_threads() : 1;
    if (threads == 1) {
        run_alone(count, step, context);
        return;
    }
    struct pool *pool = &own_pool;
    if (pool->size != threads)
        resize(pool, threads);
    const size_t wanted = in_runs ? rq_crowding_begin(&pool->crowding, threads) : threads;
    run_together(pool, (uint32_t)wanted, (uint32_t)count, in_runs, step, context);
    if (in_runs)
        rq_crowding_end(&pool->crowding, threads);
}
