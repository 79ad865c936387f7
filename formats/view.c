#include "formats/view.h"

#include <string.h>

#include "quant/carry.h"
#include "quant/gguf/twin.h"
#include "quant/stats.h"

struct view {
    rq_tensor source;
    const uint32_t *order;
    const rq_tensor *scales, *below;
    rq_transposer *transposer;
    size_t first, run;
    float (*change)(float);
};

static bool wrap(rq_tensor *tensor, struct view settings, rq_reader *read, rq_arena *arena,
                 rq_error *error) {
    if (rq_tensor_cols(tensor) > RQ_MAX_COLS)
        return rq_fail(error, "%s: %s: its rows are past the limit of %d values",
                       rq_tensor_path(tensor), tensor->name, RQ_MAX_COLS);
    struct view *view = rq_arena_alloc(arena, 1, sizeof *view, error);
    if (!view)
        return false;
    *view = settings;
    view->source = *tensor;
    tensor->stored_bytes = rq_tensor_bytes(tensor);
    tensor->read = read;
    tensor->state = view;
    tensor->reads_any_cut = false;
    tensor->first_matrix = 0;
    rq_drop_hashes(tensor);
    tensor->unturned = NULL;
    return true;
}

static void set_encoding(rq_tensor *tensor, rq_encoding encoding, const char *stored_as) {
    if (!tensor->stored_as)
        tensor->stored_as = stored_as;
    tensor->encoding = encoding;
}

/* The source's rows for a band of the view, as stored and then as floats. */
static bool read_source(const struct view *view, size_t matrix, const rq_band *band,
                        rq_scratch scratch[2], rq_band *stored, rq_error *error) {
    *stored = (rq_band){view->source.encoding, band->first_row, band->rows,
                        rq_tensor_cols(&view->source), .parts = {0}};
    if (!rq_scratch_reserve(&scratch[0], rq_band_bytes(stored), error) ||
        !rq_scratch_reserve(&scratch[1], 2 * stored->rows * stored->cols * sizeof(float), error))
        return false;
    rq_band_place(stored, scratch[0].data);
    if (!rq_fill_band(&view->source, matrix, stored, error))
        return false;
    rq_decode(stored, scratch[1].data, rq_isa_best());
    return true;
}

static bool read_floats(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    rq_scratch scratch[2] = {0};
    rq_band stored;
    const bool ok = read_source(view, matrix, band, scratch, &stored, error);
    for (size_t row = 0; ok && row < band->rows; row++) {
        const float *from = (float *)scratch[1].data + row * stored.cols + view->first;
        float *to = (float *)band->parts[0] + row * band->cols;
        for (size_t k = 0; k < band->cols; k++)
            to[k] = from[view->order ? view->order[k] : k];
        for (size_t k = 0; view->change && k < band->cols; k++)
            to[k] = view->change(to[k]);
    }
    rq_scratch_free(&scratch[0]);
    rq_scratch_free(&scratch[1]);
    return ok;
}

static bool view_as_floats(rq_tensor *tensor, struct view settings, rq_arena *arena,
                           rq_error *error) {
    const char *label = rq_arena_strdup(arena, rq_tensor_label(tensor).text, error);
    if (!label || !wrap(tensor, settings, read_floats, arena, error))
        return false;
    set_encoding(tensor, rq_plain_encoding(RQ_F32), rq_tensor_is_quantized(tensor) ? label : NULL);
    return true;
}

bool rq_view_floats(rq_tensor *tensor, float (*change)(float), const uint32_t *order,
                    rq_arena *arena, rq_error *error) {
    return view_as_floats(tensor, (struct view){.order = order, .change = change}, arena, error);
}

