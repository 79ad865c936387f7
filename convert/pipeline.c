#include "convert/pipeline.h"

#include <math.h>
#include <stdatomic.h>

#include "convert/transcode.h"

struct stream {
    const rq_planned_file *file;
    rq_writer *writer;
    rq_progress *progress;
    rq_error *error;
    atomic_bool failed;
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

/* Hashes and error sums need the bands in order. Only they wait: the rest runs side by side. */
static void convert_band(struct stream *stream, rq_transcoder *transcoder, size_t tensor,
                         const rq_window *window) {
    rq_origin *origin = &stream->file->origins[tensor];
    rq_listed_tensor *target = &stream->file->tensors[tensor];
    rq_band band;
    rq_stats stats;
    rq_error error;
    if (atomic_load(&stream->failed))
        return;
    const bool ok =
        rq_transcode(transcoder, origin, window, target->encoding, &band, &stats, &error) &&
        rq_writer_put(stream->writer, tensor, window, &band, &error);
#pragma omp ordered
    if (!atomic_load(&stream->failed)) {
        if (ok && rq_writer_hash(stream->writer, tensor, &band, &error) &&
            rq_progress_add(stream->progress, stored_bytes(origin->tensor, window), &error)) {
            rq_stats_add(&target->stats, &stats);
            origin->fingerprint += transcoder->fingerprint;
        } else {
            *stream->error = error;
            origin->unsound = transcoder->unsound;
            atomic_store(&stream->failed, true);
        }
    }
}

static bool convert_bands(struct stream *stream, rq_method method) {
    const rq_planned_file *file = stream->file;
    size_t bands = 0;
    for (size_t i = 0; i < file->count; i++) {
        file->tensors[i].stats = (rq_stats){0};
        file->origins[i].fingerprint = 0;
        bands += tiling_of(file, i).count;
    }
#pragma omp parallel
    {
        rq_transcoder transcoder = {.method = method, .isa = rq_isa_best()};
        size_t next_tensor = 0, first_band = 0;
        rq_tiling tiling = {0};
#pragma omp for schedule(dynamic) ordered
        for (size_t band = 0; band < bands; band++) {
            while (band >= first_band + tiling.count) {
                first_band += tiling.count;
                tiling = tiling_of(file, next_tensor++);
            }
            const rq_window window = rq_tiling_window(&tiling, band - first_band);
            convert_band(stream, &transcoder, next_tensor - 1, &window);
        }
        rq_transcoder_free(&transcoder);
    }
    return !atomic_load(&stream->failed);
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
        origin->result = NULL;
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
rq_writer *rq_convert_file(const rq_planned_file *file, const char *path, const rq_recipe *recipe,
                           rq_progress *progress, rq_error *error) {
    for (const uint64_t done = progress->done;; progress->done = done) {
        rq_writer *writer =
            rq_writer_open(path, file->tensors, file->count, recipe->compress, error);
        bool again = false;
        const bool ok =
            writer &&
            convert_bands(&(struct stream){file, writer, progress, error, false}, recipe->method) &&
            replan_misfits(file, recipe, progress->observer, &again, error);
        if (ok && !again)
            return writer;
        rq_writer_close(writer);
        if (!ok)
            return NULL;
    }
}
