/* Dense algebra in tiles, against plain loops in f64. */
#include "tests/unit.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/half.h"
#include "base/random.h"
#include "base/threads.h"
#include "base/units.h"

static rq_arena arena;
static rq_random generator;
static const rq_algebra *algebra; /* the one under test */

static void gemm_on_f32_units(void *device, rq_dense result, float scale, rq_dense left,
                              rq_dense right, bool add) {
    (void)device;
    rq_units_gemm(rq_f32_units(), (rq_gemm_task){result, left, right, scale, add, false});
}

static void add_gram_on_f32_units(void *device, rq_dense result, float scale, rq_dense factor) {
    (void)device;
    rq_units_gemm(rq_f32_units(),
                  (rq_gemm_task){result, factor, rq_transposed(factor), scale, true, true});
}

/* rq_openblas takes these only where OpenBLAS does not know the processor. */
static const rq_algebra on_f32_units = {.gemm = gemm_on_f32_units,
                                        .add_gram = add_gram_on_f32_units};

/* Its rows do not follow one another. */
static rq_dense random_matrix(size_t rows, size_t cols) {
    float *values = rq_arena_alloc(&arena, rows * (cols + 3), sizeof(float), &(rq_error){0});
    for (size_t i = 0; i < rows * (cols + 3); i++)
        values[i] = (float)rq_random_uniform(&generator) - 0.5f;
    return rq_dense_part(rq_dense_of(values, rows, cols + 3), 0, 2, rows, cols);
}

static float *at(rq_dense matrix, size_t row, size_t col) {
    return rq_dense_part(matrix, row, col, 1, 1).values;
}

static rq_dense copy_of(rq_dense matrix) {
    const rq_dense copy = random_matrix(matrix.rows, matrix.cols);
    for (size_t row = 0; row < matrix.rows; row++)
        memcpy(at(copy, row, 0), at(matrix, row, 0), matrix.cols * sizeof(float));
    return copy;
}

static double as_factor(float value) {
    const bool rounds = algebra != &rq_openblas && algebra != &on_f32_units;
    return rounds ? rq_bf16_to_float(rq_float_to_bf16(value)) : value;
}

static double product_at(rq_dense left, rq_dense right, size_t row, size_t col, size_t inner) {
    double sum = 0;
    for (size_t k = 0; k < inner; k++)
        sum += as_factor(*at(left, row, k)) * as_factor(*at(right, k, col));
    return sum;
}

static void check_product(size_t rows, size_t cols, size_t inner, unsigned form) {
    const rq_dense left =
        form & 1 ? rq_transposed(random_matrix(inner, rows)) : random_matrix(rows, inner);
    const rq_dense right =
        form & 2 ? rq_transposed(random_matrix(cols, inner)) : random_matrix(inner, cols);
    const rq_dense before = random_matrix(rows, cols), result = copy_of(before);
    const bool add = form == 1 || form == 2;
    algebra->gemm(NULL, result, 3, left, right, add);
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++)
            assert_true(fabs(add * *at(before, row, col) +
                             3 * product_at(left, right, row, col, inner) - *at(result, row, col)) <
                        1e-4);
}

static void products_of_any_shape(void **state) {
    (void)state;
    const size_t shapes[][3] = {
        {1, 1, 1}, {1, 9000, 70}, {9000, 1, 70}, {301, 207, 23}, {17, 33, 1031}};
    omp_set_num_threads(3);
    for (unsigned form = 0; form < 4; form++) {
        rq_set_threads(1 + 2 * form);
        for (size_t i = 0; i < RQ_COUNT(shapes); i++)
            check_product(shapes[i][0], shapes[i][1], shapes[i][2], form);
    }
    assert_int_equal(omp_get_max_threads(), 3);
    rq_arena_free(&arena);
}

