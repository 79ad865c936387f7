#include "base/parallel.h"

#include <pthread.h>

#include "base/waiting.h"

struct loop {
    rq_awaited turn; /* the index whose turn it is */
    rq_task *task, *in_turn;
    void *context;
    atomic_size_t failed; /* the lowest index that did, or the count */
    pthread_mutex_t lock;
    rq_error *error;
};

static void attempt(struct loop *loop, rq_task *task, size_t index) {
    rq_error error;
    if (index >= atomic_load(&loop->failed) || task(loop->context, index, &error))
        return;
    pthread_mutex_lock(&loop->lock);
    if (index < atomic_load(&loop->failed)) {
        atomic_store(&loop->failed, index);
        *loop->error = error;
    }
    pthread_mutex_unlock(&loop->lock);
}

static void take_step(void *context, size_t index) {
    struct loop *loop = context;
    attempt(loop, loop->task, index);
    if (!loop->in_turn)
        return;
    rq_await(&loop->turn, (uint32_t)index);
    attempt(loop, loop->in_turn, index);
    loop->turn.value++;
    rq_wake(&loop->turn, UINT32_MAX);
}

bool rq_parallel_ordered(size_t count, rq_task *task, rq_task *in_turn, void *context,
                         rq_error *error) {
    struct loop loop = {.task = task, in_turn, context, count, PTHREAD_MUTEX_INITIALIZER, error};
    rq_share_steps(count, false, take_step, &loop);
    return atomic_load(&loop.failed) == count;
}

bool rq_parallel_for(size_t count, rq_task *task, void *context, rq_error *error) {
    return rq_parallel_ordered(count, task, NULL, context, error);
}
