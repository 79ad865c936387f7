#include "convert/calibration/hessian.h"

#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"

enum { STAGED_ROWS = 512, TILE = 32 };

/* The damping is this many times the energy that chance gives a direction. Less fits the text
 * better, and other text far worse. */
static const double DAMPING_BY_CHANCE = 2;
/* Neighbouring tokens are alike, so even in varied text about so many count as one. */
static const double TOKENS_ALIKE = 3;

static bool begin_on_device(rq_hessian *hessian, rq_error *error) {
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size, both = size + hessian->error_size;
    algebra->release(algebra->device);
    float *buffer = algebra->allocate(algebra->device, both * (size + STAGED_ROWS), error);
    if (!buffer)
        return false;
    hessian->gram_sum = buffer;
    hessian->drift_sum = buffer + size * size;
    hessian->staging = buffer + both * size;
    return true;
}

bool rq_hessian_begin(rq_hessian *hessian, size_t size, size_t error_size, bool through_weights,
                      rq_algebra algebra, rq_effort *effort, rq_arena *arena, rq_error *error) {
    float *sums = rq_arena_buffer(arena, size + error_size, size * sizeof(float), error);
    float *drift = sums && error_size ? sums + size * size : NULL;
    *hessian = (rq_hessian){
        .size = size,
        .values = sums,
        .damping = 0.01f,
        .variety = 1,
        .drift = drift,
        .error_size = error_size,
        .through_weights = through_weights,
        .effort = effort,
        .algebra = algebra,
        .gram_sum = sums,
        .drift_sum = drift,
        .factor = rq_arena_buffer(arena, size, size * sizeof(float), error),
        .order = rq_arena_alloc(arena, size, sizeof(uint32_t), error),
        .energies = rq_arena_alloc(arena, size, 2 * sizeof(float), error),
    };
    if (!sums || !hessian->factor || !hessian->order || !hessian->energies ||
        !rq_spread_begin(&hessian->spread, size, arena, error))
        return false;
    return !algebra.allocate || begin_on_device(hessian, error);
}

/* From where the algebra reaches them. */
static void add_products(const rq_hessian *hessian, const float *inputs, const float *errors,
                         size_t count) {
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size, error_size = hessian->error_size;
    const rq_dense rows = rq_dense_of(inputs, count, size);
    algebra->add_gram(algebra->device, rq_dense_of(hessian->gram_sum, size, size), 1,
                      rq_transposed(rows));
    if (error_size)
        algebra->gemm(algebra->device, rq_dense_of(hessian->drift_sum, error_size, size), 1,
                      rq_transposed(rq_dense_of(errors, count, error_size)), rows, true);
}

static bool add_on_device(const rq_hessian *hessian, const float *inputs, const float *errors,
                          size_t count, rq_error *error) {
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size, error_size = hessian->error_size;
    float *staged_inputs = hessian->staging, *staged_errors = staged_inputs + STAGED_ROWS * size;
    for (size_t first = 0; first < count; first += STAGED_ROWS) {
        const size_t rows = rq_min(STAGED_ROWS, count - first);
        algebra->copy(algebra->device, staged_inputs, inputs + first * size, rows * size);
        if (error_size)
            algebra->copy(algebra->device, staged_errors, errors + first * error_size,
                          rows * error_size);
        add_products(hessian, staged_inputs, staged_errors, rows);
    }
    return algebra->finish(algebra->device, error);
}

double rq_summing_work(size_t size, size_t error_size, size_t count) {
    return (double)count * (double)size * ((double)size / 2 + (double)error_size);
}

bool rq_hessian_add(rq_hessian *hessian, const float *inputs, const float *errors, size_t count,
                    rq_error *error) {
    hessian->count += count;
    rq_spread_add(&hessian->spread, inputs, count);
    if (!hessian->staging)
        add_products(hessian, inputs, errors, count);
    else if (!add_on_device(hessian, inputs, errors, count, error))
        return false;
    return rq_effort_add(hessian->effort,
                         rq_summing_work(hessian->size, hessian->error_size, count), error);
}

static float *energy_of(const rq_hessian *hessian, size_t col) {
    return &hessian->values[col * (hessian->size + 1)];
}

static int compare(float a, float b, size_t i, size_t j) {
    return a == b ? (i > j) - (i < j) : a < b ? -1 : 1;
}

static int by_energy(const void *left, const void *right, void *context) {
    const rq_hessian *hessian = context;
    const size_t i = *(const uint32_t *)left, j = *(const uint32_t *)right;
    const size_t block = hessian->ordering.block;
    const bool same_block = !block || i / block == j / block;
    const float *energies = hessian->energies + (same_block ? hessian->size : 0);
    return compare(energies[i], energies[j], i, j);
}

