#include "convert/export/stream.h"

#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/parallel.h"
#include "convert/export/codes.h"
#include "convert/export/tiles.h"
#include "convert/transcode.h"

struct worker {
    rq_transcoder transcoder;
    rq_scratch source, values; /* for measuring again */
    rq_scratch codes, packed[RQ_MAX_PARTS];
};

struct stream {
    const rq_export_plan *plan;
    const char **paths;  /* by file */
    size_t *first_bands; /* by item, and then the number of them all */
    struct worker *workers;
    rq_progress progress;
    pthread_mutex_t lock; /* of the outcomes */
};

/* Each write opens its file, so any number of files fit any limit on descriptors. */
static bool put(const struct stream *stream, const rq_piece *piece, uint64_t offset, size_t size,
                const void *data, rq_error *error) {
    const char *path = stream->paths[piece->file];
    const int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return rq_fail_errno(error, path, "open");
    const bool ok = rq_write_at(fd, path, piece->entry.offset + offset, size, data, error);
    rq_start_write_back(fd, piece->entry.offset + offset, size);
    return (close(fd) == 0 || (ok && rq_fail_errno(error, path, "write"))) && ok;
}

static bool put_parts(const struct stream *stream, const rq_item *item, const rq_window *window,
                      const rq_band *band, rq_error *error) {
    for (int part = 0; part < item->piece_count; part++)
        if (!put(stream, &item->pieces[part], rq_window_offset(window, band->encoding, part),
                 rq_band_part_bytes(band, part), band->parts[part], error))
            return false;
    return true;
}

/* Rows below the matrix are never written, and so read as zeros. */
static bool put_tiles(const struct stream *stream, rq_scratch *strip, const rq_item *item,
                      const rq_band *band, rq_error *error) {
    const uint16_t *values = band->parts[0];
    bool ok = rq_scratch_reserve(strip, RQ_TILE_BYTES, error);
    for (size_t done = 0, rows; ok && done < band->rows; done += rows) {
        const size_t top = band->first_row + done;
        rows = rq_min(band->rows - done, RQ_TILE_ROWS - top % RQ_TILE_ROWS);
        for (size_t col = 0; ok && col < band->cols; col += RQ_TILE_COLS) {
            memset(strip->data, 0, rows * RQ_TILE_ROW_BYTES);
            for (size_t i = 0; i < rows; i++)
                memcpy((char *)strip->data + i * RQ_TILE_ROW_BYTES,
                       values + (done + i) * band->cols + col,
                       rq_min(RQ_TILE_COLS, band->cols - col) * sizeof *values);
            ok = put(stream, item->pieces, rq_tile_offset(top, col, band->cols),
                     rows * RQ_TILE_ROW_BYTES, strip->data, error);
        }
    }
    return ok;
}

static bool fail_too_large(const rq_item *item, rq_error *error) {
    const rq_outcome *outcome = item->outcome;
    return rq_fail(error, "%s: %s is too large for %s%s", rq_tensor_path(outcome->source),
                   outcome->source->name, outcome->form,
                   item->pack ? ", whose scales and offsets are f16" : "");
}

static bool put_packed(const struct stream *stream, struct worker *worker, const rq_item *item,
                       const rq_window *window, const rq_band *band, rq_error *error) {
    const uint64_t all_rows = rq_shape_count(&item->tensor.shape) / band->cols;
    size_t row_bytes[RQ_MAX_PARTS] = {0};
    bool ok = rq_scratch_reserve(&worker->codes, band->cols, error);
    for (int i = 0; ok && i < item->piece_count; i++) {
        row_bytes[i] = item->pieces[i].constant ? 0 : item->pieces[i].entry.bytes / all_rows;
        ok = rq_scratch_reserve(&worker->packed[i], band->rows * row_bytes[i], error);
    }
    for (size_t row = 0; ok && row < band->rows; row++) {
        uint8_t *shares[RQ_MAX_PARTS] = {0};
        for (int i = 0; i < item->piece_count; i++)
            shares[i] = (uint8_t *)worker->packed[i].data + row * row_bytes[i];
        if (!rq_unpack_row(band, row, item->levels, worker->codes.data))
            return rq_fail(error, "%s: %s is damaged: it has codes that %s does not allow",
                           rq_tensor_path(&item->tensor), item->outcome->source->name,
                           rq_tensor_label(item->outcome->source).text);
        ok = item->pack(item, band, row, worker->codes.data, shares) || fail_too_large(item, error);
    }
    for (int i = 0; ok && i < item->piece_count; i++)
        ok = put(stream, &item->pieces[i], rq_window_start(window) / band->cols * row_bytes[i],
                 band->rows * row_bytes[i], worker->packed[i].data, error);
    return ok;
}

/* Scales in bf16 have three bits fewer than the band's, so this measures it again with those. */
static bool round_scales(struct worker *worker, const rq_tensor *tensor, const rq_window *window,
                         const rq_band *band, rq_stats *stats, rq_error *error) {
    const rq_isa isa = worker->transcoder.isa;
    const size_t count = band->rows * band->cols;
    rq_band source;
    if (!rq_scratch_reserve(&worker->values, 2 * count * sizeof(float), error) ||
        !rq_read_band(tensor, window, &worker->source, &source, error))
        return false;
    float *before = worker->values.data, *after = before + count;
    for (size_t row = 0; row < band->rows; row++)
        rq_round_scales(band, row);
    rq_decode(&source, before, isa);
    rq_decode(band, after, isa);
    *stats = (rq_stats){0};
    rq_measure(stats, before, after, band->rows, band->cols, isa);
    return true;
}

