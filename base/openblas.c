/* The host's algebra. OpenBLAS does the arithmetic, a tile on each of our threads, and is called
 * from nowhere else: its own threads spin while they wait, and heed no --threads. Products go to
 * our own units where those are quicker. */
#include "base/openblas.h"

#include <cblas.h>
#include <math.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/arith.h"
#include "base/threads.h"
#include "base/units.h"

/* LAPACK's Cholesky factorization, which OpenBLAS has without a C header. */
void spotrf_(const char *triangle, const int *size, float *matrix, const int *stride, int *failed);
/* What OpenBLAS calls before a fork. Setting its number of threads, even to 1, starts them again.
 */
int blas_thread_shutdown_(void) __attribute__((weak));

enum {
    TILE_UNIT = 96,          /* a multiple of the sides of OpenBLAS's kernels */
    TILE_PRODUCTS = 1 << 18, /* fewer are not worth a thread */
    TILES_A_THREAD = 2,
    CHOLESKY_BLOCK = 4 * TILE_UNIT,
    SOLVE_BLOCK = TILE_UNIT,
};

/* Each call takes one of OpenBLAS's buffers, and it crashes when they run out. It has two for each
 * thread that it was built for, and its own threads hold up to half of them. */
static int most_callers(void) {
    static const char key[] = "MAX_THREADS=";
    const char *found = strstr(openblas_get_config(), key);
    const long built_for = found ? strtol(found + strlen(key), NULL, 10) : 0;
    return (int)rq_max((size_t)built_for * 7 / 8, 1); /* the rest are for the host's calls */
}

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_room;
    int callers, limit, hosts_threads;
} blas = {.lock = PTHREAD_MUTEX_INITIALIZER, .has_room = PTHREAD_COND_INITIALIZER};

/* OpenBLAS's OpenMP build takes each caller's own number of threads. Its pthread build has one
 * number for the process, which goes back to the host's when our last call returns. */
static void count_callers(int change) {
    pthread_mutex_lock(&blas.lock);
    if (!blas.limit)
        blas.limit = most_callers();
    while (blas.callers + change > blas.limit)
        pthread_cond_wait(&blas.has_room, &blas.lock);
    if (!blas.callers)
        blas.hosts_threads = openblas_get_num_threads();
    blas.callers += change;
    if (openblas_get_parallel() == OPENBLAS_THREAD && blas.hosts_threads > 1)
        openblas_set_num_threads(blas.callers ? 1 : blas.hosts_threads);
    if (change < 0)
        pthread_cond_signal(&blas.has_room);
    pthread_mutex_unlock(&blas.lock);
}

void rq_dismiss_blas_threads(void) {
    if (!blas_thread_shutdown_ || openblas_get_parallel() != OPENBLAS_THREAD)
        return;
    openblas_set_num_threads(1);
    blas_thread_shutdown_();
}

/* Between these two, OpenBLAS stays on the calling thread. */
static int confine_blas(void) {
    const int openmp_threads = omp_get_max_threads();
    omp_set_num_threads(1);
    count_callers(1);
    return openmp_threads;
}

static void release_blas(int openmp_threads) {
    count_callers(-1);
    omp_set_num_threads(openmp_threads);
}

/* On a processor newer than itself, OpenBLAS may fall back on kernels of half the width. */
static const rq_units *better_units(void) {
    static const char *const with_avx512[] = {"SkylakeX", "Cooperlake", "SapphireRapids"};
    for (size_t i = 0; i < RQ_COUNT(with_avx512); i++)
        if (strcasecmp(openblas_get_corename(), with_avx512[i]) == 0)
            return NULL;
    return rq_f32_units();
}

struct tiling {
    rq_gemm_task task;
    size_t height, width;
};

static CBLAS_TRANSPOSE order_of(rq_dense matrix) {
    return matrix.transposed ? CblasTrans : CblasNoTrans;
}

static void multiply_tile(void *context, size_t index) {
    const struct tiling *t = context;
    const rq_gemm_task *p = &t->task;
    const size_t across = rq_ceil_div(p->result.cols, t->width), inner = p->left.cols;
    const size_t row = index / across * t->height, col = index % across * t->width;
    const size_t rows = rq_min(t->height, p->result.rows - row);
    const size_t cols = rq_min(t->width, p->result.cols - col);
    const rq_dense result = rq_dense_part(p->result, row, col, rows, cols);
    const rq_dense left = rq_dense_part(p->left, row, 0, rows, inner);
    const rq_dense right = rq_dense_part(p->right, 0, col, inner, cols);
    const int saved = confine_blas();
    if (!p->lower || col < row)
        cblas_sgemm(CblasRowMajor, order_of(left), order_of(right), (int)rows, (int)cols,
                    (int)inner, p->scale, left.values, (int)left.stride, right.values,
                    (int)right.stride, p->add, result.values, (int)result.stride);
    else if (col == row)
        cblas_ssyrk(CblasRowMajor, CblasLower, order_of(left), (int)rows, (int)inner, p->scale,
                    left.values, (int)left.stride, p->add, result.values, (int)result.stride);
    release_blas(saved);
}

/* The side of each of so many pieces. */
static size_t cut(size_t size, size_t pieces) {
    return rq_round_up(rq_ceil_div(size, rq_max(pieces, 1)), TILE_UNIT);
}