/* Gives each column the energy of the `width` that it is among. */
static void sum_energies(const rq_hessian *hessian, size_t width, float *energies) {
    for (size_t first = 0; width && first < hessian->size; first += width) {
        float sum = 0;
        for (size_t col = first; col < first + width; col++)
            sum += *energy_of(hessian, col);
        for (size_t col = first; col < first + width; col++)
            energies[col] = sum;
    }
}

static void put_in_order(rq_hessian *hessian, rq_ordering ordering) {
    hessian->ordering = ordering;
    sum_energies(hessian, ordering.block, hessian->energies);
    sum_energies(hessian, ordering.run, hessian->energies + hessian->size);
    for (size_t i = 0; i < hessian->size; i++)
        hessian->order[i] = (uint32_t)i;
    qsort_r(hessian->order, hessian->size, sizeof *hessian->order, by_energy, hessian);
}

/* Windows that repeat one another agree, and tell no more for it. */
static double least_variance(const rq_hessian *hessian) {
    return TOKENS_ALIKE / ((double)hessian->count * hessian->variety + 1);
}

/* Half of the damping follows each column's own energy, and less where that too is chance. */
static void damp(const rq_hessian *hessian) {
    const float own = (float)(0.5 / (1 + 20 * least_variance(hessian)));
    for (size_t i = 0; i < hessian->size; i++)
        *energy_of(hessian, i) +=
            hessian->damping * (own * *energy_of(hessian, i) + (1 - own) * hessian->floor);
}

static void mirror_rows(void *context, size_t index) {
    const rq_hessian *hessian = context;
    const size_t size = hessian->size, first = index * TILE, end = rq_min(first + TILE, size);
    for (size_t left = first; left < size; left += TILE)
        for (size_t i = first; i < end; i++)
            for (size_t j = rq_max(left, i + 1); j < rq_min(left + TILE, size); j++)
                hessian->values[i * size + j] = hessian->values[j * size + i];
}

/* Leaves H on the host, whole and damped. */
static bool end_sums(rq_hessian *hessian, rq_error *error) {
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size;
    if (hessian->staging) {
        algebra->copy(algebra->device, hessian->values, hessian->gram_sum,
                      (size + hessian->error_size) * size);
        if (!algebra->finish(algebra->device, error))
            return false;
    }
    for (size_t i = 0; i < size; i++)
        if (!isfinite(*energy_of(hessian, i)))
            return rq_fail(error, "its inputs are not finite; requant-verify looks for the cause "
                                  "in the weights");
    rq_parallel_each(rq_ceil_div(size, TILE), mirror_rows, hessian);

    /* A few columns can hold nearly all the energy, so the floor follows the median and not the
     * mean. It also gives a column that was never used a weight of its own. */
    put_in_order(hessian, (rq_ordering){.run = 1});
    const float median = *energy_of(hessian, hessian->order[size / 2]);
    const float largest = *energy_of(hessian, hessian->order[size - 1]);
    hessian->floor = fmaxf(fmaxf(median, 1e-12f * largest), 1e-20f);
    const double chance =
        fmax(rq_spread_variance(&hessian->spread, hessian->floor), least_variance(hessian));
    hessian->damping += (float)(DAMPING_BY_CHANCE * (double)size * chance);
    damp(hessian);
    return true;
}

static void order_row(void *context, size_t row) {
    const rq_hessian *hessian = context;
    const float *from = hessian->values + hessian->order[row] * hessian->size;
    for (size_t j = 0; j <= row; j++)
        hessian->factor[row * hessian->size + j] = from[hessian->order[j]];
}

static bool factor(rq_hessian *hessian) {
    const rq_algebra *algebra = rq_host_algebra(&hessian->algebra);
    rq_parallel_each(hessian->size, order_row, hessian);
    return algebra->cholesky(algebra->device,
                             rq_dense_of(hessian->factor, hessian->size, hessian->size));
}

double rq_factoring_work(size_t size) {
    enum { REORDERING = 200 }; /* of each element */
    return (double)size * (double)size * ((double)size / 6 + REORDERING);
}

bool rq_hessian_factor(rq_hessian *hessian, rq_ordering ordering, rq_error *error) {
    enum { ATTEMPTS = 8 };
    const rq_ordering last = hessian->ordering;
    if (last.block == ordering.block && last.run == ordering.run)
        return true;
    if (!last.run && !end_sums(hessian, error))
        return false;
    put_in_order(hessian, ordering);
    for (int attempt = 1; !factor(hessian); attempt++) {
        if (attempt == ATTEMPTS)
            return rq_fail(error, "the Hessian of its inputs cannot be factored");
        hessian->damping *= 4;
        damp(hessian);
    }
    return true;
}
