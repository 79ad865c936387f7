#include "convert/pipeline.h"

#include <math.h>

#include "base/parallel.h"
#include "convert/transcode.h"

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
    const rq_quantized *encoded;
    rq_writer *writer;
    struct worker *workers;
};

static rq_tiling tiling_of(const rq_planned_file *file, size_t tensor) {
    return rq_tiling_of(&file->tensors[tensor].shape, file->origins[tensor].tensor->encoding,
                        file->tensors[tensor].encoding);
}

static uint64_t stored_bytes(const rq_tensor *source, const rq_window *window) {
    const uint64_t bytes = rq_tensor_bytes(source), values = rq_shape_count(&source->shape);
    const uint64_t start = rq_window_start(window);
    return rq_share(bytes, start + window->rows * window->cols, values) -
           rq_share(bytes, start, values);
}

static rq_transcoder_input input_of(const struct stream *stream, size_t tensor) {
    const rq_origin *planned = &stream->file->origins[tensor];
    const rq_quantized *encoded = stream->encoded ? &stream->encoded[tensor] : NULL;
    if (!encoded || encoded->result == encoded->source || planned->kept)
        return (rq_transcoder_input){planned->tensor, .imatrix = stream->pipeline->imatrix};
    return (rq_transcoder_input){encoded->source, .result = encoded->result};
}

static bool convert_band(void *context, size_t index, rq_error *error) {
    const struct stream *stream = context;
    const rq_planned_file *file = stream->file;
    struct worker *own = &stream->workers[rq_thread_index()];
    while (index >= own->first_band + own->tiling.count) {
        own->first_band += own->tiling.count;
        own->tiling = tiling_of(file, ++own->tensor);
    }
    own->window = rq_tiling_window(&own->tiling, index - own->first_band);
    const rq_transcoder_input input = input_of(stream, own->tensor);
    return rq_transcode(&own->transcoder, &input, &own->window, file->tensors[own->tensor].encoding,
                        &own->band, &own->stats, error) &&
           rq_writer_put(stream->writer, own->tensor, &own->window, &own->band, error);
}

/* Hashes and error sums need the bands in order. Only they wait: the rest runs side by side. */
static bool record_band(void *context, size_t index, rq_error *error) {
    (void)index;
    const struct stream *stream = context;
    const struct worker *own = &stream->workers[rq_thread_index()];
    rq_origin *origin = &stream->file->origins[own->tensor];
    rq_stats_add(&stream->file->tensors[own->tensor].stats, &own->stats);
    origin->fingerprint += own->transcoder.fingerprint;
    return rq_writer_hash(stream->writer, own->tensor, &own->band, error) &&
           rq_progress_add(&stream->pipeline->progress, stored_bytes(origin->tensor, &own->window),
                           error);
}

static bool convert_bands(struct stream *stream, rq_error *error) {
    const rq_method method = stream->pipeline->recipe->method;
    const rq_planned_file *file = stream->file;
    const size_t threads = rq_threads();
    size_t bands = 0;
    for (size_t i = 0; i < file->count; i++) {
        file->tensors[i].stats = (rq_stats){0};
        file->origins[i].fingerprint = 0;
        bands += tiling_of(file, i).count;
    }
    if (!bands)
        return true;
    rq_arena arena = {0};
    if (!(stream->workers = rq_arena_buffer(&arena, threads, sizeof(struct worker), error)))
        return false;
    for (size_t i = 0; i < threads; i++)
        stream->workers[i] =
            (struct worker){{.method = method, .isa = rq_isa_best()}, .tiling = tiling_of(file, 0)};
    const bool ok = rq_parallel_ordered(bands, convert_band, record_band, stream, error);
    for (struct worker *worker = stream->workers; worker < stream->workers + threads; worker++) {
        stream->pipeline->unsound |= worker->transcoder.unsound;
        rq_transcoder_free(&worker->transcoder);
    }
    rq_arena_free(&arena);
    return ok;
}

/* Gives a safer encoding to each tensor that did not fit its own. */
static bool replan_misfits(const rq_planned_file *file, const rq_recipe *recipe,
                           const rq_observer *observer, bool *any, rq_error *error) {
    for (size_t i = 0; i < file->count; i++) {
        rq_listed_tensor *tensor = &file->tensors[i];
        rq_origin *origin = &file->origins[i];
        if (origin->kept ? tensor->stats.noise == 0 : isfinite(tensor->stats.noise))
            continue;
        const rq_label failed = rq_encoding_label(tensor->encoding);
        if (recipe->bounded)
            return rq_fail(
                error,
                "%s does not fit %s, and keeping it would break the budget; add --rule '%s=%s'",
                tensor->name, failed.text, tensor->name, origin->kept ? "f32" : "keep");
        tensor->encoding =
            origin->kept ? rq_plain_encoding(RQ_F32) : rq_kept_encoding(origin->tensor);
        rq_warn(observer, "%s is kept as %s: its %s for %s", tensor->name,
                rq_encoding_label(tensor->encoding).text,
                origin->kept ? "scales are too fine" : "values are too large", failed.text);
        *any = origin->kept = true;
    }
    return true;
}

/* A misfit is rare and changes the header, so the file is then simply written again. */
rq_writer *rq_convert_file(rq_pipeline *pipeline, const rq_planned_file *file,
                           const rq_quantized *encoded, const char *path, rq_error *error) {
    const rq_recipe *recipe = pipeline->recipe;
    rq_progress *progress = &pipeline->progress;
    for (const uint64_t done = progress->done;; progress->done = done) {
        rq_writer *writer =
            rq_writer_open(path, file->tensors, file->count, recipe->compress, error);
        bool again = false;
        const bool ok =
            writer &&
            convert_bands(&(struct stream){pipeline, file, encoded, writer, NULL}, error) &&
            replan_misfits(file, recipe, progress->observer, &again, error);
        if (ok && !again)
            return writer;
        rq_writer_close(writer);
        if (!ok)
            return NULL;
    }
}
