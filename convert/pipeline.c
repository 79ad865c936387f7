#include "convert/pipeline.h"

#include "base/threads.h"
#include "convert/backlog.h"

/* A thread's buffers, and the tensor that it has got to. Its bands come in rising order. */
struct rq_band_worker {
    _Alignas(64) rq_transcoder transcoder;
    size_t tensor, first_band; /* the second is the tensor's */
    rq_tiling tiling;
};

/* A band that awaits its turn. */
struct rq_band_result {
    _Alignas(64) size_t tensor;
    rq_window window;
    rq_band band;
    rq_scratch memory; /* the band's, if the sink will ask for it */
    rq_stats stats;
    uint64_t fingerprint;
};

struct stream {
    rq_pipeline *pipeline;
    const rq_planned_file *file;
    const rq_feed *feeds;
    rq_sink sink;
};

static uint64_t stored_bytes(const rq_tensor *source, const rq_window *window) {
    const uint64_t bytes = rq_tensor_bytes(source), values = rq_shape_count(&source->shape);
    const uint64_t start = rq_window_start(window);
    return rq_share(bytes, start + window->rows * window->cols, values) -
           rq_share(bytes, start, values);
}

static bool convert_band(void *context, size_t index, size_t place, rq_error *error) {
    const struct stream *stream = context;
    struct rq_band_worker *own = &stream->pipeline->workers[rq_thread_index()];
    while (index >= own->first_band + own->tiling.count) {
        own->first_band += own->tiling.count;
        own->tiling = rq_feed_tiling(&stream->feeds[++own->tensor]);
    }
    const rq_feed *feed = &stream->feeds[own->tensor];
    struct rq_band_result *result = &stream->pipeline->results[place];
    result->tensor = own->tensor;
    result->window = rq_tiling_window(&own->tiling, index - own->first_band);
    if (!rq_transcode(&own->transcoder, &feed->input, &result->window, feed->encoding,
                      &result->band, &result->stats, error))
        return false;
    result->fingerprint = own->transcoder.fingerprint;
    const rq_sink *sink = &stream->sink;
    if (sink->in_turn)
        rq_transcoder_hand_over(&own->transcoder, &result->band, &result->memory);
    return sink->put(sink->context, result->tensor, &result->window, &result->band, error);
}

/* Hashes and error sums need the bands in order. */
static bool record_band(void *context, size_t index, size_t place, rq_error *error) {
    (void)index;
    const struct stream *stream = context;
    const struct rq_band_result *result = &stream->pipeline->results[place];
    const size_t tensor = result->tensor;
    const rq_sink *sink = &stream->sink;
    rq_stats_add(&stream->file->tensors[tensor].stats, &result->stats);
    stream->file->origins[tensor].fingerprint += result->fingerprint;
    const uint64_t bytes = stored_bytes(stream->feeds[tensor].input.tensor, &result->window);
    return (!sink->in_turn || sink->in_turn(sink->context, tensor, &result->band, error)) &&
           rq_progress_add(&stream->pipeline->progress, bytes, error);
}

static bool make_workers(rq_pipeline *pipeline, rq_error *error) {
    const size_t threads = rq_threads(), places = threads * RQ_PLACES_A_THREAD;
    rq_arena *arena = &pipeline->arena;
    if (!(pipeline->workers = rq_arena_buffer(arena, threads, sizeof *pipeline->workers, error)) ||
        !(pipeline->results = rq_arena_buffer(arena, places, sizeof *pipeline->results, error)))
        return false;
    const rq_transcoder transcoder = {.method = pipeline->recipe->method, .isa = rq_isa_best()};
    for (size_t i = 0; i < threads; i++)
        pipeline->workers[i].transcoder = transcoder;
    for (size_t i = 0; i < places; i++)
        pipeline->results[i] = (struct rq_band_result){0};
    pipeline->threads = threads;
    return true;
}

bool rq_convert_bands(rq_pipeline *pipeline, const rq_planned_file *file, const rq_feed *feeds,
                      rq_sink sink, rq_error *error) {
    size_t bands = 0;
    for (size_t i = 0; i < file->count; i++) {
        file->tensors[i].stats = (rq_stats){0};
        file->origins[i].fingerprint = 0;
        bands += rq_feed_tiling(&feeds[i]).count;
    }
    if (!bands)
        return true;
    if (!pipeline->threads && !make_workers(pipeline, error))
        return false;
    struct rq_band_worker *workers = pipeline->workers;
    for (size_t i = 0; i < pipeline->threads; i++)
        workers[i] =
            (struct rq_band_worker){workers[i].transcoder, .tiling = rq_feed_tiling(feeds)};
    struct stream stream = {pipeline, file, feeds, sink};
    const bool ok = rq_parallel_with_backlog(bands, convert_band, record_band, &stream, error);
    for (size_t i = 0; i < pipeline->threads; i++)
        pipeline->unsound |= workers[i].transcoder.unsound;
    return ok;
}

void rq_pipeline_free(rq_pipeline *pipeline) {
    for (size_t i = 0; i < pipeline->threads; i++)
        rq_transcoder_free(&pipeline->workers[i].transcoder);
    for (size_t i = 0; i < pipeline->threads * RQ_PLACES_A_THREAD; i++)
        rq_scratch_free(&pipeline->results[i].memory);
    rq_arena_free(&pipeline->arena);
    pipeline->threads = 0;
}
