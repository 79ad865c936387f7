#include "verify/surrogate.h"

#include <math.h>
#include <stdlib.h>

#include "quant/stats.h"

void rq_surrogate_project(const rq_surrogate *surrogate, rq_dense rows, float *scratch) {
    if (!surrogate->count)
        return;
    const rq_algebra *algebra = rq_quick_algebra();
    const rq_dense directions = rq_dense_of(surrogate->inputs, surrogate->count, rows.cols);
    const rq_dense parts = rq_dense_of(scratch, rows.rows, surrogate->count);
    algebra->gemm(algebra->device, parts, 1, rows, rq_transposed(directions), false);
    algebra->gemm(algebra->device, rows, -1, parts, directions, true);
}

/* Values that are not finite stay so. They spoil the source's own KL, and the priors decide. */
static bool read_rows(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const rq_surrogate *self = state;
    const rq_isa isa = rq_isa_best();
    const size_t count = band->rows * band->cols, floats = count + band->rows * self->count;
    const size_t first = matrix * rq_tensor_rows(self->source) + band->first_row;
    rq_band codes = {self->encoding, 0, band->rows, band->cols, {0}};
    rq_scratch scratch = {0};
    float *values = band->parts[0];
    const bool ok =
        rq_scratch_reserve(&scratch, floats * sizeof(float) + rq_band_bytes(&codes), error) &&
        rq_tensor_read(self->source, first, band->rows, values, error);
    if (ok && isfinite(rq_peak(values, count, isa))) {
        float *errors = scratch.data;
        rq_band_place(&codes, errors + floats);
        rq_encode(&codes, values, RQ_SEARCH, isa);
        rq_decode(&codes, errors, isa);
        for (size_t i = 0; i < count; i++)
            errors[i] -= values[i];
        rq_surrogate_project(self, rq_dense_of(errors, band->rows, band->cols), errors + count);
        for (size_t i = 0; i < count; i++)
            values[i] += self->gain * errors[i];
    }
    rq_scratch_free(&scratch);
    return ok;
}

rq_surrogate *rq_surrogate_begin(const rq_tensor *source, rq_encoding encoding, float gain,
                                 size_t capacity, rq_arena *arena, rq_error *error) {
    rq_surrogate *self = rq_arena_alloc(arena, 1, sizeof *self, error);
    float *inputs =
        rq_arena_buffer(arena, capacity + 1, rq_tensor_cols(source) * sizeof(float), error);
    if (!self || !inputs)
        return NULL;
    const rq_tensor tensor = {source->name,       source->shape,     rq_plain_encoding(RQ_F32),
                              {source->parts[0]}, .read = read_rows, .state = self};
    *self = (rq_surrogate){tensor, source, encoding, gain, inputs, 0};
    return self;
}

static int by_value(const void *left, const void *right) {
    const float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* With X the inputs and L·Lᵀ = X·Xᵀ + λ, the directions are L⁻¹·X. The damping λ leaves most of a
 * direction that only one input has, unless that input is huge. */
bool rq_surrogate_end_inputs(rq_surrogate *self, rq_error *error) {
    const size_t count = self->count;
    rq_scratch scratch = {0};
    if (!count || !rq_scratch_reserve(&scratch, (count + 1) * count * sizeof(float), error))
        return !count;
    const rq_dense inputs = rq_dense_of(self->inputs, count, rq_tensor_cols(self->source));
    const rq_dense gram = rq_dense_of(scratch.data, count, count);
    float *energies = gram.values + count * count;
    rq_gemm(gram, 1, inputs, rq_transposed(inputs), false);
    for (size_t i = 0; i < count; i++)
        energies[i] = gram.values[i * (count + 1)];
    qsort(energies, count, sizeof *energies, by_value);
    for (size_t i = 0; i < count; i++) /* the second term is for huge inputs that repeat */
        gram.values[i * (count + 1)] +=
            2 * energies[count / 2] + 1e-3f * gram.values[i * (count + 1)];
    if (rq_openblas.cholesky(NULL, gram))
        rq_openblas.solve(NULL, gram, inputs);
    else
        self->count = 0;
    rq_scratch_free(&scratch);
    return true;
}
