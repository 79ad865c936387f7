/* The host's algebra. OpenBLAS does the arithmetic, a tile on each of our threads, and is called
 * from nowhere else: its own threads spin while they wait, and heed no --threads. */
#include <cblas.h>
#include <math.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/dense.h"
#include "base/threads.h"

/* LAPACK's Cholesky factorization, which OpenBLAS has without a C header. */
void spotrf_(const char *triangle, const int *size, float *matrix, const int *stride, int *failed);

enum {
    TILE_UNIT = 96,          /* a multiple of the sides of OpenBLAS's kernels */
    TILE_PRODUCTS = 1 << 18, /* fewer are not worth a thread */
    TILES_A_THREAD = 2,
    CHOLESKY_BLOCK = 4 * TILE_UNIT,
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
    if (openblas_get_parallel() == OPENBLAS_THREAD)
        openblas_set_num_threads(blas.callers ? 1 : blas.hosts_threads);
    if (change < 0)
        pthread_cond_signal(&blas.has_room);
    pthread_mutex_unlock(&blas.lock);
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

struct product {
    rq_dense result, left, right;
    float scale;
    bool add, lower;      /* the second: it is symmetric, and only its lower triangle is wanted */
    size_t height, width; /* of a tile */
};

static CBLAS_TRANSPOSE order_of(rq_dense matrix) {
    return matrix.transposed ? CblasTrans : CblasNoTrans;
}

static void multiply_tile(void *context, size_t index) {
    const struct product *p = context;
    const size_t across = rq_ceil_div(p->result.cols, p->width), inner = p->left.cols;
    const size_t row = index / across * p->height, col = index % across * p->width;
    const size_t rows = rq_min(p->height, p->result.rows - row);
    const size_t cols = rq_min(p->width, p->result.cols - col);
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

static void multiply(struct product p) {
    const size_t tiles = rq_ceil_div(p.result.rows, p.height) * rq_ceil_div(p.result.cols, p.width);
    rq_share_steps(tiles, !p.lower, multiply_tile, &p); /* a triangle's runs would be uneven */
}

/* Each tile packs its own copy of the factors, so tiles are few and nearly square. */
static void gemm(void *device, rq_dense result, float scale, rq_dense left, rq_dense right,
                 bool add) {
    (void)device;
    if (!result.rows || !result.cols)
        return;
    const size_t threads = rq_threads();
    const size_t tiles = rq_min(threads > 1 ? TILES_A_THREAD * threads : 1,
                                rq_ceil_div(result.rows * result.cols * left.cols, TILE_PRODUCTS));
    const size_t down = (size_t)sqrt((double)(tiles * result.rows) / (double)result.cols);
    const size_t height = cut(result.rows, rq_min(down, tiles));
    const size_t width = cut(result.cols, rq_ceil_div(tiles, rq_ceil_div(result.rows, height)));
    multiply((struct product){result, left, right, scale, add, false, height, width});
}

static void add_gram(void *device, rq_dense result, float scale, rq_dense factor) {
    (void)device;
    const size_t threads = rq_threads();
    const size_t side =
        cut(result.rows, (size_t)sqrt((double)(threads > 1 ? 4 * TILES_A_THREAD * threads : 1)));
    multiply(
        (struct product){result, factor, rq_transposed(factor), scale, true, true, side, side});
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

static bool cholesky(void *device, rq_dense matrix) {
    while (matrix.rows > CHOLESKY_BLOCK) {
        const size_t size = CHOLESKY_BLOCK, rest = matrix.rows - size;
        struct elimination e = {rq_dense_part(matrix, 0, 0, size, size),
                                rq_dense_part(matrix, size, 0, rest, size)};
        if (!factor_corner(e.corner))
            return false;
        rq_share_steps(rq_ceil_div(rest, CHOLESKY_BLOCK), false, eliminate_rows, &e);
        matrix = rq_dense_part(matrix, size, size, rest, rest);
        add_gram(device, matrix, -1, e.below);
    }
    return factor_corner(matrix);
}

static void solve(void *device, rq_dense triangle, rq_dense columns) {
    (void)device;
    const int saved = confine_blas();
    cblas_strsm(CblasRowMajor, CblasLeft, CblasLower, order_of(triangle), CblasNonUnit,
                (int)columns.rows, (int)columns.cols, 1, triangle.values, (int)triangle.stride,
                columns.values, (int)columns.stride);
    release_blas(saved);
}

const rq_algebra rq_openblas = {
    .gemm = gemm, .add_gram = add_gram, .cholesky = cholesky, .solve = solve};

const rq_algebra *rq_quick_algebra(void) {
    return &rq_openblas;
}
