#include "convert/export/arrangement.h"

#include "formats/view.h"

bool rq_arrange(const rq_arrangement *arrangement, rq_tensor *matrices, rq_arena *arena,
                rq_error *error) {
    for (size_t i = 0; i < arrangement->count; i++) {
        const uint32_t *rows = arrangement->rows[i];
        if (rows && !rq_view_rows(&matrices[i], rows, rq_tensor_rows(&matrices[i]), arena, error))
            return false;
        if (i && !rq_view_joined(matrices, &matrices[i], arena, error))
            return false;
    }
    return !arrangement->columns ||
           rq_view_columns(matrices, arrangement->columns, arrangement->run, arena, error);
}

static const uint32_t *invert(const uint32_t *order, size_t count, rq_arena *arena,
                              rq_error *error) {
    uint32_t *inverse = rq_arena_alloc(arena, count, sizeof *inverse, error);
    for (size_t i = 0; inverse && i < count; i++)
        inverse[order[i]] = (uint32_t)i;
    return inverse;
}

bool rq_unarrange(const rq_arrangement *arrangement, size_t source, rq_tensor *tensor,
                  rq_arena *arena, rq_error *error) {
    const rq_tensor *own = arrangement->sources[source];
    const size_t rows = rq_tensor_rows(own);
    size_t first = 0;
    for (size_t i = 0; i < source; i++)
        first += rq_tensor_rows(arrangement->sources[i]);
    if (arrangement->count > 1 && !rq_view_slice(tensor, first, rows, arena, error))
        return false;
    tensor->name = own->name;
    tensor->module = own->module;
    tensor->shape = own->shape; /* a stack of one may be stored as a matrix */

    if (arrangement->rows[source]) {
        const uint32_t *places = invert(arrangement->rows[source], rows, arena, error);
        if (!places || !rq_view_rows(tensor, places, rows, arena, error))
            return false;
    }
    if (!arrangement->columns)
        return true;
    const uint32_t *places = invert(arrangement->columns, rq_tensor_cols(own), arena, error);
    return places && rq_view_columns(tensor, places, arrangement->run, arena, error);
}
