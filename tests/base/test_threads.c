/* Loops on the helping threads, and how many of those there are. */
#include "tests/unit.h"

#include <dirent.h>
#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/crowding.h"
#include "base/parallel.h"
#include "base/waiting.h"

enum { STEPS = 1000, DEADLINE_SECONDS = 120 };

struct tally {
    size_t threads;
    atomic_int visits[STEPS], strays;
};

static void visit(void *context, size_t index) {
    struct tally *tally = context;
    tally->visits[index]++;
    tally->strays += rq_thread_index() >= tally->threads;
}

static bool visits_each_once(size_t count, bool in_runs) {
    struct tally tally = {.threads = rq_threads()};
    rq_share_steps(count, in_runs, visit, &tally);
    for (size_t i = 0; i < STEPS; i++)
        tally.strays += tally.visits[i] != (i < count);
    return !tally.strays;
}

static void each_step_is_taken_once(void **state) {
    (void)state;
    for (size_t threads = 1; threads < 10; threads += 2) {
        rq_set_threads(threads);
        for (size_t count = 0; count < STEPS; count += 1 + count / 16)
            assert_true(visits_each_once(count, true) && visits_each_once(count, false));
    }
}

static void nest(void *context, size_t index) {
    const size_t own = rq_thread_index();
    *(atomic_int *)context +=
        rq_threads() != 1 || !visits_each_once(index, true) || rq_thread_index() != own;
}

static void an_inner_loop_stays_on_its_thread(void **state) {
    (void)state;
    atomic_int wrong = 0;
    rq_set_threads(4);
    rq_parallel_each(200, nest, &wrong);
    assert_int_equal(wrong, 0);
}

struct order {
    size_t held[4], next;
};

static bool take_band(void *context, size_t index, rq_error *error) {
    ((struct order *)context)->held[rq_thread_index()] = index;
    return index < 700 || index % 2 == 0 || rq_fail(error, "%zu", index);
}

static bool record_band(void *context, size_t index, rq_error *error) {
    struct order *order = context;
    return (order->held[rq_thread_index()] == index && order->next++ == index) ||
           rq_fail(error, "out of turn");
}

static void turns_come_in_order_up_to_the_first_failure(void **state) {
    (void)state;
    struct order order = {0};
    rq_error error;
    rq_set_threads(RQ_COUNT(order.held));
    assert_false(rq_parallel_ordered(STEPS, take_band, record_band, &order, &error));
    assert_string_equal(error.message, "701");
    assert_int_equal(order.next, 701);
}

struct meeting {
    pthread_barrier_t barrier;
    pthread_t threads[2];
};

static void meet(void *context, size_t index) {
    (void)index;
    struct meeting *meeting = context;
    meeting->threads[rq_thread_index()] = pthread_self();
    pthread_barrier_wait(&meeting->barrier);
}

/* Its loop ends only if a second thread takes part. */
static pthread_t find_helper(void) {
    struct meeting meeting;
    pthread_barrier_init(&meeting.barrier, NULL, 2);
    rq_set_threads(2);
    rq_share_steps(2, false, meet, &meeting);
    pthread_barrier_destroy(&meeting.barrier);
    return meeting.threads[1];
}

static sem_t frozen, thawed;

static void freeze(int signal_number) {
    (void)signal_number;
    sem_post(&frozen);
    sem_wait(&thawed);
}

static void a_helper_without_a_core_holds_nothing_up(void **state) {
    (void)state;
    sem_init(&frozen, 0, 0);
    sem_init(&thawed, 0, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = freeze}, NULL);
    pthread_kill(find_helper(), SIGUSR1);
    sem_wait(&frozen);
    const bool finished = visits_each_once(STEPS, true) && visits_each_once(STEPS, false);
    sem_post(&thawed);
    assert_true(finished);
}

static void *await_one(void *awaited) {
    rq_await(awaited, 1);
    return NULL;
}