/* Each tile packs its own copy of the factors, so tiles are few and nearly square. */
static struct tiling tiling_of(rq_gemm_task task) {
    const size_t rows = task.result.rows, cols = task.result.cols, threads = rq_threads();
    if (task.lower) {
        const size_t side =
            cut(rows, (size_t)sqrt((double)(threads > 1 ? 4 * TILES_A_THREAD * threads : 1)));
        return (struct tiling){task, side, side};
    }
    const size_t tiles = rq_min(threads > 1 ? TILES_A_THREAD * threads : 1,
                                rq_ceil_div(rows * cols * task.left.cols, TILE_PRODUCTS));
    const size_t down = (size_t)sqrt((double)(tiles * rows) / (double)cols);
    const size_t height = cut(rows, rq_min(down, tiles));
    return (struct tiling){task, height, cut(cols, rq_ceil_div(tiles, rq_ceil_div(rows, height)))};
}

/* Without units, OpenBLAS does it. */
static void multiply(const rq_units *units, rq_gemm_task task) {
    const size_t rows = task.result.rows, cols = task.result.cols;
    if (units) {
        rq_units_gemm(units, task);
    } else if (rows && cols) {
        struct tiling t = tiling_of(task);
        const bool in_runs = !task.lower; /* a triangle's runs would be uneven */
        rq_share_steps(rq_ceil_div(rows, t.height) * rq_ceil_div(cols, t.width), in_runs,
                       multiply_tile, &t);
    }
}

static void gemm(void *device, rq_dense result, float scale, rq_dense left, rq_dense right,
                 bool add) {
    (void)device;
    multiply(better_units(), (rq_gemm_task){result, left, right, scale, add, false});
}

static void add_gram(void *device, rq_dense result, float scale, rq_dense factor) {
    (void)device;
    multiply(better_units(),
             (rq_gemm_task){result, factor, rq_transposed(factor), scale, true, true});
}

struct elimination {
    rq_dense corner, below;
};

static void eliminate_rows(void *context, size_t index) {
    const struct elimination *e = context;
    const size_t first = index * CHOLESKY_BLOCK;
    const rq_dense rows = rq_dense_part(
        e->below, first, 0, rq_min(CHOLESKY_BLOCK, e->below.rows - first), e->below.cols);
    const int saved = confine_blas();
    cblas_strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, (int)rows.rows,
                (int)rows.cols, 1, e->corner.values, (int)e->corner.stride, rows.values,
                (int)rows.stride);
    release_blas(saved);
}

static bool factor_corner(rq_dense corner) {
    const int saved = confine_blas();
    int failed;
    /* LAPACK goes by columns, so our lower triangle is its upper. */
    spotrf_("U", &(int){(int)corner.rows}, corner.values, &(int){(int)corner.stride}, &failed);
    release_blas(saved);
    return !failed;
}

/* Most of these two is products, which go to the algebra that is their `device`. */
static const rq_algebra *products_of(void *device) {
    return device ? device : &rq_openblas;
}

static bool cholesky(void *device, rq_dense matrix) {
    while (matrix.rows > CHOLESKY_BLOCK) {
        const size_t size = CHOLESKY_BLOCK, rest = matrix.rows - size;
        struct elimination e = {rq_dense_part(matrix, 0, 0, size, size),
                                rq_dense_part(matrix, size, 0, rest, size)};
        if (!factor_corner(e.corner))
            return false;
        rq_share_steps(rq_ceil_div(rest, CHOLESKY_BLOCK), false, eliminate_rows, &e);
        matrix = rq_dense_part(matrix, size, size, rest, rest);
        products_of(device)->add_gram(device, matrix, -1, e.below);
    }
    return factor_corner(matrix);
}

static void substitute(rq_dense triangle, rq_dense columns) {
    const int saved = confine_blas();
    cblas_strsm(CblasRowMajor, CblasLeft, CblasLower, order_of(triangle), CblasNonUnit,
                (int)columns.rows, (int)columns.cols, 1, triangle.values, (int)triangle.stride,
                columns.values, (int)columns.stride);
    release_blas(saved);
}

/* For better units it goes by halves, which makes nearly all of the work products. */
static void solve(void *device, rq_dense triangle, rq_dense columns) {
    if (triangle.rows <= SOLVE_BLOCK || !(device || better_units())) {
        substitute(triangle, columns);
        return;
    }
    const size_t size = cut(triangle.rows, 2), rest = triangle.rows - size;
    const size_t first = triangle.transposed ? rest : 0, second = triangle.transposed ? 0 : size;
    const rq_dense known = rq_dense_part(columns, first, 0, size, columns.cols);
    const rq_dense unknown = rq_dense_part(columns, second, 0, rest, columns.cols);
    solve(device, rq_dense_part(triangle, first, first, size, size), known);
    products_of(device)->gemm(device, unknown, -1,
                              rq_dense_part(triangle, second, first, rest, size), known, true);
    solve(device, rq_dense_part(triangle, second, second, rest, rest), unknown);
}

const rq_algebra rq_openblas = {
    .gemm = gemm, .add_gram = add_gram, .cholesky = cholesky, .solve = solve};

static void gemm_bf16(void *device, rq_dense result, float scale, rq_dense left, rq_dense right,
                      bool add) {
    (void)device;
    multiply(rq_bf16_units(), (rq_gemm_task){result, left, right, scale, add, false});
}

static void add_gram_bf16(void *device, rq_dense result, float scale, rq_dense factor) {
    (void)device;
    multiply(rq_bf16_units(),
             (rq_gemm_task){result, factor, rq_transposed(factor), scale, true, true});
}

const rq_algebra *rq_quick_algebra(void) {
    static const rq_algebra in_bf16 = {(void *)&in_bf16, .gemm = gemm_bf16,
                                       .add_gram = add_gram_bf16, .cholesky = cholesky,
                                       .solve = solve};
    return rq_bf16_units() ? &in_bf16 : &rq_openblas;
}
