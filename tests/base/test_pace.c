/* The time left, on stages that follow a made-up clock. */
#include <math.h>

#include "base/pace.h"
#include "tests/unit.h"

enum { STEPS = 1000, STEP_BYTES = 1000000 };

/* A stage of even steps, after a slow start that reports next to nothing. */
static void check_stage(double start_seconds, int start_steps, double seconds) {
    const uint64_t total = (uint64_t)start_steps + (uint64_t)STEPS * STEP_BYTES;
    rq_pace pace = {0};
    for (int i = 1; i <= start_steps; i++)
        assert_true(isnan(rq_pace_seconds_left(&pace, 100 + start_seconds * i / start_steps,
                                               (uint64_t)i, total)));
    int told = 0;
    for (int i = 1; i < STEPS; i++) {
        const double truth = seconds * (STEPS - i) / STEPS;
        const double left =
            rq_pace_seconds_left(&pace, 100 + start_seconds + seconds - truth,
                                 (uint64_t)start_steps + (uint64_t)i * STEP_BYTES, total);
        told += !isnan(left);
        assert_true(isnan(left) || (left > truth / 2 && left < truth * 2));
    }
    assert_true(told > STEPS * 9 / 10);
}

static void long_preparations_do_not_count(void **state) {
    (void)state;
    check_stage(30, 1, 60);
}

static void tiny_first_steps_are_not_taken_for_the_pace(void **state) {
    (void)state;
    check_stage(1, 20, 60);
}

static void a_stage_of_days_is_told_within_minutes(void **state) {
    (void)state;
    rq_pace pace = {0};
    rq_pace_seconds_left(&pace, 1, 1, 200000);
    assert_true(rq_pace_seconds_left(&pace, 101, 101, 200000) == 200000 - 101);
}

static void work_that_was_resumed_is_not_taken_for_speed(void **state) {
    (void)state;
    rq_pace pace = {0};
    rq_pace_seconds_left(&pace, 0.1, 800, 1000);
    assert_true(rq_pace_seconds_left(&pace, 50.1, 850, 1000) > 149);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(long_preparations_do_not_count),
        cmocka_unit_test(tiny_first_steps_are_not_taken_for_the_pace),
        cmocka_unit_test(a_stage_of_days_is_told_within_minutes),
        cmocka_unit_test(work_that_was_resumed_is_not_taken_for_speed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
