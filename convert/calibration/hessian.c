#include "convert/calibration/hessian.h"

#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "quant/trellis/trellis.h"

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
    float *sums = algebra->allocate(algebra->device, both * (size + STAGED_ROWS), error);
    float *factor = sums ? algebra->allocate(algebra->device, (size + 2) * size, error) : NULL;
    if (!factor)
        return false;
    uint32_t *order = (uint32_t *)(factor + size * size);
    hessian->on_device = (rq_device_hessian){
        sums, sums + size * size, factor, order, order + size, .staging = sums + both * size};
    return true;
}

bool rq_hessian_begin(rq_hessian *hessian, size_t size, size_t error_size, bool through_weights,
                      rq_algebra algebra, rq_effort *effort, rq_arena *arena, rq_error *error) {
    float *sums = rq_arena_buffer(arena, size + error_size, size * sizeof(float), error);
    float *drift = sums && error_size ? sums + size * size : NULL;
    const size_t padded = rq_round_up(size, RQ_STREAM);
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
        .factor = rq_arena_buffer(arena, padded, padded * sizeof(float), error),
        .order = rq_arena_alloc(arena, size, sizeof(uint32_t), error),
        .places = rq_arena_alloc(arena, size, sizeof(uint32_t), error),
        .diagonal = rq_arena_alloc(arena, size, sizeof(float), error),
        .energies = rq_arena_alloc(arena, size, 2 * sizeof(float), error),
    };
    if (!sums || !hessian->factor || !hessian->order || !hessian->places || !hessian->diagonal ||
        !hessian->energies || !rq_spread_begin(&hessian->spread, size, arena, error))
        return false;
    return !algebra.allocate || begin_on_device(hessian, error);
}

static bool is_on_device(const rq_hessian *hessian) {
    return hessian->on_device.values;
}

/* H, where the algebra reaches it. The drift follows it there. */
static rq_dense sums_of(const rq_hessian *hessian) {
    return rq_dense_of(is_on_device(hessian) ? hessian->on_device.values : hessian->values,
                       hessian->size, hessian->size);
}

/* From where the algebra reaches them. */
static void add_products(const rq_hessian *hessian, const float *inputs, const float *errors,
                         size_t count) {
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size, error_size = hessian->error_size;
    const rq_dense rows = rq_dense_of(inputs, count, size), sums = sums_of(hessian);
    algebra->add_gram(algebra->device, sums, 1, rq_transposed(rows));
    if (error_size)
        algebra->gemm(algebra->device, rq_dense_of(sums.values + size * size, error_size, size), 1,
                      rq_transposed(rq_dense_of(errors, count, error_size)), rows, true);
}

