/* A product on our own units. A thread takes a tile of the result, and goes through the inner
 * dimension in slices: it weaves a slice of the right factor, which stays in its second cache, and
 * passes strips of the left one over it. Slices start at the same places in every tile, so the
 * tiling has no bearing on the sums. */
#include <pthread.h>
#include <stdlib.h>

#include "base/threads.h"
#include "base/units.h"

enum {
    SLICE_WORDS = 256,
    PITCH = SLICE_WORDS + RQ_LINE_WORDS, /* keeps the rows out of one another's cache sets */
    STRIP_ROWS = 96,
    MOST_COLS = 512,
    TILE_PRODUCTS = 1 << 20, /* fewer are not worth a thread */
    TILES_A_THREAD = 2,
};

struct tiling {
    const rq_units *units;
    rq_gemm_task task;
    size_t height, width;
};

/* Too large for the stack of a caller's thread. */
struct buffers {
    _Alignas(64) uint32_t panels[MOST_COLS * SLICE_WORDS], strip[STRIP_ROWS * PITCH];
    _Alignas(64) float sums[STRIP_ROWS * RQ_WOVEN_ROWS];
};

/* A product cannot fail, so threads that get no memory take turns with this. */
static struct {
    pthread_mutex_t lock;
    struct buffers buffers;
} spare = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The part of the result that one strip and one panel add to. */
struct patch {
    size_t row, col, rows, cols;
};

static float *row_of(const rq_gemm_task *task, struct patch patch, size_t row) {
    return task->result.values + (patch.row + row) * task->result.stride + patch.col;
}

static void prefetch_patch(const rq_gemm_task *task, struct patch patch) {
    for (size_t row = 0; row < patch.rows; row++)
        for (size_t col = 0; col < patch.cols; col += RQ_LINE_WORDS)
            __builtin_prefetch(row_of(task, patch, row) + col, 1, 2);
}

static void write_patch(const rq_gemm_task *task, struct patch patch, const float *restrict sums,
                        bool add) {
    const float scale = task->scale;
    for (size_t row = 0; row < patch.rows; row++, sums += RQ_WOVEN_ROWS) {
        const size_t end = task->lower ? rq_max(patch.row + row + 1, patch.col) : SIZE_MAX;
        const size_t cols = rq_min(patch.cols, end - patch.col);
        float *result = row_of(task, patch, row);
        for (size_t col = 0; col < cols; col++)
            result[col] = add ? result[col] + scale * sums[col] : scale * sums[col];
    }
}

static void multiply_slice(const struct tiling *t, struct buffers *buffers, struct patch tile,
                           size_t first, size_t depth) {
    const rq_gemm_task *task = &t->task;
    const size_t words = rq_words_of(t->units, depth);
    uint32_t *panels = buffers->panels, *strip = buffers->strip;
    float *sums = buffers->sums;
    t->units->weave(panels,
                    rq_transposed(rq_dense_part(task->right, first, tile.col, depth, tile.cols)));
    for (size_t row = 0; row < tile.rows; row += STRIP_ROWS) {
        struct patch patch = {tile.row + row, .rows = rq_min(STRIP_ROWS, tile.rows - row)};
        t->units->line_up(strip, PITCH,
                          rq_dense_part(task->left, patch.row, first, patch.rows, depth));
        for (size_t col = 0; col < tile.cols; col += RQ_WOVEN_ROWS) {
            patch.col = tile.col + col;
            patch.cols = rq_min(RQ_WOVEN_ROWS, tile.cols - col);
            if (task->lower && patch.col >= patch.row + patch.rows)
                break;
            prefetch_patch(task, patch);
            t->units->multiply(panels + col * words, words, strip, PITCH, patch.rows, sums,
                               RQ_WOVEN_ROWS);
            write_patch(task, patch, sums, task->add || first);
        }
    }
}

static void multiply_tile(void *context, size_t index) {
    const struct tiling *t = context;
    const rq_dense result = t->task.result;
    const size_t down = rq_ceil_div(result.rows, t->height), top = index % down * t->height;
    const size_t col = index / down * t->width, row = t->task.lower ? rq_max(top, col) : top;
    const size_t bottom = rq_min(top + t->height, result.rows);
    if (row >= bottom)
        return;
    const struct patch tile = {row, col, bottom - row, rq_min(t->width, result.cols - col)};
    const size_t inner = t->task.left.cols, slice = SLICE_WORDS * t->units->word_values;
    struct buffers *own = aligned_alloc(_Alignof(struct buffers), sizeof *own);
    if (!own)
        pthread_mutex_lock(&spare.lock);
    for (size_t first = 0; first < rq_max(inner, 1); first += slice) /* an empty sum is zero */
        multiply_slice(t, own ? own : &spare.buffers, tile, first, rq_min(slice, inner - first));
    if (!own)
        pthread_mutex_unlock(&spare.lock);
    free(own);
}

static size_t count_tiles(const struct tiling *t) {
    return rq_ceil_div(t->task.result.rows, t->height) * rq_ceil_div(t->task.result.cols, t->width);
}

static size_t cut(size_t size, size_t pieces) {
    return rq_round_up(rq_ceil_div(size, pieces), RQ_WOVEN_ROWS);
}

/* Each tile packs its own copy of the factors, so tiles are as few as keep the threads busy. */
void rq_units_gemm(const rq_units *units, rq_gemm_task task) {
    const size_t rows = task.result.rows, cols = task.result.cols, threads = rq_threads();
    if (!rows || !cols)
        return;
    const size_t wanted = rq_min(threads > 1 ? TILES_A_THREAD * threads * (1 + task.lower) : 1,
                                 rows * cols * task.left.cols / TILE_PRODUCTS);
    struct tiling t = {units, task, rows, cut(cols, rq_ceil_div(cols, MOST_COLS))};
    while (count_tiles(&t) < wanted && rq_max(t.height, t.width) > RQ_WOVEN_ROWS)
        if (t.height > t.width)
            t.height = cut(t.height, 2);
        else
            t.width = cut(t.width, 2);
    rq_share_steps(count_tiles(&t), false, multiply_tile, &t);
}
