#include "formats/npy.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

/* The magic, version 1.0, and the length of a description that pads the header to 256 bytes. */
enum { LENGTH = 246 };
static const unsigned char preamble[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, LENGTH, 0};

/* The format has no place for a writer's name, so our mark is this length, with a description that
 * ends in ")}". NumPy would pad the same array's header to 128 bytes, and end it in "), }". */
static bool is_ours(const char *opening) {
    const char *description = opening + sizeof preamble;
    return memcmp(opening, preamble, sizeof preamble) == 0 &&
           rq_starts_with(description, "{'descr': '<") && memmem(description, LENGTH, ")}  ", 4);
}

bool rq_npy_create(rq_output *output, const char *path, rq_error *error) {
    return rq_output_create(output, path, is_ours, error);
}

void rq_npy_write_header(const rq_output *output, rq_dtype dtype, const rq_shape *shape) {
    const rq_label list = rq_shape_label(shape);
    char description[2 * LENGTH];
    snprintf(description, sizeof description,
             "{'descr': '<%c%u', 'fortran_order': False, 'shape': (%.*s%s)}",
             rq_dtype_is_float(dtype) ? 'f' : 'i', rq_dtype_bits(dtype) / 8,
             (int)strlen(list.text) - 2, list.text + 1, shape->rank == 1 ? "," : "");
    fwrite(preamble, 1, sizeof preamble, output->file);
    fprintf(output->file, "%-*s\n", LENGTH - 1, description);
}

bool rq_npy_begin(rq_output *output, const char *path, rq_dtype dtype, const rq_shape *shape,
                  rq_error *error) {
    if (!rq_npy_create(output, path, error))
        return false;
    rq_npy_write_header(output, dtype, shape);
    return true;
}

struct description {
    size_t item_size, rows, cols;
    bool is_signed, by_columns;
};

/* Steps past `words` and any spaces after them. NULL, once it fails, stays NULL. */
static const char *past(const char *text, const char *words) {
    if (!text || !rq_starts_with(text, words))
        return NULL;
    text += strlen(words);
    return text + strspn(text, " ");
}

static const char *past_number(const char *text, size_t *number) {
    char *end = NULL;
    if (text && isdigit((unsigned char)*text))
        *number = strtoull(text, &end, 10);
    return end;
}

static const char *value_of(const char *text, const char *key) {
    return past(strstr(text, key), key);
}

static bool describe_integers(const char *text, struct description *to) {
    const char *type = past(value_of(text, "'descr':"), "'");
    if (!type || !(*type == '<' || *type == '|') || !(type[1] == 'i' || type[1] == 'u'))
        return false;
    to->is_signed = type[1] == 'i';
    to->by_columns = past(value_of(text, "'fortran_order':"), "True");
    const char *rest = past_number(past(value_of(text, "'shape':"), "("), &to->rows);
    return past(past_number(past(rest, ","), &to->cols), ")") &&
           past(past_number(type + 2, &to->item_size), "'") && to->item_size &&
           to->item_size <= sizeof(int64_t);
}

static int64_t integer_at(const char *bytes, const struct description *description) {
    const bool is_negative = description->is_signed && bytes[description->item_size - 1] & 0x80;
    int64_t value = is_negative ? -1 : 0;
    memcpy(&value, bytes, description->item_size);
    return value;
}

/* NumPy writes a later version only for a description that is longer than a matrix's. */
bool rq_npy_read_integers(rq_npy_integers *matrix, const char *path, size_t limit, rq_arena *arena,
                          rq_error *error) {
    enum { VERSION_END = 8 };
    size_t size;
    char *file = rq_read_whole(arena, path, sizeof preamble + UINT16_MAX + limit * sizeof(int64_t),
                               &size, error);
    if (!file)
        return false;
    if (size < sizeof preamble || memcmp(file, preamble, VERSION_END) != 0)
        return rq_fail(error, "%s: it is no .npy file of version 1.0", path);
    uint16_t length;
    memcpy(&length, file + VERSION_END, sizeof length);
    const size_t start = sizeof preamble + length;
    if (start > size)
        return rq_fail(error, "%s: it is cut short", path);
    file[start - 1] = 0;
    struct description d;
    if (!length || !describe_integers(file + sizeof preamble, &d))
        return rq_fail(error, "%s: it holds no matrix of little-endian integers", path);
    if (d.rows > limit || (d.rows && d.cols > limit / d.rows))
        return rq_fail(error, "%s: it is past the limit of %zu values", path, limit);
    const size_t count = d.rows * d.cols;
    if (size - start != count * d.item_size)
        return rq_fail(error, "%s: its size is not that of [%zu, %zu]", path, d.rows, d.cols);
    *matrix =
        (rq_npy_integers){d.rows, d.cols, rq_arena_alloc(arena, count, sizeof(int64_t), error)};
    for (size_t i = 0; matrix->values && i < count; i++) {
        const size_t stored = d.by_columns ? i % d.cols * d.rows + i / d.cols : i;
        matrix->values[i] = integer_at(file + start + stored * d.item_size, &d);
    }
    return matrix->values;
}
