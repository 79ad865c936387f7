/* The threads that call OpenBLAS, which crashes when it has too few buffers, and its own. */
#include <cblas.h>
#include <glob.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/dense.h"
#include "base/openblas.h"
#include "base/threads.h"
#include "tests/unit.h"

static atomic_int inside, most_inside;

/* Stands in for OpenBLAS's, and stays long enough for every thread to arrive. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
void cblas_sgemm(const enum CBLAS_ORDER Order, const enum CBLAS_TRANSPOSE TransA,
                 const enum CBLAS_TRANSPOSE TransB, const blasint M, const blasint N,
                 const blasint K, const float alpha, const float *A, const blasint lda,
                 const float *B, const blasint ldb, const float beta, float *C, const blasint ldc) {
    const int now = ++inside;
    for (int most = most_inside; most < now;)
        atomic_compare_exchange_weak(&most_inside, &most, now);
    usleep(50000);
    inside--;
}

static void fewer_threads_call_than_it_was_built_for(void **state) {
    (void)state;
    enum { SIDE = 96 * 24 };
    const char *limit = strstr(openblas_get_config(), "MAX_THREADS=");
    assert_non_null(limit);
    const size_t built_for = strtoul(strchr(limit, '=') + 1, NULL, 10);
    float *values = malloc(sizeof(float[SIDE][SIDE]));
    const rq_dense matrix = rq_dense_of(values, SIDE, SIDE);
    rq_set_threads(2 * built_for);
    rq_gemm(matrix, 1, matrix, matrix, false);
    assert_in_range(most_inside, 2, built_for - 1);
    free(values);
}

/* The kernel lists a joined thread for a moment longer, so it is the newest that is compared. */
static long newest_thread(void) {
    glob_t threads;
    assert_int_equal(glob("/proc/self/task/*", 0, NULL, &threads), 0);
    long newest = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        const long id = strtol(strrchr(threads.gl_pathv[i], '/') + 1, NULL, 10);
        newest = id > newest ? id : newest;
    }
    globfree(&threads);
    return newest;
}

/* They would spin again, and OpenBLAS ends the process if the system refuses it one. */
static void dismissed_threads_stay_away(void **state) {
    (void)state;
    float value = 1;
    const rq_dense matrix = rq_dense_of(&value, 1, 1);
    rq_dismiss_blas_threads();
    const long before = newest_thread();
    rq_gemm(matrix, 1, matrix, matrix, false);
    assert_in_range(newest_thread(), 1, before);
}

int main(void) {
    setenv("REQUANT_ISA", "scalar", true); /* or our own units might take the products */
    const struct CMUnitTest tests[] = {cmocka_unit_test(dismissed_threads_stay_away),
                                       cmocka_unit_test(fewer_threads_call_than_it_was_built_for)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