/* Reads the source's rows from `low` to `high` at once, and picks the band's among them. */
static bool pick_rows(const struct view *view, size_t matrix, const rq_band *band, size_t low,
                      size_t high, rq_error *error) {
    rq_band all = {band->encoding, low, high - low + 1, band->cols, {0}};
    rq_scratch scratch = {0};
    if (!rq_scratch_reserve(&scratch, rq_band_bytes(&all), error))
        return false;
    rq_band_place(&all, scratch.data);
    const bool ok = rq_fill_band(&view->source, matrix, &all, error);
    for (int part = 0; ok && part < rq_part_count(band->encoding); part++) {
        const rq_part layout = rq_part_of(band->encoding, part, band->cols);
        const size_t size = layout.row_bytes;
        if (layout.rows_shared == RQ_ALL_ROWS)
            memcpy(band->parts[part], all.parts[part], size);
        for (size_t row = 0; layout.rows_shared == 1 && row < band->rows; row++)
            memcpy((char *)band->parts[part] + row * size,
                   (char *)all.parts[part] + (view->order[band->first_row + row] - low) * size,
                   size);
    }
    rq_scratch_free(&scratch);
    return ok;
}

static bool read_rows(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    size_t low = SIZE_MAX, high = 0, jumps = 0;
    for (size_t i = 0; view->order && i < band->rows; i++) {
        const uint32_t *at = view->order + band->first_row + i;
        low = rq_min(low, *at);
        high = rq_max(high, *at);
        jumps += i && *at != at[-1] + 1;
    }
    /* A read costs about as much as copying a few rows. */
    if (jumps && high - low < band->rows + 4 * jumps && rq_encode_step(band->encoding) == 1)
        return pick_rows(view, matrix, band, low, high, error);
    for (size_t done = 0, run; done < band->rows; done += run) {
        const size_t row = band->first_row + done;
        const uint32_t *order = view->order ? view->order + row : NULL;
        run = order ? 1 : band->rows;
        while (order && done + run < band->rows && order[run] == order[0] + run)
            run++;
        rq_band piece = rq_band_slice(band, done, run);
        piece.first_row = order ? *order : view->first + row;
        if (!rq_fill_band(&view->source, matrix, &piece, error))
            return false;
    }
    return true;
}

bool rq_keeps_row_blocks(rq_encoding encoding, size_t first, const uint32_t *order, size_t rows) {
    const size_t step = rq_encode_step(encoding);
    for (size_t row = 0; order && step > 1 && row < rows; row++)
        if (row % step ? order[row] != order[row - 1] + 1 : order[row] % step)
            return false;
    return first % step == 0;
}

static bool select_rows(rq_tensor *tensor, struct view settings, size_t rows, rq_arena *arena,
                        rq_error *error) {
    const bool vector = tensor->shape.rank == 1;
    uint64_t *axis = &tensor->shape.dims[vector ? 0 : tensor->shape.rank - 2];
    if (!rq_keeps_row_blocks(tensor->encoding, settings.first, settings.order, rows) &&
        !rq_view_floats(tensor, NULL, NULL, arena, error))
        return false;
    if (!(vector ? view_as_floats(tensor, settings, arena, error)
                 : wrap(tensor, settings, read_rows, arena, error)))
        return false;
    tensor->stored_bytes = rq_share(tensor->stored_bytes, rows, *axis);
    *axis = rows;
    return true;
}

bool rq_view_rows(rq_tensor *tensor, const uint32_t *order, size_t rows, rq_arena *arena,
                  rq_error *error) {
    return select_rows(tensor, (struct view){.order = order}, rows, arena, error);
}

bool rq_view_slice(rq_tensor *tensor, size_t first, size_t rows, rq_arena *arena, rq_error *error) {
    return select_rows(tensor, (struct view){.first = first}, rows, arena, error);
}

static bool read_moved_columns(const void *state, size_t matrix, const rq_band *band,
                               rq_error *error) {
    const struct view *view = state;
    const size_t run_bytes = rq_part_of(band->encoding, 0, view->run).row_bytes;
    const size_t runs = band->cols / view->run;
    rq_scratch row = {0};
    const bool ok = rq_scratch_reserve(&row, runs * run_bytes, error) &&
                    rq_fill_band(&view->source, matrix, band, error);
    for (size_t i = 0; ok && i < band->rows; i++) {
        uint8_t *bytes = (uint8_t *)band->parts[0] + i * runs * run_bytes;
        memcpy(row.data, bytes, runs * run_bytes);
        for (size_t j = 0; j < runs; j++)
            memcpy(bytes + j * run_bytes,
                   (uint8_t *)row.data + view->order[j * view->run] / view->run * run_bytes,
                   run_bytes);
    }
    rq_scratch_free(&row);
    return ok;
}

