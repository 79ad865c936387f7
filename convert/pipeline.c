#include "convert/pipeline.h"

#include "base/parallel.h"

/* A thread's buffers, and the band that it has in hand. Its bands come in rising order. */
struct worker {
    _Alignas(64) rq_transcoder transcoder;
    size_t tensor, first_band; /* the second is the tensor's */
    rq_tiling tiling;
    rq_window window;
    rq_band band;
    rq_stats stats;
};

struct stream {
    rq_pipeline *pipeline;
    const rq_planned_file *file;
    const rq_feed *feeds;
    rq_sink sink;
    struct worker *workers;
};

static uint64_t stored_bytes(const rq_tensor *source, const rq_window *window) {
    const uint64_t bytes = rq_tensor_bytes(source), values = rq_shape_count(&source->shape);
    const uint64_t start = rq_window_start(window);
    return rq_share(bytes, start + window->rows * window->cols, values) -
           rq_share(bytes, start, values);
}

static bool convert_band(void *context, size_t index, rq_error *error) {
    const struct stream *stream = context;
    struct worker *own = &stream->workers[rq_thread_index()];
    while (index >= own->first_band + own->tiling.count) {
        own->first_band += own->tiling.count;
        own->tiling = rq_feed_tiling(&stream->feeds[++own->tensor]);
    }
    own->window = rq_tiling_window(&own->tiling, index - own->first_band);
    const rq_feed *feed = &stream->feeds[own->tensor];
    return rq_transcode(&own->transcoder, &feed->input, &own->window, feed->encoding, &own->band,
                        &own->stats, error) &&
           stream->sink.put(stream->sink.context, own->tensor, &own->window, &own->band, error);
}

/* Hashes and error sums need the bands in order. Only they wait: the rest runs side by side. */
static bool record_band(void *context, size_t index, rq_error *error) {
    (void)index;
    const struct stream *stream = context;
    const struct worker *own = &stream->workers[rq_thread_index()];
    const rq_sink *sink = &stream->sink;
    rq_stats_add(&stream->file->tensors[own->tensor].stats, &own->stats);
    stream->file->origins[own->tensor].fingerprint += own->transcoder.fingerprint;
    const uint64_t bytes = stored_bytes(stream->feeds[own->tensor].input.tensor, &own->window);
    return (!sink->in_turn || sink->in_turn(sink->context, own->tensor, &own->band, error)) &&
           rq_progress_add(&stream->pipeline->progress, bytes, error);
}

bool rq_convert_bands(rq_pipeline *pipeline, const rq_planned_file *file, const rq_feed *feeds,
                      rq_sink sink, rq_error *error) {
    struct stream stream = {pipeline, file, feeds, sink, NULL};
    const rq_method method = pipeline->recipe->method;
    const size_t threads = rq_threads();
    size_t bands = 0;
    for (size_t i = 0; i < file->count; i++) {
        file->tensors[i].stats = (rq_stats){0};
        file->origins[i].fingerprint = 0;
        bands += rq_feed_tiling(&feeds[i]).count;
    }
    if (!bands)
        return true;
    rq_arena arena = {0};
    if (!(stream.workers = rq_arena_buffer(&arena, threads, sizeof(struct worker), error)))
        return false;
    for (size_t i = 0; i < threads; i++)
        stream.workers[i] = (struct worker){{.method = method, .isa = rq_isa_best()},
                                            .tiling = rq_feed_tiling(feeds)};
    const bool ok = rq_parallel_ordered(bands, convert_band, record_band, &stream, error);
    for (struct worker *worker = stream.workers; worker < stream.workers + threads; worker++) {
        pipeline->unsound |= worker->transcoder.unsound;
        rq_transcoder_free(&worker->transcoder);
    }
    rq_arena_free(&arena);
    return ok;
}