static rq_tiling tiling_of(const rq_item *item) {
    return rq_tiling_of(&item->tensor.shape, item->tensor.encoding, item->encoding);
}

static size_t item_with(const struct stream *stream, size_t band) {
    size_t low = 0, high = stream->plan->item_count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(stream->first_bands[middle] <= band ? &low : &high) = middle;
    }
    return low;
}

static void add_stats(struct stream *stream, const rq_item *item, const rq_stats *stats) {
    pthread_mutex_lock(&stream->lock);
    rq_stats_add(&item->outcome->stats, stats);
    if (item->partner)
        rq_stats_add(&item->partner->stats, stats);
    pthread_mutex_unlock(&stream->lock);
}

static bool write_band(void *context, size_t index, rq_error *error) {
    struct stream *stream = context;
    struct worker *worker = &stream->workers[rq_thread_index()];
    const size_t number = item_with(stream, index);
    const rq_item *item = &stream->plan->items[number];
    const rq_tiling tiling = tiling_of(item);
    index -= stream->first_bands[number];
    const rq_window window = rq_tiling_window(&tiling, index);

    rq_tensor tensor = item->tensor;
    tensor.name = item->outcome->source->name; /* which messages use */
    rq_band band;
    rq_stats stats;
    if (!rq_transcode(&worker->transcoder, &(rq_transcoder_input){.tensor = &tensor}, &window,
                      item->encoding, &band, &stats, error))
        return false;
    if (item->pack && item->pieces[1].entry.dtype == RQ_BF16 &&
        !round_scales(worker, &tensor, &window, &band, &stats, error))
        return false;
    if (!isfinite(stats.noise))
        return fail_too_large(item, error);
    add_stats(stream, item, &stats);
    const uint64_t bytes = rq_tensor_bytes(&tensor);
    const uint64_t share =
        rq_share(bytes, index + 1, tiling.count) - rq_share(bytes, index, tiling.count);
    if (!rq_progress_add(&stream->progress, share, error))
        return false;
    if (item->tiled)
        return put_tiles(stream, worker->packed, item, &band, error);
    return item->pack ? put_packed(stream, worker, item, &window, &band, error)
                      : put_parts(stream, item, &window, &band, error);
}

static bool create_file(void *context, size_t index, rq_error *error) {
    const struct stream *stream = context;
    const rq_export_file *file = &stream->plan->files[index];
    const char *path = stream->paths[index];
    if (file->copy_of)
        return rq_side_copy(file->copy_of, path, stream->plan->observer, &(uint64_t){0}, error);
    const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return rq_fail_errno(error, path, "create");
    const bool ok = rq_write_at(fd, path, 0, file->head_bytes, file->head, error) &&
                    (ftruncate(fd, (off_t)file->bytes) == 0 || rq_fail_errno(error, path, "write"));
    return (close(fd) == 0 || (ok && rq_fail_errno(error, path, "write"))) && ok;
}

static bool write_constants(void *context, size_t index, rq_error *error) {
    const struct stream *stream = context;
    const rq_item *item = &stream->plan->items[index];
    for (const rq_piece *piece = item->pieces; piece < item->pieces + item->piece_count; piece++)
        if (piece->constant && !put(stream, piece, 0, piece->entry.bytes, piece->constant, error))
            return false;
    return true;
}

static bool sync_file(void *context, size_t index, rq_error *error) {
    return rq_sync(((const struct stream *)context)->paths[index], error);
}

static void free_worker(struct worker *worker) {
    rq_transcoder_free(&worker->transcoder);
    rq_scratch_free(&worker->source);
    rq_scratch_free(&worker->values);
    rq_scratch_free(&worker->codes);
    for (int i = 0; i < RQ_MAX_PARTS; i++)
        rq_scratch_free(&worker->packed[i]);
}

bool rq_write_export(const rq_export_plan *plan, const char *directory, rq_error *error) {
    rq_arena *arena = plan->arena;
    const size_t files = plan->file_count, items = plan->item_count;
    const size_t threads = rq_threads();
    struct stream stream = {plan, rq_arena_alloc(arena, files, sizeof(char *), error),
                            rq_arena_alloc(arena, items + 1, sizeof(size_t), error),
                            .workers = rq_arena_alloc(arena, threads, sizeof(struct worker), error),
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    if (!stream.paths || !stream.first_bands || !stream.workers)
        return false;
    for (size_t i = 0; i < files; i++)
        if (!(stream.paths[i] = rq_path_join(arena, directory, plan->files[i].name, error)))
            return false;
    uint64_t total = 0;
    for (size_t i = 0; i < items; i++) {
        stream.first_bands[i + 1] = stream.first_bands[i] + tiling_of(&plan->items[i]).count;
        total += rq_tensor_bytes(&plan->items[i].tensor);
    }
    for (size_t i = 0; i < threads; i++)
        stream.workers[i].transcoder = (rq_transcoder){.method = RQ_SEARCH, .isa = rq_isa_best()};

    stream.progress = rq_progress_begin(plan->observer, "exporting", total);
    const bool ok = rq_parallel_for(files, create_file, &stream, error) &&
                    rq_parallel_for(items, write_constants, &stream, error) &&
                    rq_parallel_for(stream.first_bands[items], write_band, &stream, error) &&
                    rq_parallel_for(files, sync_file, &stream, error);
    for (size_t i = 0; i < threads; i++)
        free_worker(&stream.workers[i]);
    return ok;
}