bool rq_view_columns(rq_tensor *tensor, const uint32_t *order, size_t run, rq_arena *arena,
                     rq_error *error) {
    if (rq_part_count(tensor->encoding) > 1 || !rq_encoding_takes_width(tensor->encoding, run))
        return rq_view_floats(tensor, NULL, order, arena, error);
    return wrap(tensor, (struct view){.order = order, .run = run}, read_moved_columns, arena,
                error);
}

static bool read_scaled(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    float scale, *values = band->parts[0];
    if (!rq_tensor_read(view->scales, matrix % rq_tensor_rows(view->scales), 1, &scale, error) ||
        !rq_fill_band(&view->source, matrix, band, error))
        return false;
    for (size_t i = 0; i < band->rows * band->cols; i++)
        values[i] *= scale;
    return true;
}

bool rq_view_scaled(rq_tensor *tensor, const rq_tensor *scales, rq_arena *arena, rq_error *error) {
    const uint64_t count = rq_shape_count(&scales->shape);
    if (!count || (count != 1 && (tensor->shape.rank != 3 || count != tensor->shape.dims[0])))
        return rq_fail(error, "%s: %s must hold one scale, or one for each expert",
                       rq_tensor_path(scales), scales->name);
    rq_tensor *column = rq_arena_alloc(arena, 1, sizeof *column, error);
    if (!column)
        return false;
    *column = *scales;
    if (!rq_view_reshaped(column, &(rq_shape){2, {count, 1}}, arena, error) ||
        !rq_view_floats(tensor, NULL, NULL, arena, error) ||
        !wrap(tensor, (struct view){.scales = column}, read_scaled, arena, error))
        return false;
    tensor->stored_bytes += rq_tensor_bytes(scales);
    return true;
}

/* `first` is the view's rows in a matrix. */
static bool read_reshaped(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    const size_t cols = rq_tensor_cols(&view->source), count = band->rows * band->cols;
    const uint64_t start = (matrix * view->first + band->first_row) * band->cols;
    const size_t rows = rq_ceil_div(start % cols + count, cols);
    rq_scratch floats = {0};
    const bool ok = rq_scratch_reserve(&floats, rows * cols * sizeof(float), error) &&
                    rq_tensor_read(&view->source, start / cols, rows, floats.data, error);
    if (ok)
        memcpy(band->parts[0], (float *)floats.data + start % cols, count * sizeof(float));
    rq_scratch_free(&floats);
    return ok;
}

bool rq_view_reshaped(rq_tensor *tensor, const rq_shape *shape, rq_arena *arena, rq_error *error) {
    const rq_tensor result = {.shape = *shape};
    if (rq_shape_count(shape) != rq_shape_count(&tensor->shape))
        return rq_fail(error, "%s: %s is %s, which does not fit %s", rq_tensor_path(tensor),
                       tensor->name, rq_shape_label(&tensor->shape).text,
                       rq_shape_label(shape).text);
    const bool same_rows = shape->rank >= 2 && rq_tensor_cols(&result) == rq_tensor_cols(tensor) &&
                           rq_tensor_rows(&result) == rq_tensor_rows(tensor);
    if (!same_rows && (tensor->read || tensor->encoding.codec != &rq_plain)) {
        if (!rq_view_floats(tensor, NULL, NULL, arena, error) ||
            !wrap(tensor, (struct view){.first = rq_tensor_rows(&result)}, read_reshaped, arena,
                  error))
            return false;
        tensor->reads_any_cut = true;
    }
    tensor->shape = *shape;
    return true;
}

/* `first` is the view's rows in a matrix. */
static bool read_restacked(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    const size_t rows = rq_tensor_rows(&view->source);
    for (size_t done = 0, run; done < band->rows; done += run) {
        const size_t row = matrix * view->first + band->first_row + done;
        run = rq_min(band->rows - done, rows - row % rows);
        rq_band piece = rq_band_slice(band, done, run);
        piece.first_row = row % rows;
        if (!rq_fill_band(&view->source, row / rows, &piece, error))
            return false;
    }
    return true;
}