static bool add_on_device(const rq_hessian *hessian, const float *inputs, const float *errors,
                          size_t count, rq_error *error) {
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size, error_size = hessian->error_size;
    float *staged_inputs = hessian->on_device.staging,
          *staged_errors = staged_inputs + STAGED_ROWS * size;
    for (size_t first = 0; first < count; first += STAGED_ROWS) {
        const size_t rows = rq_min(STAGED_ROWS, count - first);
        algebra->copy(algebra->device, staged_inputs, inputs + first * size,
                      rows * size * sizeof(float));
        if (error_size)
            algebra->copy(algebra->device, staged_errors, errors + first * error_size,
                          rows * error_size * sizeof(float));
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
    if (!is_on_device(hessian))
        add_products(hessian, inputs, errors, count);
    else if (!add_on_device(hessian, inputs, errors, count, error))
        return false;
    return rq_effort_add(hessian->effort,
                         rq_summing_work(hessian->size, hessian->error_size, count), error);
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
            sum += hessian->diagonal[col];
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
    for (size_t i = 0; i < hessian->size; i++)
        hessian->places[hessian->order[i]] = (uint32_t)i;
}

/* Windows that repeat one another agree, and tell no more for it. */
static double least_variance(const rq_hessian *hessian) {
    return TOKENS_ALIKE / ((double)hessian->count * hessian->variety + 1);
}

/* Half of the damping follows each column's own energy, and less where that too is chance. */
static void damp(const rq_hessian *hessian) {
    const float own = (float)(0.5 / (1 + 20 * least_variance(hessian)));
    for (size_t i = 0; i < hessian->size; i++)
        hessian->diagonal[i] +=
            hessian->damping * (own * hessian->diagonal[i] + (1 - own) * hessian->floor);
}

static void mirror_rows(void *context, size_t index) {
    const rq_hessian *hessian = context;
    const size_t size = hessian->size, first = index * TILE, end = rq_min(first + TILE, size);
    for (size_t left = first; left < size; left += TILE)
        for (size_t i = first; i < end; i++)
            for (size_t j = rq_max(left, i + 1); j < rq_min(left + TILE, size); j++)
                hessian->values[i * size + j] = hessian->values[j * size + i];
}

/* Both make H whole, and read its diagonal. */
static void mirror_on_host(rq_hessian *hessian) {
    rq_parallel_each(rq_ceil_div(hessian->size, TILE), mirror_rows, hessian);
    for (size_t i = 0; i < hessian->size; i++)
        hessian->diagonal[i] = hessian->values[i * (hessian->size + 1)];
}

static bool mirror_on_device(const rq_hessian *hessian, rq_error *error) {
    const rq_algebra *algebra = &hessian->algebra;
    const rq_dense staged = rq_dense_of(hessian->on_device.staging, hessian->size, 1);
    algebra->mirror(algebra->device, sums_of(hessian));
    algebra->gather(algebra->device, staged, rq_diagonal(sums_of(hessian)), NULL, NULL);
    algebra->copy(algebra->device, hessian->diagonal, staged.values, staged.rows * sizeof(float));
    return algebra->finish(algebra->device, error);
}

/* Leaves H whole, and `diagonal` damped. */
static bool end_sums(rq_hessian *hessian, rq_error *error) {
    const size_t size = hessian->size;
    if (!is_on_device(hessian))
        mirror_on_host(hessian);
    else if (!mirror_on_device(hessian, error))
        return false;
    for (size_t i = 0; i < size; i++)
        if (!isfinite(hessian->diagonal[i]))
            return rq_fail(error, "its inputs are not finite; requant-verify looks for the cause "
                                  "in the weights");

    /* A few columns can hold nearly all the energy, so the floor follows the median and not the
     * mean. It also gives a column that was never used a weight of its own. */
    put_in_order(hessian, (rq_ordering){.run = 1});
    const float median = hessian->diagonal[hessian->order[size / 2]];
    const float largest = hessian->diagonal[hessian->order[size - 1]];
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

/* Both give H its damped diagonal, and return a copy of it in order, for the factor to replace. */
static rq_dense reorder_on_host(rq_hessian *hessian) {
    for (size_t i = 0; i < hessian->size; i++)
        hessian->values[i * (hessian->size + 1)] = hessian->diagonal[i];
    rq_parallel_each(hessian->size, order_row, hessian);
    return rq_dense_of(hessian->factor, hessian->size, hessian->size);
}

static rq_dense reorder_on_device(const rq_hessian *hessian) {
    const rq_algebra *algebra = &hessian->algebra;
    const rq_device_hessian *there = &hessian->on_device;
    const size_t size = hessian->size;
    const rq_dense ordered = rq_dense_of(there->factor, size, size);
    algebra->copy(algebra->device, there->order, hessian->order, size * sizeof(uint32_t));
    algebra->copy(algebra->device, there->places, hessian->places, size * sizeof(uint32_t));
    algebra->copy(algebra->device, there->staging, hessian->diagonal, size * sizeof(float));
    algebra->gather(algebra->device, rq_diagonal(sums_of(hessian)),
                    rq_dense_of(there->staging, size, 1), NULL, NULL);
    algebra->gather(algebra->device, ordered, sums_of(hessian), there->order, there->order);
    return ordered;
}

double rq_factoring_work(size_t size) {
    enum { REORDERING = 200 }; /* of each element */
    return (double)size * (double)size * ((double)size / 6 + REORDERING);
}

bool rq_hessian_damp_more(rq_hessian *hessian, int attempt, rq_error *error) {
    enum { ATTEMPTS = 8 };
    if (attempt == ATTEMPTS)
        return rq_fail(error, "the Hessian of its inputs cannot be factored");
    hessian->damping *= 4;
    damp(hessian);
    return true;
}

bool rq_hessian_lend_factor(rq_hessian *hessian, rq_error *error) {
    if (!hessian->ordering.run && !end_sums(hessian, error))
        return false;
    hessian->ordering = (rq_ordering){.run = SIZE_MAX}; /* which nobody asks for */
    return true;
}

bool rq_hessian_factor(rq_hessian *hessian, rq_ordering ordering, rq_error *error) {
    const rq_ordering last = hessian->ordering;
    if (last.block == ordering.block && last.run == ordering.run)
        return true;
    if (!last.run && !end_sums(hessian, error))
        return false;
    put_in_order(hessian, ordering);
    hessian->is_fetched = false;
    const rq_algebra *algebra = &hessian->algebra;
    for (int attempt = 1;; attempt++) {
        const bool is_definite =
            algebra->cholesky(algebra->device, is_on_device(hessian) ? reorder_on_device(hessian)
                                                                     : reorder_on_host(hessian));
        if (is_on_device(hessian) && !algebra->finish(algebra->device, error))
            return false;
        if (is_definite)
            return true;
        if (!rq_hessian_damp_more(hessian, attempt, error))
            return false;
    }
}

bool rq_hessian_fetch(rq_hessian *hessian, rq_error *error) {
    if (!is_on_device(hessian) || hessian->is_fetched)
        return true;
    const rq_algebra *algebra = &hessian->algebra;
    const size_t size = hessian->size, row_bytes = size * sizeof(float);
    algebra->copy(algebra->device, hessian->values, hessian->on_device.values,
                  (size + hessian->error_size) * row_bytes);
    algebra->copy(algebra->device, hessian->factor, hessian->on_device.factor, size * row_bytes);
    hessian->is_fetched = algebra->finish(algebra->device, error);
    return hessian->is_fetched;
}

float *rq_hessian_reserve(rq_hessian *hessian, size_t size, rq_error *error) {
    rq_device_hessian *there = &hessian->on_device;
    if (there->workspace_size < size) {
        there->workspace = hessian->algebra.allocate(hessian->algebra.device, size, error);
        there->workspace_size = there->workspace ? size : 0;
    }
    return there->workspace;
}
