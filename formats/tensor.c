#include "formats/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"

const char *rq_tensor_name(const rq_tensor *tensor) {
    return tensor->name;
}

int rq_tensor_shape(const rq_tensor *tensor, const uint64_t **dims) {
    *dims = tensor->shape.dims;
    return tensor->shape.rank;
}

rq_label rq_tensor_label(const rq_tensor *tensor) {
    rq_label label = rq_encoding_label(tensor->encoding);
    if (tensor->stored_as)
        snprintf(label.text, sizeof label.text, "%s", tensor->stored_as);
    return label;
}

bool rq_require_weights(const rq_tensor *tensor, const rq_shape *shape, rq_error *error) {
    return (rq_shape_equal(&tensor->shape, shape) && rq_encoding_is_real(tensor->encoding)) ||
           rq_fail(error, "%s: %s is %s %s, but the config calls for weights of %s",
                   rq_tensor_path(tensor), tensor->name, rq_tensor_label(tensor).text,
                   rq_shape_label(&tensor->shape).text, rq_shape_label(shape).text);
}

rq_tensor rq_tensor_matrix(const rq_tensor *tensor, size_t index) {
    rq_tensor matrix = *tensor;
    if (tensor->shape.rank == 2)
        return matrix;
    matrix.shape = (rq_shape){2, {rq_tensor_rows(tensor), rq_tensor_cols(tensor)}};
    rq_drop_hashes(&matrix);
    matrix.unturned = NULL;
    matrix.stored_bytes = rq_share(tensor->stored_bytes, 1, tensor->shape.dims[0]);
    matrix.first_matrix = index;
    return matrix;
}

static bool read_parts(const rq_tensor *tensor, const rq_window *window, const rq_band *band,
                       rq_error *error) {
    for (int part = 0; part < rq_part_count(tensor->encoding); part++) {
        const rq_extent *extent = &tensor->parts[part];
        const uint64_t offset = extent->offset + rq_window_offset(window, tensor->encoding, part);
        if (!rq_file_read(extent->file, offset, rq_band_part_bytes(band, part), band->parts[part],
                          error))
            return false;
    }
    return true;
}

bool rq_fill_band(const rq_tensor *tensor, size_t matrix, const rq_band *band, rq_error *error) {
    const rq_window window = {tensor->first_matrix + matrix, rq_tensor_rows(tensor),
                              band->first_row, band->rows, band->cols};
    return tensor->read ? tensor->read(tensor->state, window.matrix, band, error)
                        : read_parts(tensor, &window, band, error);
}

/* rq_file_gather, but a system call costs as much as copying a few pages, so close pieces are read
 * together. */
static bool gather(const rq_file *file, uint64_t offset, size_t size, size_t count, size_t stride,
                   uint8_t *data, rq_error *error) {
    enum { CLOSE = 8 << 10, RUN_BYTES = 256 << 10 };
    if (stride > CLOSE)
        return rq_file_gather(file, offset, size, count, stride, data, error);
    rq_scratch run = {0};
    bool ok = rq_scratch_reserve(&run, RUN_BYTES, error);
    for (size_t done = 0, pieces; ok && done < count; done += pieces) {
        pieces = rq_min(RUN_BYTES / stride, count - done);
        ok = rq_file_read(file, offset + done * stride, (pieces - 1) * stride + size, run.data,
                          error);
        for (size_t i = 0; ok && i < pieces; i++)
            memcpy(data + (done + i) * size, (uint8_t *)run.data + i * stride, size);
    }
    rq_scratch_free(&run);
    return ok;
}

bool rq_fill_columns(const rq_tensor *tensor, size_t matrix, size_t first_col, const rq_band *band,
                     rq_error *error) {
    const rq_encoding encoding = tensor->encoding;
    const rq_window window = {tensor->first_matrix + matrix, rq_tensor_rows(tensor),
                              band->first_row, band->rows, rq_tensor_cols(tensor)};
    if (band->cols == window.cols)
        return read_parts(tensor, &window, band, error);
    for (int part = 0; part < rq_part_count(encoding); part++) {
        const rq_extent *extent = &tensor->parts[part];
        const size_t piece = rq_part_of(encoding, part, band->cols).row_bytes;
        const size_t skipped = rq_part_of(encoding, part, first_col + band->cols).row_bytes - piece;
        if (!gather(extent->file,
                    extent->offset + rq_window_offset(&window, encoding, part) + skipped, piece,
                    rq_band_part_bytes(band, part) / piece,
                    rq_part_of(encoding, part, window.cols).row_bytes, band->parts[part], error))
            return false;
    }
    return true;
}

/* A recut window of plain values covers whole rows, perhaps of several matrices. */
static bool fill_recut(const rq_tensor *tensor, const rq_window *window, const rq_band *band,
                       rq_error *error) {
    const size_t cols = rq_tensor_cols(tensor), rows = rq_tensor_rows(tensor);
    if (tensor->reads_any_cut && !window->matrix)
        return rq_fill_band(tensor, 0, band, error);
    const uint64_t first = rq_window_start(window) / cols;
    const rq_band all = {band->encoding, 0, band->rows * band->cols / cols, cols, {band->parts[0]}};
    for (size_t done = 0; done < all.rows;) {
        const size_t row = (first + done) % rows;
        rq_band piece = rq_band_slice(&all, done, rows - row);
        piece.first_row = row;
        if (!rq_fill_band(tensor, (first + done) / rows, &piece, error))
            return false;
        done += piece.rows;
    }
    return true;
}