bool rq_view_restacked(rq_tensor *tensor, const rq_shape *shape, rq_arena *arena, rq_error *error) {
    const rq_tensor result = {.shape = *shape};
    if (rq_shape_count(shape) != rq_shape_count(&tensor->shape) ||
        rq_tensor_cols(&result) != rq_tensor_cols(tensor) || rq_encode_step(tensor->encoding) > 1)
        return rq_view_reshaped(tensor, shape, arena, error);
    if (!wrap(tensor, (struct view){.first = rq_tensor_rows(&result)}, read_restacked, arena,
              error))
        return false;
    tensor->shape = *shape;
    return true;
}

static bool read_transposed(const void *state, size_t matrix, const rq_band *band,
                            rq_error *error) {
    const struct view *view = state;
    return rq_read_columns(view->transposer, &view->source, matrix, band->first_row, band->rows,
                           band->parts[0], error);
}

bool rq_can_transpose(const rq_tensor *tensor) {
    return (tensor->shape.rank == 2 || tensor->shape.rank == 3) && rq_shape_count(&tensor->shape) &&
           rq_encoding_is_real(tensor->encoding) &&
           rq_max(rq_tensor_rows(tensor), rq_tensor_cols(tensor)) <= RQ_MAX_COLS;
}

bool rq_view_transposed(rq_tensor *tensor, rq_transposer **transposer, rq_arena *arena,
                        rq_error *error) {
    if (tensor->unturned) {
        const char *name = tensor->name;
        *tensor = *tensor->unturned;
        tensor->name = name;
        return true;
    }
    if (!rq_can_transpose(tensor))
        return rq_fail(error, "%s: %s (%s) cannot be transposed", rq_tensor_path(tensor),
                       tensor->name, rq_shape_label(&tensor->shape).text);
    const size_t rows = rq_tensor_rows(tensor), cols = rq_tensor_cols(tensor);
    const char *label = rq_arena_strdup(arena, rq_tensor_label(tensor).text, error);
    if (!label || !(*transposer || (*transposer = rq_transposer_new(arena, error))) ||
        !wrap(tensor, (struct view){.transposer = *transposer}, read_transposed, arena, error))
        return false;
    set_encoding(tensor, rq_column_encoding(tensor), rq_tensor_is_quantized(tensor) ? label : NULL);
    tensor->shape.dims[tensor->shape.rank - 2] = cols;
    tensor->shape.dims[tensor->shape.rank - 1] = rows;
    tensor->unturned = &((const struct view *)tensor->state)->source;
    tensor->hashed = tensor->unturned;
    tensor->hashed_count = 1;
    return true;
}

static bool read_joined(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    const size_t seam = rq_tensor_rows(&view->source);
    const size_t above = rq_min(band->rows, seam - rq_min(seam, band->first_row));
    const rq_band top = rq_band_slice(band, 0, above);
    rq_band bottom = rq_band_slice(band, above, band->rows - above);
    bottom.first_row -= seam;
    return (!top.rows || rq_fill_band(&view->source, matrix, &top, error)) &&
           (!bottom.rows || rq_fill_band(view->below, matrix, &bottom, error));
}

bool rq_view_joined(rq_tensor *tensor, const rq_tensor *below, rq_arena *arena, rq_error *error) {
    rq_tensor *second = rq_arena_alloc(arena, 1, sizeof *second, error);
    if (!second)
        return false;
    *second = *below;
    /* Rows that share a scale could come from both. */
    const bool as_they_are = rq_encoding_equal(tensor->encoding, below->encoding) &&
                             rq_encode_step(tensor->encoding) == 1 &&
                             !rq_encoding_is_rotated(tensor->encoding);
    if (!as_they_are && !(rq_view_floats(tensor, NULL, NULL, arena, error) &&
                          rq_view_floats(second, NULL, NULL, arena, error)))
        return false;
    if (!wrap(tensor, (struct view){.below = second}, read_joined, arena, error))
        return false;
    tensor->shape.dims[tensor->shape.rank - 2] += rq_tensor_rows(below);
    tensor->stored_bytes += rq_tensor_bytes(below);
    return true;
}

