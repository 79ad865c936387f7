#include "convert/peaks.h"

#include <math.h>

#include "base/parallel.h"
#include "formats/fusion.h"
#include "quant/stats.h"

struct worker {
    _Alignas(64) rq_scratch stored, values;
    float peak;
};

struct search {
    const rq_tensor *tensor;
    rq_tiling tiling;
    struct worker *workers;
};

static bool search_band(void *context, size_t index, rq_error *error) {
    const struct search *search = context;
    struct worker *own = &search->workers[rq_thread_index()];
    const rq_window window = rq_tiling_window(&search->tiling, index);
    const rq_isa isa = rq_isa_best();
    rq_band band;
    if (!rq_scratch_reserve(&own->values, window.cols * sizeof(float), error) ||
        !rq_read_band(search->tensor, &window, &own->stored, &band, error))
        return false;
    for (size_t row = 0; row < band.rows; row++) {
        const rq_band one = rq_band_slice(&band, row, 1);
        rq_decode(&one, own->values.data, isa);
        own->peak = fmaxf(own->peak, rq_peak(own->values.data, band.cols, isa));
    }
    return true;
}

static bool raise_peak(float *peak, const rq_tensor *tensor, struct worker *workers,
                       rq_error *error) {
    struct search search = {
        tensor, rq_tiling_of(&tensor->shape, tensor->encoding, tensor->encoding), workers};
    const bool ok = rq_parallel_for(search.tiling.count, search_band, &search, error);
    for (struct worker *worker = workers; worker < workers + rq_threads(); worker++) {
        *peak = fmaxf(*peak, worker->peak);
        worker->peak = 0;
    }
    return ok;
}

/* `peaks` is by the source's tensors, and zero where one is not known yet. */
static bool find_shared_peak(const rq_plan *plan, size_t index, float *peaks,
                             struct worker *workers, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_fusion fusion = rq_fusion_of(source, &source->tensors[index]);
    float peak = 0;
    for (size_t i = 0; i < fusion.count; i++)
        if (!raise_peak(&peak, &source->tensors[fusion.members[i]], workers, error))
            return false;
    for (size_t i = 0; i < fusion.count; i++)
        peaks[fusion.members[i]] = peak;
    return true;
}

/* Codes that the source has are copied, unless an engine would read them by another's scale. */
static bool lacks_peak(const rq_plan *plan, const rq_origin *origin, rq_encoding encoding,
                       rq_scratch *scratch, bool *lacks, rq_error *error) {
    *lacks = rq_needs_peak(encoding) && origin->peak == 0;
    if (!*lacks || !rq_encoding_equal(encoding, origin->tensor->encoding))
        return true;
    bool is_copied = true;
    const bool ok = plan->recipe->target.format != RQ_COMPRESSED_FORMAT ||
                    rq_shares_global_scale(plan->source, origin->index, scratch, &is_copied, error);
    *lacks = !is_copied;
    return ok;
}

static bool find_in_layer(const rq_plan *plan, long layer, struct worker *workers, float *peaks,
                          rq_error *error) {
    for (const rq_planned_file *file = plan->files; file < plan->files + plan->file_count; file++)
        for (size_t i = 0; file->layer == layer && i < file->count; i++) {
            rq_origin *origin = &file->origins[i];
            bool lacks;
            if (!lacks_peak(plan, origin, file->tensors[i].encoding, &workers->stored, &lacks,
                            error))
                return false;
            if (!lacks)
                continue;
            if (peaks[origin->index] == 0 &&
                !find_shared_peak(plan, origin->index, peaks, workers, error))
                return false;
            origin->peak = peaks[origin->index];
        }
    return true;
}

bool rq_find_peaks(const rq_plan *plan, const rq_planned_file *file, rq_error *error) {
    rq_arena arena = {0};
    const size_t threads = rq_threads();
    float *peaks = rq_arena_alloc(&arena, plan->source->tensor_count, sizeof *peaks, error);
    struct worker *workers =
        peaks ? rq_arena_buffer(&arena, threads, sizeof *workers, error) : NULL;
    for (size_t i = 0; workers && i < threads; i++)
        workers[i] = (struct worker){.peak = 0};
    const bool ok = workers && find_in_layer(plan, file->layer, workers, peaks, error);
    for (size_t i = 0; workers && i < threads; i++) {
        rq_scratch_free(&workers[i].stored);
        rq_scratch_free(&workers[i].values);
    }
    rq_arena_free(&arena);
    return ok;
}