static void a_waiter_goes_to_sleep_and_is_woken(void **state) {
    (void)state;
    static rq_awaited awaited;
    pthread_t waiter;
    assert_int_equal(pthread_create(&waiter, NULL, await_one, &awaited), 0);
    while (!awaited.sleepers)
        usleep(100);
    awaited.value = 1;
    rq_wake(&awaited, 1);
    assert_int_equal(pthread_join(waiter, NULL), 0);
}

static size_t threads_in_process(void) {
    DIR *tasks = opendir("/proc/self/task");
    size_t count = 0;
    while (readdir(tasks))
        count++;
    closedir(tasks);
    return count;
}

static void *call_with_helpers(void *result) {
    rq_set_threads(6);
    *(bool *)result = visits_each_once(STEPS, true);
    return NULL;
}

static void callers_have_helpers_that_end_with_them(void **state) {
    (void)state;
    const size_t before = threads_in_process();
    pthread_t callers[3];
    bool results[RQ_COUNT(callers)];
    for (size_t i = 0; i < RQ_COUNT(callers); i++)
        assert_int_equal(pthread_create(&callers[i], NULL, call_with_helpers, &results[i]), 0);
    for (size_t i = 0; i < RQ_COUNT(callers); i++)
        assert_true(pthread_join(callers[i], NULL) == 0 && results[i]);
    while (threads_in_process() > before) /* the kernel lists a thread for a moment longer */
        usleep(100);
}

static void both_sides_of_a_fork_have_helpers(void **state) {
    (void)state;
    find_helper();
    const pid_t child = fork();
    alarm(DEADLINE_SECONDS);
    find_helper();
    if (!child)
        _exit(0);
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
}

static void the_hosts_openmp_is_heeded_and_left_alone(void **state) {
    (void)state;
    omp_set_num_threads(1);
    rq_set_threads(5);
    assert_true(visits_each_once(STEPS, true));
    assert_int_equal(omp_get_max_threads(), 1);
    assert_int_equal(rq_set_threads(0), 5);
    assert_int_equal(rq_threads(), 1);
}

/* The mean number of threads over ten seconds of trials. Past `cores` of them, loops stall. */
static double threads_beside(rq_crowding *crowding, size_t cores, size_t loops, double *now) {
    enum { THREADS = 16, TRIALS = 400 };
    double total = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        const size_t threads = THREADS - crowding->aside;
        crowding->spent = (rq_clocks){0.025, threads > cores ? 0.013 : 0.025};
        crowding->loops = loops;
        rq_crowding_judge(crowding, THREADS, *now += 0.025);
        total += (double)threads;
    }
    return total / TRIALS;
}

static void threads_follow_the_free_cores(void **state) {
    (void)state;
    rq_crowding crowding = {0};
    double now = 0;
    const size_t cores[] = {16, 1, 16, 8, 15, 1};
    for (size_t i = 0; i < RQ_COUNT(cores); i++) {
        threads_beside(&crowding, cores[i], 500, &now);
        const double threads = threads_beside(&crowding, cores[i], 500, &now);
        assert_float_equal(threads, (double)cores[i], (double)cores[i] / 8);
    }
}

static void long_loops_keep_their_threads(void **state) {
    (void)state;
    assert_true(threads_beside(&(rq_crowding){0}, 1, 2, &(double){0}) == 16);
}

int main(void) {
    alarm(DEADLINE_SECONDS); /* a fault here is a hang */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_step_is_taken_once),
        cmocka_unit_test(an_inner_loop_stays_on_its_thread),
        cmocka_unit_test(turns_come_in_order_up_to_the_first_failure),
        cmocka_unit_test(a_helper_without_a_core_holds_nothing_up),
        cmocka_unit_test(a_waiter_goes_to_sleep_and_is_woken),
        cmocka_unit_test(callers_have_helpers_that_end_with_them),
        cmocka_unit_test(both_sides_of_a_fork_have_helpers),
        cmocka_unit_test(the_hosts_openmp_is_heeded_and_left_alone),
        cmocka_unit_test(threads_follow_the_free_cores),
        cmocka_unit_test(long_loops_keep_their_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
