/* The loop whose results are taken in order, with steps of uneven length and steps that fail. */
#include <stdatomic.h>
#include <unistd.h>

#include "base/threads.h"
#include "convert/backlog.h"
#include "tests/unit.h"

enum { STEPS = 600, THREADS = 4, NEVER = STEPS };

struct trial {
    size_t bad_make, bad_take; /* the first that fail; so do all after them */
    size_t places[THREADS * RQ_PLACES_A_THREAD];
    size_t taken;
    atomic_bool in_disorder;
};

static bool make(void *context, size_t index, size_t place, rq_error *error) {
    struct trial *trial = context;
    trial->places[place] = index;
    if (index % 50 == 0)
        usleep(1000);
    return index < trial->bad_make || rq_fail(error, "making %zu", index);
}

static bool take(void *context, size_t index, size_t place, rq_error *error) {
    struct trial *trial = context;
    if (index % 70 == 0)
        usleep(1000);
    if (trial->places[place] != index || trial->taken++ != index)
        trial->in_disorder = true;
    return index < trial->bad_take || rq_fail(error, "taking %zu", index);
}

static void check(size_t bad_make, size_t bad_take, size_t taken, const char *message) {
    for (size_t threads = 1; threads <= THREADS; threads++) {
        rq_set_threads(threads);
        struct trial trial = {bad_make, .bad_take = bad_take};
        rq_error error;
        assert_int_equal(rq_parallel_with_backlog(STEPS, make, take, &trial, &error), !message);
        assert_false(trial.in_disorder);
        assert_int_equal(trial.taken, taken);
        if (message)
            assert_string_equal(error.message, message);
    }
}

static void every_result_is_taken_once_and_in_order(void **state) {
    (void)state;
    check(NEVER, NEVER, STEPS, NULL);
}

static void the_first_failure_is_reported_and_nothing_after_it_is_taken(void **state) {
    (void)state;
    check(100, NEVER, 100, "making 100");
    check(103, NEVER, 103, "making 103");
    check(NEVER, 140, 141, "taking 140");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_result_is_taken_once_and_in_order),
        cmocka_unit_test(the_first_failure_is_reported_and_nothing_after_it_is_taken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
