#include "formats/transposer.h"

#include <pthread.h>
#include <string.h>

#include "base/threads.h"

enum {
    SLAB_BYTES = 8 << 20,
    SLABS_A_THREAD = 3, /* codes, scales and zeros */
    COLUMN_STEP = 32,   /* slabs end where bands do */
    TILE_ROWS = 64,     /* transposed at a time, so that they stay in the cache */
};

struct slab {
    const rq_tensor *tensor;
    size_t matrix;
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
    const size_t count = SLABS_A_THREAD * (rq_threads() + 1);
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

rq_encoding rq_column_encoding(const rq_tensor *tensor) {
    return tensor->encoding.codec == &rq_plain ? tensor->encoding : rq_plain_encoding(RQ_F32);
}

static size_t element_bytes(const rq_tensor *tensor) {
    return rq_dtype_bits(rq_column_encoding(tensor).option) / 8;
}

static size_t slab_columns(const rq_tensor *tensor) {
    _Static_assert(SLAB_BYTES >= RQ_MAX_COLS * sizeof(double), "a column fits");
    const size_t columns = SLAB_BYTES / (rq_tensor_rows(tensor) * element_bytes(tensor));
    return columns > COLUMN_STEP ? columns - columns % COLUMN_STEP : columns;
}

/* A spent slab goes before one whose memory is untouched, and that before the stalest. */
static uint64_t worth(const struct slab *slab) {
    return slab->tensor && slab->served >= slab->count ? 0 : slab->last_use + 1;
}

/* NULL if every slab is busy with other columns. */
static struct slab *choose_slab(rq_transposer *transposer, const rq_tensor *tensor, size_t matrix,
                                size_t column) {
    const size_t width = slab_columns(tensor), first = column - column % width;
    struct slab *spare = NULL;
    for (struct slab *slab = transposer->slabs; slab < transposer->slabs + transposer->count;
         slab++) {
        if (slab->tensor == tensor && slab->matrix == matrix && slab->first == first)
            return slab;
        if (!slab->users && (!spare || worth(slab) < worth(spare)))
            spare = slab;
    }
    if (spare) {
        spare->tensor = tensor;
        spare->matrix = matrix;
        spare->first = first;
        spare->count = rq_min(width, rq_tensor_cols(tensor) - first);
        spare->served = 0;
        spare->loaded = false;
    }
    return spare;
}

static struct slab *acquire(rq_transposer *transposer, const rq_tensor *tensor, size_t matrix,
                            size_t column) {
    struct slab *slab;
    pthread_mutex_lock(&transposer->lock);
    while (!(slab = choose_slab(transposer, tensor, matrix, column)))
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

/* Copies the slab's columns out of a band whose first column is `left`. */
static bool take_columns(const struct slab *slab, const rq_band *band, size_t left,
                         rq_scratch *floats, rq_error *error) {
    const size_t size = element_bytes(slab->tensor);
    const uint8_t *values = band->parts[0];
    if (band->encoding.codec != &rq_plain) {
        if (!rq_scratch_reserve(floats, band->rows * band->cols * size, error))
            return false;
        rq_decode(band, floats->data, rq_isa_best());
        values = floats->data;
    }
    for (size_t row = 0; row < band->rows; row++)
        memcpy(slab->data + (band->first_row + row) * slab->count * size,
               values + (row * band->cols + slab->first - left) * size, slab->count * size);
    return true;
}

/* Codes are read in whole groups, and a view or a trellis in whole rows. */
static bool load_in_bands(const struct slab *slab, rq_error *error) {
    const rq_tensor *tensor = slab->tensor;
    const size_t rows = rq_tensor_rows(tensor);
    size_t left = 0, right = rq_tensor_cols(tensor);
    if (!tensor->read && !rq_encoding_is_rotated(tensor->encoding)) {
        left = slab->first - slab->first % RQ_COLUMN_STEP;
        right = rq_min(right, rq_round_up(slab->first + slab->count, RQ_COLUMN_STEP));
    }
    const rq_tiling tiling =
        rq_tiling_of(&(rq_shape){2, {rows, right - left}}, tensor->encoding, tensor->encoding);
    rq_scratch stored = {0}, floats = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < tiling.count; i++) {
        const rq_window window = rq_tiling_window(&tiling, i);
        rq_band band = rq_window_band(&window, tensor->encoding);
        if (!(ok = rq_scratch_reserve(&stored, rq_band_bytes(&band), error)))
            break;
        rq_band_place(&band, stored.data);
        ok = (tensor->read ? rq_fill_band(tensor, slab->matrix, &band, error)
                           : rq_fill_columns(tensor, slab->matrix, left, &band, error)) &&
             take_columns(slab, &band, left, &floats, error);
    }
    rq_scratch_free(&stored);
    rq_scratch_free(&floats);
    return ok;
}

static bool load(struct slab *slab, rq_error *error) {
    const rq_tensor *tensor = slab->tensor;
    const rq_band whole = {tensor->encoding, 0, rq_tensor_rows(tensor), slab->count, {slab->data}};
    pthread_mutex_lock(&slab->loading);
    if (!slab->loaded)
        slab->loaded = tensor->read || tensor->encoding.codec != &rq_plain
                           ? load_in_bands(slab, error)
                           : rq_fill_columns(tensor, slab->matrix, slab->first, &whole, error);
    const bool ok = slab->loaded;
    pthread_mutex_unlock(&slab->loading);
    return ok;
}

static inline void transpose(const struct slab *slab, size_t first, size_t count, size_t size,
                             uint8_t *restrict to) {
    const size_t rows = rq_tensor_rows(slab->tensor), stride = slab->count * size;
    const uint8_t *from = slab->data + (first - slab->first) * size;
    for (size_t top = 0; top < rows; top += TILE_ROWS)
        for (size_t col = 0; col < count; col++)
            for (size_t row = top; row < rq_min(top + TILE_ROWS, rows); row++)
                memcpy(to + (col * rows + row) * size, from + row * stride + col * size, size);
}

bool rq_read_columns(rq_transposer *transposer, const rq_tensor *tensor, size_t matrix,
                     size_t first, size_t count, void *data, rq_error *error) {
    const size_t size = element_bytes(tensor);
    bool ok = true;
    for (size_t done = 0, run; ok && done < count; done += run) {
        struct slab *slab = acquire(transposer, tensor, matrix, first + done);
        uint8_t *to = (uint8_t *)data + done * rq_tensor_rows(tensor) * size;
        run = rq_min(count - done, slab->first + slab->count - (first + done));
        ok = load(slab, error);
        if (ok && size == 2)
            transpose(slab, first + done, run, 2, to);
        else if (ok && size == 4)
            transpose(slab, first + done, run, 4, to);
        else if (ok)
            transpose(slab, first + done, run, 8, to);
        release(transposer, slab, run);
    }
    return ok;
}
