#include "tools/excerpt.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "base/half.h"
#include "formats/npy.h"
#include "formats/tensor_json.h"
#include "tools/stop.h"
#include "tools/summary.h"

enum { CHUNK_VALUES = 1 << 18 };

struct range {
    uint64_t first, count;
};

struct reading {
    rq_tensor tensor; /* or one expert of it */
    struct range *ranges;
    size_t range_count;
    uint64_t corner[2]; /* of a tile */
    rq_shape shape;
    rq_dtype dtype;
    rq_output out;
    rq_scratch values, halves;
    cli_summary summary;
};

const char *cli_excerpt_flag(const cli_excerpt *excerpt) {
    if (excerpt->rows || excerpt->tile)
        return excerpt->rows ? "--rows" : "--tile";
    if (excerpt->dtype || excerpt->out)
        return excerpt->dtype ? "--dtype" : "--out";
    return excerpt->expert == CLI_ALL_EXPERTS ? NULL : "--expert";
}

/* Moves past a number, and the spaces around it. One that is too large saturates. */
static bool take_number(const char **text, uint64_t *number) {
    char *end;
    *text += strspn(*text, " ");
    *number = strtoull(*text, &end, 10);
    const bool ok = isdigit((unsigned char)**text);
    *text = end + strspn(end, " ");
    return ok;
}

static bool take(const char **text, char mark) {
    return **text == mark && ++*text;
}

static bool select_rows(struct reading *reading, const char *list, rq_arena *arena,
                        rq_error *error) {
    rq_shape leading = reading->tensor.shape;
    leading.rank -= leading.rank > 0;
    const uint64_t rows = rq_shape_count(&leading);
    reading->shape = (rq_shape){2, {0, rq_tensor_cols(&reading->tensor)}};
    if (!(reading->ranges = rq_arena_alloc(arena, strlen(list), sizeof(struct range), error)))
        return false;
    do {
        uint64_t first, last;
        const bool ok = take_number(&list, &first);
        last = first;
        if (!ok || (take(&list, '-') && !take_number(&list, &last)) || last < first ||
            (*list && *list != ','))
            return rq_fail_usage(error, "--rows takes numbers and ranges, as in 0,5,9-12");
        if (last >= rows)
            return rq_fail_usage(error, "%s has %" PRIu64 " rows, so no row %" PRIu64,
                                 reading->tensor.name, rows, last);
        reading->ranges[reading->range_count++] = (struct range){first, last - first + 1};
        reading->shape.dims[0] += last - first + 1;
    } while (take(&list, ','));
    return true;
}

static bool select_tile(struct reading *reading, const char *text, rq_error *error) {
    reading->shape = (rq_shape){2, {RQ_TILE_ROWS, RQ_TILE_COLS}};
    if (!take_number(&text, &reading->corner[0]) || !take(&text, ',') ||
        !take_number(&text, &reading->corner[1]) || *text)
        return rq_fail_usage(error, "--tile takes ROW,COL, as in 1024,256");
    return reading->tensor.shape.rank != 3 ||
           rq_fail_usage(error, "%s is a stack, so --tile needs --expert", reading->tensor.name);
}

static bool select_values(struct reading *reading, const cli_excerpt *excerpt, rq_arena *arena,
                          rq_error *error) {
    rq_tensor *tensor = &reading->tensor;
    if (excerpt->dtype && !(rq_dtype_parse(excerpt->dtype, &reading->dtype) &&
                            (reading->dtype == RQ_F32 || reading->dtype == RQ_F16)))
        return rq_fail_usage(error, "--dtype is f32 or f16");
    if (excerpt->expert != CLI_ALL_EXPERTS) {
        if (tensor->shape.rank != 3 || excerpt->expert >= tensor->shape.dims[0])
            return rq_fail_usage(error, "%s is %s, so it has no expert %" PRIu64, tensor->name,
                                 rq_shape_label(&tensor->shape).text, excerpt->expert);
        *tensor = rq_tensor_matrix(tensor, excerpt->expert);
    }
    reading->shape = tensor->shape;
    if (excerpt->rows && excerpt->tile)
        return rq_fail_usage(error, "give --rows or --tile, not both");
    if (excerpt->rows)
        return select_rows(reading, excerpt->rows, arena, error);
    return !excerpt->tile || select_tile(reading, excerpt->tile, error);
}

/* Leaves the values as the chosen type holds them. */
static bool write_values(struct reading *reading, size_t count, rq_error *error) {
    float *values = reading->values.data;
    const void *data = values;
    if (reading->dtype == RQ_F16) {
        if (!rq_scratch_reserve(&reading->halves, count * sizeof(uint16_t), error))
            return false;
        uint16_t *halves = reading->halves.data;
        for (size_t i = 0; i < count; i++) {
            const float rounded = rq_f16_to_float(halves[i] = rq_float_to_f16(values[i]));
            if (isfinite(values[i]) && !isfinite(rounded))
                return rq_fail(error, "%s: %s: %g is too large for f16",
                               rq_tensor_path(&reading->tensor), reading->tensor.name, values[i]);
            values[i] = rounded;
        }
        data = halves;
    }
    if (reading->out.file)
        fwrite(data, rq_dtype_bits(reading->dtype) / 8, count, reading->out.file);
    return true;
}

