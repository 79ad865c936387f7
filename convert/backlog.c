#include "convert/backlog.h"

#include <pthread.h>

#include "base/arena.h"
#include "base/parallel.h"

struct place {
    enum { FREE, IN_HAND, READY } state;
    size_t index;
};

struct backlog {
    rq_placed_task *make, *take;
    void *context;
    struct place *places;
    size_t place_count;

    pthread_mutex_t lock; /* of the places and of all below */
    pthread_cond_t has_room;
    size_t next;   /* the index to take */
    size_t failed; /* the lowest index that has, or the count */
};

/* NULL once an earlier index has failed. */
static struct place *await_place(struct backlog *backlog, size_t index) {
    struct place *own = backlog->places + rq_thread_index() * RQ_PLACES_A_THREAD;
    for (; index < backlog->failed; pthread_cond_wait(&backlog->has_room, &backlog->lock))
        for (struct place *place = own; place < own + RQ_PLACES_A_THREAD; place++)
            if (place->state == FREE) {
                place->index = index;
                return place;
            }
    return NULL;
}

static struct place *next_in_turn(const struct backlog *backlog) {
    for (size_t i = 0; i < backlog->place_count; i++)
        if (backlog->places[i].state == READY && backlog->places[i].index == backlog->next)
            return &backlog->places[i];
    return NULL;
}

/* Gives up the lock meanwhile. A place that has failed stays in hand, so no later one is taken. */
static bool work_on(struct backlog *backlog, rq_placed_task *task, struct place *place,
                    rq_error *error) {
    place->state = IN_HAND;
    pthread_mutex_unlock(&backlog->lock);
    const bool ok = task(backlog->context, place->index, (size_t)(place - backlog->places), error);
    pthread_mutex_lock(&backlog->lock);
    if (!ok && place->index < backlog->failed) {
        backlog->failed = place->index;
        pthread_cond_broadcast(&backlog->has_room);
    }
    return ok;
}

static bool take_step(void *context, size_t index, rq_error *error) {
    struct backlog *backlog = context;
    pthread_mutex_lock(&backlog->lock);
    struct place *place = await_place(backlog, index);
    bool ok = !place || work_on(backlog, backlog->make, place, error);
    if (ok && place)
        place->state = READY;
    while (ok && (place = next_in_turn(backlog)) &&
           (ok = work_on(backlog, backlog->take, place, error))) {
        place->state = FREE;
        backlog->next++;
        pthread_cond_broadcast(&backlog->has_room);
    }
    pthread_mutex_unlock(&backlog->lock);
    return ok;
}

bool rq_parallel_with_backlog(size_t count, rq_placed_task *make, rq_placed_task *take,
                              void *context, rq_error *error) {
    rq_arena arena = {0};
    const size_t place_count = rq_threads() * RQ_PLACES_A_THREAD;
    struct backlog backlog = {make,
                              take,
                              context,
                              rq_arena_alloc(&arena, place_count, sizeof(struct place), error),
                              place_count,
                              PTHREAD_MUTEX_INITIALIZER,
                              PTHREAD_COND_INITIALIZER,
                              .failed = count};
    const bool ok = backlog.places && rq_parallel_for(count, take_step, &backlog, error);
    rq_arena_free(&arena);
    return ok;
}