static void a_gram_matrix_fills_only_its_lower_triangle(void **state) {
    (void)state;
    enum { SIZE = 541, INNER = 17 };
    for (size_t threads = 1; threads < 6; threads += 2) {
        const rq_dense factor = rq_transposed(random_matrix(INNER, SIZE));
        const rq_dense before = random_matrix(SIZE, SIZE), result = copy_of(before);
        rq_set_threads(threads);
        algebra->add_gram(NULL, result, -2, factor);
        for (size_t row = 0; row < SIZE; row++)
            for (size_t col = 0; col < SIZE; col++) {
                const double product = product_at(factor, rq_transposed(factor), row, col, INNER);
                assert_true(fabs(*at(before, row, col) - 2 * product * (col <= row) -
                                 *at(result, row, col)) < 1e-4);
            }
    }
    rq_arena_free(&arena);
}

static void threads_leave_the_same_bits(void **state) {
    (void)state;
    enum { SIZE = 301, INNER = 600 };
    const rq_dense factor = random_matrix(SIZE, INNER), before = random_matrix(SIZE, SIZE);
    rq_dense results[3];
    for (size_t i = 0; i < RQ_COUNT(results); i++) {
        results[i] = copy_of(before);
        rq_set_threads(1 + 3 * i);
        algebra->gemm(NULL, results[i], 0.3f, factor, rq_transposed(factor), true);
        algebra->add_gram(NULL, results[i], 0.7f, factor);
        for (size_t row = 0; row < SIZE; row++)
            assert_memory_equal(at(results[i], row, 0), at(results[0], row, 0),
                                sizeof(float[SIZE]));
    }
    rq_arena_free(&arena);
}

static void a_factor_of_several_blocks_solves_its_system(void **state) {
    (void)state;
    enum { SIZE = 901, COLUMNS = 5 };
    const rq_dense matrix = random_matrix(SIZE, SIZE), wanted = random_matrix(SIZE, COLUMNS);
    for (size_t row = 0; row < SIZE; row++) {
        for (size_t col = 0; col < row; col++)
            *at(matrix, col, row) = *at(matrix, row, col);
        *at(matrix, row, row) = 20; /* past the 17.3 that the rest can take from an eigenvalue */
    }
    const rq_dense lower = copy_of(matrix), solution = copy_of(wanted);
    rq_set_threads(3);
    assert_true(rq_openblas.cholesky(NULL, lower));
    rq_openblas.solve(NULL, lower, solution);
    rq_openblas.solve(NULL, rq_transposed(lower), solution);
    for (size_t row = 0; row < SIZE; row++)
        for (size_t col = 0; col < COLUMNS; col++)
            assert_true(fabs(product_at(matrix, solution, row, col, SIZE) - *at(wanted, row, col)) <
                        1e-4);

    for (size_t row = SIZE - 1; row > 400; row -= 400) {
        *at(matrix, row, row) = -1;
        assert_false(rq_openblas.cholesky(NULL, copy_of(matrix)));
    }
    rq_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest of_openblas[] = {
        cmocka_unit_test(products_of_any_shape),
        cmocka_unit_test(a_gram_matrix_fills_only_its_lower_triangle),
        cmocka_unit_test(a_factor_of_several_blocks_solves_its_system),
    };
    const struct CMUnitTest of_units[] = {
        cmocka_unit_test(products_of_any_shape),
        cmocka_unit_test(a_gram_matrix_fills_only_its_lower_triangle),
        cmocka_unit_test(threads_leave_the_same_bits),
    };
    int failures = 0;
    algebra = &on_f32_units;
    if (rq_f32_units())
        failures += cmocka_run_group_tests(of_units, NULL, NULL);
    algebra = rq_quick_algebra();
    if (rq_bf16_units())
        failures += cmocka_run_group_tests(of_units, NULL, NULL);
    algebra = &rq_openblas;
    if (rq_f32_units())
        failures += cmocka_run_group_tests(of_openblas, NULL, NULL);
    setenv("REQUANT_ISA", "scalar", true); /* which leaves everything to OpenBLAS */
    algebra = rq_quick_algebra();
    failures += algebra != &rq_openblas;
    return failures + cmocka_run_group_tests(of_openblas, NULL, NULL);
}