static bool take_values(struct reading *reading, size_t count, rq_error *error) {
    if (!write_values(reading, count, error))
        return false;
    cli_summarize(&reading->summary, reading->values.data, count);
    return true;
}

static bool take_band(void *context, const rq_window *window, const rq_band *band,
                      rq_error *error) {
    struct reading *reading = context;
    const size_t count = window->rows * window->cols;
    if (!rq_scratch_reserve(&reading->values, count * sizeof(float), error))
        return false;
    rq_decode(band, reading->values.data, rq_isa_best());
    return take_values(reading, count, error);
}

static bool read_ranges(struct reading *reading, rq_error *error) {
    const size_t cols = reading->shape.dims[1], step = rq_ceil_div(CHUNK_VALUES, rq_max(cols, 1));
    bool ok = rq_scratch_reserve(&reading->values, step * cols * sizeof(float), error);
    for (size_t i = 0; i < reading->range_count; i++)
        for (uint64_t done = 0; ok && done < reading->ranges[i].count; done += step) {
            const size_t rows = rq_min(step, reading->ranges[i].count - done);
            ok = rq_tensor_read(&reading->tensor, reading->ranges[i].first + done, rows,
                                reading->values.data, error) &&
                 take_values(reading, rows * cols, error);
        }
    return ok;
}

/* The statistics leave out the padding. */
static bool read_tile(struct reading *reading, rq_error *error) {
    const rq_tensor *tensor = &reading->tensor;
    const uint64_t row = reading->corner[0], col = reading->corner[1];
    const size_t count = rq_shape_count(&reading->shape);
    if (!rq_scratch_reserve(&reading->values, count * sizeof(float), error) ||
        !rq_tensor_read_tile(tensor, 0, row, col, reading->values.data, error) ||
        !write_values(reading, count, error))
        return false;
    for (size_t i = 0; i < rq_min(RQ_TILE_ROWS, rq_tensor_rows(tensor) - row); i++)
        cli_summarize(&reading->summary, (float *)reading->values.data + i * RQ_TILE_COLS,
                      rq_min(RQ_TILE_COLS, rq_tensor_cols(tensor) - col));
    return true;
}

static bool read_values(struct reading *reading, const cli_excerpt *excerpt, rq_error *error) {
    if (excerpt->rows)
        return read_ranges(reading, error);
    return excerpt->tile ? read_tile(reading, error)
                         : rq_stream_tensor(&reading->tensor, take_band, reading, error);
}

static void show(cli *tool, const struct reading *reading) {
    const cli_summary *summary = &reading->summary;
    const bool any = summary->count > summary->not_finite;
    const struct {
        const char *name;
        double value;
    } figures[] = {
        {"count", (double)summary->count},           {"min", any ? summary->min : NAN},
        {"max", any ? summary->max : NAN},           {"mean", any ? summary->mean : NAN},
        {"std", any ? summary->deviation : NAN},     {"zeros", (double)summary->zeros},
        {"not_finite", (double)summary->not_finite},
    };
    const rq_label encoding = rq_tensor_label(&reading->tensor);
    rq_json_builder *json = &tool->json;
    rq_json_add_string(json, json->root, "name", reading->tensor.name);
    rq_shape_to_json(json, json->root, &reading->shape);
    rq_json_add_string(json, json->root, "encoding", encoding.text);
    if (!tool->wants_json)
        cli_line(stdout, "%s: %s from %s", reading->tensor.name,
                 rq_shape_label(&reading->shape).text, encoding.text);
    for (size_t i = 0; i < RQ_COUNT(figures); i++) {
        const double value = figures[i].value;
        rq_json_add_number(json, json->root, figures[i].name, value);
        if (!tool->wants_json)
            cli_line(stdout, "  %-11s %.*g", figures[i].name, value == rint(value) ? 15 : 6, value);
    }
}

bool cli_show_excerpt(cli *tool, const rq_checkpoint *checkpoint, const cli_excerpt *excerpt,
                      rq_error *error) {
    const rq_tensor *tensor = rq_checkpoint_find(checkpoint, excerpt->tensor, error);
    if (!tensor)
        return false;
    struct reading reading = {*tensor, .dtype = RQ_F32};
    cli_discard_on_stop(&reading.out);
    bool ok = select_values(&reading, excerpt, &tool->arena, error) &&
              (!excerpt->out ||
               rq_npy_begin(&reading.out, excerpt->out, reading.dtype, &reading.shape, error));
    ok = rq_output_end(&reading.out, ok && read_values(&reading, excerpt, error), error);
    cli_discard_on_stop(NULL);
    if (ok)
        show(tool, &reading);
    rq_scratch_free(&reading.values);
    rq_scratch_free(&reading.halves);
    return ok;
}
