#include "serve/scheduler.h"

#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "base/threads.h"

/* The end of a prompt that its template may leave out of the next turn's, such as empty reasoning.
 */
enum { TRANSIENT_TOKENS = 4 };
/* A cache is taken for its beginning alone if that is this many times as long as the rest. */
enum { WORTHY_SHARE = 4 };

typedef struct slot {
    rq_sequence *sequence;
    rq_task_group *group; /* NULL while it is free */
    rq_text_task *task;
    uint64_t turn; /* when it was last given out */
} slot;

struct rq_scheduler {
    rq_arena arena;
    pthread_t thread;
    size_t threads, queue;
    rq_sequence **batch;

    pthread_mutex_t lock; /* for the rest, and the groups' own counts */
    pthread_cond_t has_work, has_stepped;
    slot *slots;
    size_t slot_count;
    uint64_t turns;
    rq_task_group *groups; /* the oldest first */
    bool is_stopping;
};

static void drop_tasks(rq_task_group *group) {
    group->started = group->count;
    for (size_t i = 0; i < group->count; i++)
        group->tasks[i].is_dropped = true;
}

static void fail_group(rq_task_group *group, const rq_error *error) {
    if (!group->has_failed)
        group->failure = *error;
    group->has_failed = true;
    drop_tasks(group);
    sem_post(&group->news);
}

static void release(slot *place) {
    place->sequence->end = RQ_ENDED_EARLY;
    place->group->running--;
    place->group = NULL;
}

/* The one with the fewest slots, so that a large batch of prompts keeps no one else waiting. */
static rq_task_group *next_group(const rq_scheduler *self) {
    rq_task_group *best = NULL;
    for (rq_task_group *group = self->groups; group; group = group->next)
        if (group->started < group->count && (!best || group->running < best->running))
            best = group;
    return best;
}

/* Conversations share their opening, which is no reason for one to take another's cache. */
typedef enum fit { HOLDS_ANOTHER, HOLDS_MUCH_OF_IT, IS_EMPTY, HOLDS_LAST_TURN } fit;

static fit fit_of(const rq_sequence *sequence, size_t shared) {
    if (shared > TRANSIENT_TOKENS && shared + TRANSIENT_TOKENS >= sequence->request.prompt.count)
        return HOLDS_LAST_TURN;
    if (!sequence->cached)
        return IS_EMPTY;
    return shared >= WORTHY_SHARE * (sequence->cached - shared) ? HOLDS_MUCH_OF_IT : HOLDS_ANOTHER;
}

/* The best fit, then the most tokens kept where it fits at all, and then the longest unused. */
static slot *choose_slot(const rq_scheduler *self, const rq_request *request) {
    slot *best = NULL;
    uint64_t best_worth = 0;
    for (slot *place = self->slots; place < self->slots + self->slot_count; place++) {
        if (place->group)
            continue;
        const size_t shared = rq_sequence_reusable(place->sequence, request);
        const fit kind = fit_of(place->sequence, shared);
        const uint64_t worth = kind == HOLDS_ANOTHER ? 0 : (uint64_t)kind << 32 | shared;
        if (!best || worth > best_worth || (worth == best_worth && place->turn < best->turn)) {
            best = place;
            best_worth = worth;
        }
    }
    return best;
}

static void admit(rq_scheduler *self) {
    for (rq_task_group *group; (group = next_group(self));) {
        rq_text_task *task = &group->tasks[group->started];
        slot *place = choose_slot(self, &task->request);
        if (!place)
            return;
        *place = (slot){place->sequence, group, task, ++self->turns};
        group->started++;
        group->running++;
        rq_error error;
        if (!rq_task_start(task, place->sequence, &error)) {
            fail_group(group, &error);
            release(place);
        }
    }
}

/* Prompts are read in the order in which they came. */
static size_t gather(const rq_scheduler *self) {
    size_t count = 0;
    for (const rq_task_group *group = self->groups; group; group = group->next)
        for (size_t i = 0; group->running && i < self->slot_count; i++)
            if (self->slots[i].group == group)
                self->batch[count++] = self->slots[i].sequence;
    return count;
}

/* `failure` is NULL after a step that succeeded. */
static void hand_out(slot *place, const rq_error *failure) {
    rq_text_task *task = place->task;
    const size_t before = task->count;
    if (failure)
        fail_group(place->group, failure);
    else
        rq_task_collect(task);
    if (task->end != RQ_NOT_ENDED || (task->count > before && place->group->wants_each_token))
        sem_post(&place->group->news);
    if (task->end != RQ_NOT_ENDED || task->is_dropped)
        release(place);
}

