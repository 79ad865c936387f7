#include "formats/packed/transposer.h"

#include <omp.h>
#include <pthread.h>
#include <string.h>

enum {
    SLAB_BYTES = 8 << 20,
    SLABS_A_THREAD = 3, /* codes, scales and zeros */
    COLUMN_STEP = 32,   /* slabs end where bands do */
    TILE_ROWS = 64,     /* transposed at a time, so that they stay in the cache */
};

struct slab {
    const rq_tensor *matrix;
    size_t first, count; /* columns */
    size_t served;       /* columns; once all have been, the slab is the first to be reused */
    size_t users;
    uint64_t last_use;

    pthread_mutex_t loading; /* guards the two below; the transposer's lock guards those above */
    bool loaded;
    uint8_t *data;
};

struct rq_transposer {
    pthread_mutex_t lock;
    pthread_cond_t released;
    uint64_t clock;
    size_t count;
    struct slab *slabs;
};

rq_transposer *rq_transposer_new(rq_arena *arena, rq_error *error) {
    const size_t count = SLABS_A_THREAD * ((size_t)omp_get_max_threads() + 1);
    rq_transposer *transposer = rq_arena_alloc(arena, 1, sizeof *transposer, error);
    struct slab *slabs = rq_arena_alloc(arena, count, sizeof *slabs, error);
    if (!transposer || !slabs)
        return NULL;
    *transposer =
        (rq_transposer){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, count, slabs};
    for (size_t i = 0; i < count; i++) {
        slabs[i] = (struct slab){.loading = PTHREAD_MUTEX_INITIALIZER,
                                 .data = rq_arena_buffer(arena, SLAB_BYTES, 1, error)};
        if (!slabs[i].data)
            return NULL;
    }
    return transposer;
}

static size_t element_bytes(const rq_tensor *matrix) {
    return rq_dtype_bits(matrix->encoding.option) / 8;
}

static size_t slab_columns(const rq_tensor *matrix) {
    _Static_assert(SLAB_BYTES >= RQ_MAX_COLS * sizeof(uint32_t), "a column fits");
    const size_t columns = SLAB_BYTES / (rq_tensor_rows(matrix) * element_bytes(matrix));
    return columns > COLUMN_STEP ? columns - columns % COLUMN_STEP : columns;
}

/* A spent slab goes before one whose memory is untouched, and that before the stalest. */
static uint64_t worth(const struct slab *slab) {
    return slab->matrix && slab->served >= slab->count ? 0 : slab->last_use + 1;
}

/* NULL if every slab is busy with other columns. */
static struct slab *choose_slab(rq_transposer *transposer, const rq_tensor *matrix, size_t column) {
    const size_t width = slab_columns(matrix), first = column - column % width;
    struct slab *spare = NULL;
    for (struct slab *slab = transposer->slabs; slab < transposer->slabs + transposer->count;
         slab++) {
        if (slab->matrix == matrix && slab->first == first)
            return slab;
        if (!slab->users && (!spare || worth(slab) < worth(spare)))
            spare = slab;
    }
    if (spare) {
        spare->matrix = matrix;
        spare->first = first;
        spare->count = rq_min(width, rq_tensor_cols(matrix) - first);
        spare->served = 0;
        spare->loaded = false;
    }
    return spare;
}

static struct slab *acquire(rq_transposer *transposer, const rq_tensor *matrix, size_t column) {
    struct slab *slab;
    pthread_mutex_lock(&transposer->lock);
    while (!(slab = choose_slab(transposer, matrix, column)))
        pthread_cond_wait(&transposer->released, &transposer->lock);
    slab->users++;
    slab->last_use = ++transposer->clock;
    pthread_mutex_unlock(&transposer->lock);
    return slab;
}

static void release(rq_transposer *transposer, struct slab *slab, size_t served) {
    pthread_mutex_lock(&transposer->lock);
    slab->users--;
    slab->served += served;
    pthread_cond_broadcast(&transposer->released);
    pthread_mutex_unlock(&transposer->lock);
}

static bool load(struct slab *slab, rq_error *error) {
    const rq_extent *extent = &slab->matrix->parts[0];
    const size_t size = element_bytes(slab->matrix), rows = rq_tensor_rows(slab->matrix);
    const size_t piece = slab->count * size, stride = rq_tensor_cols(slab->matrix) * size;
    const size_t joined = piece == stride ? rows : 1;
    pthread_mutex_lock(&slab->loading);
    const bool ok = slab->loaded =
        slab->loaded || rq_file_gather(extent->file, extent->offset + slab->first * size,
                                       piece * joined, rows / joined, stride, slab->data, error);
    pthread_mutex_unlock(&slab->loading);
    return ok;
}

static inline void transpose(const struct slab *slab, size_t first, size_t count, size_t size,
                             uint8_t *restrict to) {
    const size_t rows = rq_tensor_rows(slab->matrix), stride = slab->count * size;
    const uint8_t *from = slab->data + (first - slab->first) * size;
    for (size_t top = 0; top < rows; top += TILE_ROWS)
        for (size_t col = 0; col < count; col++)
            for (size_t row = top; row < rq_min(top + TILE_ROWS, rows); row++)
                memcpy(to + (col * rows + row) * size, from + row * stride + col * size, size);
}

bool rq_read_columns(rq_transposer *transposer, const rq_tensor *matrix, size_t first, size_t count,
                     void *data, rq_error *error) {
    const size_t size = element_bytes(matrix);
    bool ok = true;
    for (size_t done = 0, run; ok && done < count; done += run) {
        struct slab *slab = acquire(transposer, matrix, first + done);
        uint8_t *to = (uint8_t *)data + done * rq_tensor_rows(matrix) * size;
        run = rq_min(count - done, slab->first + slab->count - (first + done));
        ok = load(slab, error);
        if (ok && size == 2)
            transpose(slab, first + done, run, 2, to);
        else if (ok)
            transpose(slab, first + done, run, 4, to);
        release(transposer, slab, run);
    }
    return ok;
}
