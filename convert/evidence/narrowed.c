#include "convert/evidence/narrowed.h"

#include "convert/transcode.h"
#include "formats/names.h"
#include "runtime/load.h"

static bool read_narrowed(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const rq_transcoder_input input = {.tensor = state};
    const rq_window window = {matrix, rq_tensor_rows(input.tensor), band->first_row, band->rows,
                              band->cols};
    rq_transcoder transcoder = {.method = RQ_RTN, .isa = rq_isa_best()};
    rq_band encoded;
    const bool ok =
        rq_transcode(&transcoder, &input, &window, band->encoding, &encoded, &(rq_stats){0}, error);
    if (ok)
        rq_band_copy(band, &encoded);
    rq_transcoder_free(&transcoder);
    return ok;
}

static bool would_shrink(const rq_tensor *tensor, rq_encoding narrow, const rq_backend *backend) {
    return rq_role_of(tensor) < RQ_DELICATE && rq_tensor_cols(tensor) <= RQ_MAX_COLS &&
           rq_encoded_bytes(narrow, &tensor->shape) <
               rq_encoded_bytes(rq_resident_encoding(backend->storage, tensor->encoding),
                                &tensor->shape);
}

bool rq_narrow(rq_checkpoint *narrowed, const rq_checkpoint *source, const rq_backend *backend,
               rq_arena *arena, rq_error *error) {
    rq_encoding int8;
    *narrowed = *source;
    narrowed->tensors = rq_arena_alloc(arena, source->tensor_count, sizeof(rq_tensor), error);
    if (!narrowed->tensors || !rq_encoding_parse("int8:g32", &int8, error))
        return false;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        narrowed->tensors[i] = *tensor;
        if (would_shrink(tensor, int8, backend))
            narrowed->tensors[i] =
                (rq_tensor){tensor->name,
                            tensor->shape,
                            int8,
                            {tensor->parts[0]},
                            .read = read_narrowed,
                            .state = tensor,
                            .stored_bytes = rq_encoded_bytes(int8, &tensor->shape),
                            .module = tensor->module,
                            .stored = tensor->stored};
    }
    return true;
}
