#include "convert/export/stream.h"

#include <math.h>

#include "base/parallel.h"
#include "convert/export/codes.h"
#include "convert/transcode.h"
#include "quant/codec.h"

struct worker {
    rq_transcoder transcoder;
    rq_scratch source, values; /* for measuring again */
    rq_packing_room room;
};

struct stream {
    const rq_export_files *files;
    const rq_item *items;
    size_t count;
    size_t *first_bands; /* by item, and then the number of them all */
    struct worker *workers;
    rq_progress progress;
    pthread_mutex_t lock; /* of the outcomes */
};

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
    size_t low = 0, high = stream->count;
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
    const rq_item *item = &stream->items[number];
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
        !item->encoding.codec->spared_digits &&
        !round_scales(worker, &tensor, &window, &band, &stats, error))
        return false;
    if (!isfinite(stats.noise))
        return rq_fail_too_large(item, error);
    add_stats(stream, item, &stats);
    const uint64_t bytes = rq_tensor_bytes(&tensor);
    const uint64_t share =
        rq_share(bytes, index + 1, tiling.count) - rq_share(bytes, index, tiling.count);
    return rq_progress_add(&stream->progress, share, error) &&
           rq_export_put(stream->files, &worker->room, item, &window, &band, error);
}

static void free_worker(struct worker *worker) {
    rq_transcoder_free(&worker->transcoder);
    rq_scratch_free(&worker->source);
    rq_scratch_free(&worker->values);
    rq_packing_room_free(&worker->room);
}

bool rq_stream_items(const rq_export_files *files, const rq_item *items, size_t count,
                     const rq_observer *observer, rq_error *error) {
    rq_arena *arena = files->plan->arena;
    const size_t threads = rq_threads();
    struct stream stream = {files,
                            items,
                            count,
                            rq_arena_alloc(arena, count + 1, sizeof(size_t), error),
                            .workers = rq_arena_alloc(arena, threads, sizeof(struct worker), error),
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    if (!stream.first_bands || !stream.workers)
        return false;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        stream.first_bands[i + 1] = stream.first_bands[i] + tiling_of(&items[i]).count;
        total += rq_tensor_bytes(&items[i].tensor);
    }
    for (size_t i = 0; i < threads; i++)
        stream.workers[i].transcoder = (rq_transcoder){.method = RQ_SEARCH, .isa = rq_isa_best()};

    stream.progress = rq_progress_begin(observer, "exporting", total);
    const bool ok = rq_parallel_for(stream.first_bands[count], write_band, &stream, error);
    for (size_t i = 0; i < threads; i++)
        free_worker(&stream.workers[i]);
    return ok;
}

bool rq_write_export(rq_export_files *files, const rq_export_plan *plan, const char *directory,
                     rq_error *error) {
    return rq_export_files_locate(files, plan, directory, error) &&
           rq_export_files_create(files, error) &&
           rq_stream_items(files, plan->items, plan->item_count, plan->observer, error) &&
           rq_export_files_finish(files, error);
}