bool rq_read_band(const rq_tensor *tensor, const rq_window *window, rq_scratch *scratch,
                  rq_band *band, rq_error *error) {
    *band = rq_window_band(window, tensor->encoding);
    if (!rq_scratch_reserve(scratch, rq_band_bytes(band), error))
        return false;
    rq_band_place(band, scratch->data);
    if (window->cols == rq_tensor_cols(tensor) && window->matrix_rows == rq_tensor_rows(tensor))
        return rq_fill_band(tensor, window->matrix, band, error);
    return tensor->read ? fill_recut(tensor, window, band, error)
                        : read_parts(tensor, window, band, error);
}

bool rq_tensor_read(const rq_tensor *tensor, uint64_t first_row, uint64_t count, float *values,
                    rq_error *error) {
    rq_shape leading = tensor->shape;
    const size_t cols = leading.rank ? leading.dims[--leading.rank] : 1;
    const size_t rows = rq_shape_count(&leading);
    if (first_row > rows || count > rows - first_row)
        return rq_fail_usage(error,
                             "%s has %zu rows, so %" PRIu64 " cannot be read from row %" PRIu64,
                             tensor->name, rows, count, first_row);

    rq_window window = {.matrix_rows = leading.rank ? leading.dims[leading.rank - 1] : 1,
                        .cols = cols};
    const rq_isa isa = rq_isa_best();
    rq_scratch scratch = {0};
    bool ok = true;
    for (size_t done = 0; ok && cols && done < count; done += window.rows) {
        window.matrix = (first_row + done) / window.matrix_rows;
        window.first_row = (first_row + done) % window.matrix_rows;
        window.rows = rq_min(rq_min(count - done, window.matrix_rows - window.first_row),
                             rq_ceil_div(RQ_MAX_COLS, cols));
        rq_band band;
        ok = rq_read_band(tensor, &window, &scratch, &band, error);
        if (ok)
            rq_decode(&band, values + done * cols, isa);
    }
    rq_scratch_free(&scratch);
    return ok;
}

static bool check_hashed(const rq_tensor *view, rq_error *error) {
    for (size_t i = 0; i < view->hashed_count; i++)
        if (!rq_check_tensor(&view->hashed[i], error))
            return false;
    return true;
}

bool rq_stream_tensor(const rq_tensor *tensor, rq_band_visitor *visit, void *context,
                      rq_error *error) {
    const rq_tiling tiling = rq_tiling_of(&tensor->shape, tensor->encoding, tensor->encoding);
    const int hashed = tensor->xxh3 ? rq_part_count(tensor->encoding) : 0;
    rq_hasher hashes[RQ_MAX_PARTS] = {0};
    rq_scratch scratch = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < tiling.count; i++) {
        const rq_window window = rq_tiling_window(&tiling, i);
        rq_band band;
        ok = rq_read_band(tensor, &window, &scratch, &band, error) &&
             (!visit || visit(context, &window, &band, error));
        for (int part = 0; ok && part < hashed; part++)
            rq_hasher_add(&hashes[part], band.parts[part], rq_band_own_bytes(&band, part));
    }

    for (int part = 0; ok && part < hashed; part++)
        if (rq_hasher_digest(&hashes[part]) != tensor->xxh3[part])
            ok = rq_fail(error, "%s: %s is damaged: its hash is not the manifest's",
                         rq_tensor_path(tensor), tensor->name);
    rq_scratch_free(&scratch);
    return ok && check_hashed(tensor, error);
}

bool rq_check_tensor(const rq_tensor *tensor, rq_error *error) {
    return tensor->xxh3 ? rq_stream_tensor(tensor, NULL, NULL, error) : check_hashed(tensor, error);
}

struct decoding {
    float *values;
    rq_isa isa;
};

static bool decode_band(void *context, const rq_window *window, const rq_band *band,
                        rq_error *error) {
    (void)error;
    const struct decoding *decoding = context;
    rq_decode(band, decoding->values + rq_window_start(window), decoding->isa);
    return true;
}

bool rq_decode_tensor(const rq_tensor *tensor, float *values, rq_isa isa, rq_error *error) {
    return rq_stream_tensor(tensor, decode_band, &(struct decoding){values, isa}, error);
}

bool rq_tensors_identical(const rq_tensor *a, const rq_tensor *b, bool *identical,
                          rq_error *error) {
    *identical =
        rq_shape_equal(&a->shape, &b->shape) && rq_encoding_equal(a->encoding, b->encoding);
    const rq_tiling tiling = rq_tiling_of(&a->shape, a->encoding, a->encoding);
    rq_scratch scratch[2] = {0};
    bool ok = true;
    for (size_t i = 0; ok && *identical && i < tiling.count; i++) {
        const rq_window window = rq_tiling_window(&tiling, i);
        rq_band bands[2];
        ok = rq_read_band(a, &window, &scratch[0], &bands[0], error) &&
             rq_read_band(b, &window, &scratch[1], &bands[1], error);
        for (int part = 0; ok && part < rq_part_count(a->encoding); part++)
            *identical &= memcmp(bands[0].parts[part], bands[1].parts[part],
                                 rq_band_part_bytes(&bands[0], part)) == 0;
    }
    rq_scratch_free(&scratch[0]);
    rq_scratch_free(&scratch[1]);
    return ok;
}