static void *run(void *context) {
    rq_scheduler *self = context;
    rq_set_threads(self->threads);
    pthread_mutex_lock(&self->lock);
    for (;;) {
        admit(self);
        const size_t count = gather(self);
        if (!count && self->is_stopping)
            break;
        if (!count) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        rq_error error;
        const bool ok = rq_sequences_step(self->batch, count, &error);
        pthread_mutex_lock(&self->lock);
        for (size_t i = 0; i < self->slot_count; i++)
            if (self->slots[i].group)
                hand_out(&self->slots[i], ok ? NULL : &error);
        pthread_cond_broadcast(&self->has_stepped);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* On the host, a cache is taken as it fills, so opening one does not show whether it fits. */
static size_t slots_that_fit(const rq_model *model, size_t wanted, const rq_observer *observer) {
    const uint64_t each = rq_host_cache_bytes(&model->architecture, model->context);
    if (model->backend->memory.follow || !each)
        return wanted;
    const uint64_t available = rq_available_memory(), fitting = rq_max(available / each, 1);
    if (fitting < wanted)
        rq_warn(observer,
                "only %zu of %zu slots fit: each takes %s when it is full, and %s is available; a "
                "shorter --context gives more",
                (size_t)fitting, wanted, rq_size_label(each).text, rq_size_label(available).text);
    return rq_min(fitting, wanted);
}

static bool open_slots(rq_scheduler *self, rq_model *model, size_t wanted,
                       const rq_observer *observer, rq_error *error) {
    wanted = slots_that_fit(model, wanted, observer);
    self->slots = rq_arena_alloc(&self->arena, wanted, sizeof *self->slots, error);
    self->batch = rq_arena_alloc(&self->arena, wanted, sizeof(rq_sequence *), error);
    if (!self->slots || !self->batch)
        return false;
    while (self->slot_count < wanted &&
           (self->slots[self->slot_count].sequence = rq_sequence_open(model, error)))
        self->slot_count++;
    if (self->slot_count && self->slot_count < wanted)
        rq_warn(observer, "only %zu of %zu slots fit: %s", self->slot_count, wanted,
                error->message);
    return self->slot_count;
}

static void free_scheduler(rq_scheduler *self) {
    for (size_t i = 0; i < self->slot_count; i++)
        rq_sequence_close(self->slots[i].sequence);
    rq_arena_free(&self->arena);
}

rq_scheduler *rq_scheduler_open(rq_model *model, size_t slots, size_t queue,
                                const rq_observer *observer, rq_error *error) {
    rq_arena arena = {0};
    rq_scheduler *self = rq_arena_alloc(&arena, 1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (rq_scheduler){.arena = arena,
                           .threads = rq_threads(),
                           .queue = queue,
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .has_work = PTHREAD_COND_INITIALIZER,
                           .has_stepped = PTHREAD_COND_INITIALIZER};
    if (open_slots(self, model, slots, observer, error)) {
        const int failure = pthread_create(&self->thread, NULL, run, self);
        if (!failure)
            return self;
        rq_fail(error, "cannot start a thread: %s", strerror(failure));
    }
    free_scheduler(self);
    return NULL;
}

static const rq_error stopping = {RQ_CANCELLED, "the server is stopping"};

void rq_scheduler_stop(rq_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    scheduler->is_stopping = true;
    for (rq_task_group *group = scheduler->groups; group; group = group->next)
        fail_group(group, &stopping);
    pthread_cond_signal(&scheduler->has_work);
    pthread_mutex_unlock(&scheduler->lock);
}

void rq_scheduler_close(rq_scheduler *scheduler) {
    if (!scheduler)
        return;
    rq_scheduler_stop(scheduler);
    pthread_join(scheduler->thread, NULL);
    free_scheduler(scheduler);
}

static rq_scheduler_load measure(const rq_scheduler *self) {
    rq_scheduler_load load = {.slots = self->slot_count};
    for (const rq_task_group *group = self->groups; group; group = group->next) {
        load.busy += group->running;
        load.waiting += !group->started;
    }
    return load;
}

rq_scheduler_load rq_scheduler_load_of(rq_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    const rq_scheduler_load load = measure(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
    return load;
}

bool rq_scheduler_submit(rq_scheduler *scheduler, rq_task_group *group) {
    pthread_mutex_lock(&scheduler->lock);
    const rq_scheduler_load load = measure(scheduler);
    const bool has_room = load.busy + load.waiting < load.slots + scheduler->queue;
    if (has_room) {
        sem_init(&group->news, 0, 0);
        rq_task_group **last = &scheduler->groups;
        while (*last)
            last = &(*last)->next;
        *last = group;
        if (scheduler->is_stopping)
            fail_group(group, &stopping);
        pthread_cond_signal(&scheduler->has_work);
    }
    pthread_mutex_unlock(&scheduler->lock);
    return has_room;
}

void rq_scheduler_withdraw(rq_scheduler *scheduler, rq_task_group *group) {
    pthread_mutex_lock(&scheduler->lock);
    drop_tasks(group);
    while (group->running)
        pthread_cond_wait(&scheduler->has_stepped, &scheduler->lock);
    rq_task_group **link = &scheduler->groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    pthread_mutex_unlock(&scheduler->lock);
    sem_destroy(&group->news);
}

void rq_await_news(rq_task_group *group, double seconds) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    const long nanoseconds = until.tv_nsec + (long)(seconds * 1e9);
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    sem_clockwait(&group->news, CLOCK_MONOTONIC, &until);
}
