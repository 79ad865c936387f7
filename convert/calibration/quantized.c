#include "convert/calibration/quantized.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "base/parallel.h"
#include "convert/calibration/device_trellis.h"
#include "convert/calibration/solve.h"
#include "convert/transcode.h"
#include "formats/view.h"

struct quantizing {
    const rq_transcoder_input input;
    rq_encoding encoding;
    rq_method method;
    rq_tiling tiling;
    const rq_band *bands; /* NULL only to check the values */
    const bool *pending;  /* NULL for all matrices */
    atomic_bool lossy, overflowed, unsound;
};

static bool encode_window(void *context, size_t index, rq_error *error) {
    struct quantizing *work = context;
    const rq_window window = rq_tiling_window(&work->tiling, index);
    if (work->pending && !work->pending[window.matrix])
        return true;
    rq_transcoder transcoder = {.method = work->method, .isa = rq_isa_best()};
    rq_band band;
    rq_stats stats;
    const bool ok =
        rq_transcode(&transcoder, &work->input, &window, work->encoding, &band, &stats, error);
    if (ok && work->bands) {
        const rq_band rows =
            rq_band_slice(&work->bands[window.matrix], window.first_row, window.rows);
        for (int part = 0; part < rq_part_count(band.encoding); part++)
            memcpy(rows.parts[part], band.parts[part], rq_band_own_bytes(&band, part));
        work->lossy |= stats.noise != 0;
        work->overflowed |= !isfinite(stats.noise);
    }
    work->unsound |= transcoder.unsound;
    rq_transcoder_free(&transcoder);
    return ok;
}

static const rq_tensor *place_in_memory(const rq_tensor *source, rq_band *bands, size_t count,
                                        rq_encoding encoding, rq_arena *arena, rq_error *error) {
    rq_tensor *matrices = rq_arena_alloc(arena, count + 1, sizeof *matrices, error);
    for (size_t i = 0; matrices && i < count; i++) {
        bands[i] = (rq_band){encoding, 0, rq_tensor_rows(source), rq_tensor_cols(source), {0}};
        void *memory = rq_arena_buffer(arena, rq_band_bytes(&bands[i]), 1, error);
        if (!memory)
            return NULL;
        rq_band_place(&bands[i], memory);
        matrices[i] = rq_tensor_in_memory(source, &bands[i]);
    }
    if (!matrices || source->shape.rank == 2)
        return matrices;
    matrices[count].name = source->name;
    return rq_view_stack(&matrices[count], matrices, count, arena, error) ? &matrices[count] : NULL;
}

static size_t matrix_count(const rq_tensor *tensor) {
    return tensor->shape.rank == 3 ? tensor->shape.dims[0] : 1;
}

bool rq_quantize(rq_quantized *tensor, const rq_tensor *source, rq_encoding encoding, float peak,
                 rq_method method, rq_arena *arena, rq_error *error) {
    *tensor = (rq_quantized){source, .result = source};
    if (encoding.codec == &rq_plain) /* too little is lost to be worth the memory */
        encoding = source->encoding;
    struct quantizing work = {{.tensor = source, .peak = peak},
                              encoding,
                              method,
                              .tiling = rq_tiling_of(&source->shape, source->encoding, encoding)};
    rq_band *bands = NULL;
    const rq_tensor *result = source;
    if (!rq_encoding_equal(encoding, source->encoding) || peak != 0) {
        const size_t count = matrix_count(source);
        work.bands = bands = rq_arena_alloc(arena, count, sizeof *bands, error);
        if (!bands || !(result = place_in_memory(source, bands, count, encoding, arena, error)))
            return false;
        if (rq_encoding_is_rotated(encoding)) {
            if (!(tensor->pending = rq_arena_alloc(arena, count, sizeof(bool), error)))
                return false;
            memset(tensor->pending, true, count);
            work.encoding = source->encoding;
            work.bands = NULL;
            work.lossy = true;
        }
    }
    if (!rq_parallel_for(work.tiling.count, encode_window, &work, error)) {
        tensor->unsound = work.unsound;
        return false;
    }
    if (!work.overflowed) {
        tensor->result = result;
        tensor->bands = work.lossy && rq_can_calibrate(encoding) ? bands : NULL;
    }
    return true;
}

static bool finish_on_host(const rq_quantized *tensor, rq_error *error) {
    const rq_tensor *source = tensor->source;
    const rq_encoding encoding = tensor->bands->encoding;
    struct quantizing work = {
        {.tensor = source}, encoding,
        RQ_SEARCH,          rq_tiling_of(&source->shape, source->encoding, encoding),
        tensor->bands,      .pending = tensor->pending};
    return rq_parallel_for(work.tiling.count, encode_window, &work, error);
}

bool rq_finish_quantizing(const rq_quantized *tensor, const rq_algebra *algebra, rq_error *error) {
    if (!tensor->pending)
        return true;
    if (!algebra->trellises && !finish_on_host(tensor, error))
        return false;
    for (size_t i = 0; i < matrix_count(tensor->source); i++) {
        const rq_tensor matrix = rq_tensor_matrix(tensor->source, i);
        if (algebra->trellises && tensor->pending[i] &&
            !rq_encode_trellis_on_device(&matrix, algebra, &tensor->bands[i], error))
            return false;
        tensor->pending[i] = false;
    }
    return true;
}

bool rq_can_improve(const rq_quantized *const *tensors, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (tensors[i]->bands)
            return true;
    return false;
}

bool rq_calibrate(const rq_quantized *const *tensors, size_t count, size_t matrix,
                  rq_hessian *hessian, rq_error *error) {
    if (!rq_effort_add(hessian->effort, rq_factoring_work(hessian->size), error))
        return false;
    for (size_t i = 0; i < count; i++) {
        const rq_tensor weights = rq_tensor_matrix(tensors[i]->source, matrix);
        if (tensors[i]->bands && !rq_solve(&weights, hessian, &tensors[i]->bands[matrix], error))
            return false;
        if (tensors[i]->pending)
            tensors[i]->pending[matrix] = false;
    }
    return true;
}
