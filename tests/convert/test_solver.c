/* The solver, through a rounder that checks each value that it is asked for against the least
 * squares solution in f64. */
#include "tests/unit.h"

#include "base/random.h"
#include "convert/calibration/solve.h"
#include "formats/view.h"
#include "quant/codec.h"
#include "quant/rounder.h"

enum { COLS = 96, ROWS = 2, ROW = 1, INPUTS = 300 };

static rq_hessian hessian;
static rq_rounder rounder;
static float weights[ROWS][COLS];

/* Of the row that is watched. */
static struct {
    bool is_fitted[COLS], is_rounded[COLS];
    double errors[COLS];
    size_t fitted, rounded;
} seen;

/* The errors that would cost least in the columns that are not yet rounded, by elimination. */
static void find_best_errors(double best[COLS]) {
    static double system[COLS][COLS + 1];
    for (size_t i = 0; i < COLS; i++) {
        for (size_t j = 0; j < COLS; j++)
            system[i][j] = seen.is_rounded[i] ? (double)(i == j) : hessian.values[i * COLS + j];
        system[i][COLS] = seen.is_rounded[i] ? seen.errors[i] : 0;
    }
    for (size_t pivot = 0; pivot < COLS; pivot++)
        for (size_t i = 0; i < COLS; i++) {
            const double times = i == pivot ? 0 : system[i][pivot] / system[pivot][pivot];
            for (size_t j = pivot; j <= COLS; j++)
                system[i][j] -= times * system[pivot][j];
        }
    for (size_t i = 0; i < COLS; i++)
        best[i] = system[i][COLS] / system[i][i];
}

static void check_values(size_t first, size_t count, const rq_lanes *values) {
    double best[COLS];
    find_best_errors(best);
    for (size_t k = 0; k < count; k++)
        assert_true(fabs(weights[ROW][first + k] + best[first + k] - values[k][ROW]) < 1e-4);
}

static void fit(const rq_row_block *block, size_t first, size_t count, const rq_lanes *values,
                const float *costs) {
    (void)block;
    assert_int_equal(count, rounder.fit_cols ? rounder.fit_cols : COLS);
    assert_int_equal(first % count, 0);
    assert_int_equal(seen.rounded, seen.fitted); /* the block before it is finished */
    check_values(first, count, values);
    for (size_t k = 0; k < count; k++) {
        const float energy = hessian.values[(first + k) * (COLS + 1)];
        assert_true(costs[k] > 0 && costs[k] <= energy * 1.0001f);
        seen.is_fitted[first + k] = true;
    }
    seen.fitted += count;
}

static void round_to_halves(const rq_row_block *block, size_t first, rq_lanes *values) {
    (void)block;
    const size_t count = rounder.round_cols;
    const bool is_polish = seen.rounded == COLS;
    assert_true(first % count == 0 && seen.is_fitted[first]);
    assert_true(seen.is_rounded[first] == is_polish);
    if (!is_polish)
        check_values(first, count, values);
    for (size_t k = 0; k < count; k++) {
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
            values[k][r] = rintf(2 * values[k][r]) / 2;
        seen.errors[first + k] = values[k][ROW] - weights[ROW][first + k];
        seen.is_rounded[first + k] = true;
    }
    seen.rounded += is_polish ? 0 : count;
}

static void store(const rq_row_block *block) {
    (void)block;
}

/* Each column shares much with the one seven before it, and their energies differ. */
static void add_inputs(rq_random *random) {
    static float inputs[INPUTS][COLS];
    for (size_t t = 0; t < INPUTS; t++)
        for (size_t k = 0; k < COLS; k++)
            inputs[t][k] = rq_random_normal(random) * (float)(1 + k * 5 % 11) +
                           (k < 7 ? 0 : 0.8f * inputs[t][k - 7]);
    assert_true(rq_hessian_add(&hessian, inputs[0], NULL, INPUTS, &(rq_error){0}));
}

static void each_step_is_aimed_at_the_best_values_left(void **state) {
    (void)state;
    rq_random random = {1};
    rq_arena arena = {0};
    rq_error error;
    rq_effort effort = rq_effort_begin(NULL, "solving", 1, 1);
    assert_true(rq_hessian_begin(&hessian, COLS, 0, false, rq_openblas, &effort, &arena, &error));
    add_inputs(&random);
    for (size_t i = 0; i < (size_t)ROWS * COLS; i++)
        weights[i / COLS][i % COLS] = rq_random_normal(&random);
    const rq_band floats = {rq_plain_encoding(RQ_F32), 0, ROWS, COLS, {weights}};
    const rq_tensor matrix =
        rq_tensor_in_memory(&(rq_tensor){.name = "weight", .shape = {2, {ROWS, COLS}}}, &floats);
    rq_codec codec = rq_int8;
    codec.rounder = &rounder;
    rq_band band = new_band((rq_encoding){&codec, 32}, ROWS, COLS, 0);

    /* As for a grid, a K-quant, a block code and both. One Hessian serves them all. */
    static const rq_ordering kinds[] = {{0, 1}, {48, 1}, {0, 4}, {32, 8}, {0, 1}};
    for (size_t i = 0; i < RQ_COUNT(kinds); i++) {
        rounder = (rq_rounder){kinds[i].block, kinds[i].run, .fit = fit, .round = round_to_halves,
                               .store = store};
        memset(&seen, 0, sizeof seen);
        assert_true(rq_solve(&matrix, &hessian, &band, &error));
        assert_int_equal(seen.rounded, COLS);
    }
    free_band(&band);
    rq_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_step_is_aimed_at_the_best_values_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