static bool read_stack(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    return rq_fill_band((const rq_tensor *)state + matrix, 0, band, error);
}

/* The matrices themselves, or copies in f32 where their encodings differ. */
static const rq_tensor *in_one_encoding(const rq_tensor *matrices, size_t count, rq_arena *arena,
                                        rq_error *error) {
    bool alike = true;
    for (size_t i = 1; i < count; i++)
        alike &= rq_encoding_equal(matrices[i].encoding, matrices[0].encoding);
    if (alike)
        return matrices;
    rq_tensor *floats = rq_arena_alloc(arena, count, sizeof *floats, error);
    for (size_t i = 0; floats && i < count; i++) {
        floats[i] = matrices[i];
        if (!rq_view_floats(&floats[i], NULL, NULL, arena, error))
            return NULL;
    }
    return floats;
}

bool rq_view_stack(rq_tensor *tensor, const rq_tensor *singles, size_t count, rq_arena *arena,
                   rq_error *error) {
    const rq_tensor *matrices = in_one_encoding(singles, count, arena, error);
    if (!matrices)
        return false;
    uint64_t bytes = 0;
    const char *stored_as = NULL;
    for (size_t i = 0; i < count; i++) {
        bytes += rq_tensor_bytes(&matrices[i]);
        stored_as = stored_as ? stored_as : matrices[i].stored_as;
    }
    *tensor = (rq_tensor){
        .name = tensor->name,
        .shape = {3, {count, matrices[0].shape.dims[0], matrices[0].shape.dims[1]}},
        .encoding = matrices[0].encoding,
        .parts = {matrices[0].parts[0]},
        .hashed = singles,
        .hashed_count = count,
        .read = read_stack,
        .state = matrices,
        .stored_as = stored_as,
        .stored_bytes = bytes,
    };
    return true;
}

static bool read_carried(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    const rq_isa isa = rq_isa_best();
    rq_scratch scratch[2] = {0};
    rq_band stored;
    rq_stats stats = {0};
    const bool ok = read_source(view, matrix, band, scratch, &stored, error);
    if (ok) {
        float *values = scratch[1].data, *carried = values + band->rows * band->cols;
        rq_carry(band, &stored, values, isa);
        rq_decode(band, carried, isa);
        rq_measure(&stats, values, carried, band->rows, band->cols, isa);
    }
    rq_scratch_free(&scratch[0]);
    rq_scratch_free(&scratch[1]);
    return ok && (stats.noise == 0 || rq_fail(error, "%s does not fit %s", view->source.name,
                                              rq_encoding_label(band->encoding).text));
}

static bool read_twin(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    rq_band stored = {view->source.encoding, band->first_row, band->rows, band->cols, {0}};
    rq_scratch scratch = {0};
    if (!rq_scratch_reserve(&scratch, rq_band_bytes(&stored), error))
        return false;
    rq_band_place(&stored, scratch.data);
    const bool ok = rq_fill_band(&view->source, matrix, &stored, error);
    if (ok)
        rq_copy_to_twin(band, &stored);
    rq_scratch_free(&scratch);
    return ok;
}

bool rq_view_carried(rq_tensor *tensor, rq_encoding encoding, rq_arena *arena, rq_error *error) {
    const bool is_twin = rq_encoding_equal(rq_twin_of(tensor->encoding), encoding);
    if (!wrap(tensor, (struct view){.first = 0}, is_twin ? read_twin : read_carried, arena, error))
        return false;
    tensor->encoding = encoding;
    return true;
}

static bool read_memory(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    (void)matrix, (void)error;
    const rq_band rows = rq_band_slice(state, band->first_row, band->rows);
    rq_band_copy(band, &rows);
    return true;
}

rq_tensor rq_tensor_in_memory(const rq_tensor *like, const rq_band *band) {
    rq_tensor tensor = {like->name,       {2, {band->rows, band->cols}}, band->encoding,
                        {like->parts[0]}, .read = read_memory,           .state = band};
    tensor.stored_bytes = rq_encoded_bytes(tensor.encoding, &tensor.shape);
    return tensor;
}
