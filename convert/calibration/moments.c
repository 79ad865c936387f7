#include "convert/calibration/moments.h"

#include <math.h>
#include <stdlib.h>

#include "base/dense.h"
#include "base/parallel.h"

static bool begin_on_gpu(rq_moments *moments, rq_error *error) {
    const rq_gpu_sums gpu = moments->gpu;
    gpu.backend->unload(gpu.device);
    return (moments->gpu_gram =
                gpu.backend->begin_sums(gpu.device, moments->size * moments->size, error)) &&
           (!moments->drift || (moments->gpu_drift = gpu.backend->begin_sums(
                                    gpu.device, moments->error_size * moments->size, error)));
}

static void add_on_gpu(const rq_moments *moments, const float *inputs, const float *errors,
                       size_t count) {
    const rq_gpu_sums gpu = moments->gpu;
    const size_t size = moments->size;
    gpu.backend->add_products(gpu.device, moments->gpu_gram, inputs, size, inputs, size, count);
    if (moments->drift)
        gpu.backend->add_products(gpu.device, moments->gpu_drift, errors, moments->error_size,
                                  inputs, size, count);
}

static bool read_from_gpu(const rq_moments *moments, rq_error *error) {
    const rq_gpu_sums gpu = moments->gpu;
    return gpu.backend->read_sums(gpu.device, moments->gpu_gram, moments->size * moments->size,
                                  moments->gram, error) &&
           (!moments->drift ||
            gpu.backend->read_sums(gpu.device, moments->gpu_drift,
                                   moments->error_size * moments->size, moments->drift, error));
}

bool rq_moments_begin(rq_moments *moments, size_t size, size_t error_size, bool through_weights,
                      rq_gpu_sums gpu, rq_effort *effort, rq_arena *arena, rq_error *error) {
    *moments = (rq_moments){
        .size = size,
        .damping = 0.01f,
        .gram = rq_arena_buffer(arena, size, size * sizeof(float), error),
        .error_size = error_size,
        .through_weights = through_weights,
        .effort = effort,
        .gpu = gpu,
        .factor = rq_arena_buffer(arena, size, size * sizeof(float), error),
        .order = rq_arena_alloc(arena, size, sizeof(uint32_t), error),
    };
    return moments->gram && moments->factor && moments->order &&
           (!error_size ||
            (moments->drift = rq_arena_buffer(arena, error_size, size * sizeof(float), error))) &&
           (!gpu.device || begin_on_gpu(moments, error));
}

static void add_on_host(const rq_moments *moments, const float *inputs, const float *errors,
                        size_t count) {
    const size_t size = moments->size, error_size = moments->error_size;
    const rq_dense rows = rq_dense_of(inputs, count, size);
    rq_add_gram(rq_dense_of(moments->gram, size, size), 1, rq_transposed(rows));
    if (moments->drift)
        rq_gemm(rq_dense_of(moments->drift, error_size, size), 1,
                rq_transposed(rq_dense_of(errors, count, error_size)), rows, true);
}

double rq_summing_work(size_t size, size_t error_size, size_t count) {
    return (double)count * (double)size * ((double)size / 2 + (double)error_size);
}

bool rq_moments_add(rq_moments *moments, const float *inputs, const float *errors, size_t count,
                    rq_error *error) {
    moments->count += count;
    (moments->gpu.device ? add_on_gpu : add_on_host)(moments, inputs, errors, count);
    return rq_effort_add(moments->effort,
                         rq_summing_work(moments->size, moments->error_size, count), error);
}

static int by_energy(const void *left, const void *right, void *context) {
    const rq_moments *moments = context;
    const uint32_t i = *(const uint32_t *)left, j = *(const uint32_t *)right;
    const float a = moments->gram[i * (moments->size + 1)],
                b = moments->gram[j * (moments->size + 1)];
    return a == b ? (i > j) - (i < j) : a < b ? -1 : 1;
}

/* A few columns can hold nearly all the energy, so the floor follows the median and not the mean.
 * It also gives a column that was never used a weight of its own. */
static void damp(rq_moments *moments, float damping) {
    const size_t size = moments->size;
    const float median = moments->gram[moments->order[size / 2] * (size + 1)];
    const float largest = moments->gram[moments->order[size - 1] * (size + 1)];
    const float floor = fmaxf(fmaxf(median, 1e-6f * largest), 1e-20f);
    for (size_t i = 0; i < size; i++)
        moments->gram[i * (size + 1)] += damping * (moments->gram[i * (size + 1)] + floor) / 2;
}

static void order_row(void *context, size_t row) {
    const rq_moments *moments = context;
    const float *from = moments->gram + moments->order[row] * moments->size;
    for (size_t j = 0; j <= row; j++)
        moments->factor[row * moments->size + j] = from[moments->order[j]];
}

static bool factor(rq_moments *moments) {
    rq_parallel_each(moments->size, order_row, moments);
    return rq_cholesky(rq_dense_of(moments->factor, moments->size, moments->size));
}

double rq_factoring_work(size_t size) {
    enum { REORDERING = 200 }; /* of each element */
    return (double)size * (double)size * ((double)size / 6 + REORDERING);
}

bool rq_moments_factor(rq_moments *moments, rq_error *error) {
    enum { ATTEMPTS = 8 };
    const size_t size = moments->size;
    if (moments->gpu.device && !read_from_gpu(moments, error))
        return false;
    for (size_t i = 0; i < size; i++) {
        if (!isfinite(moments->gram[i * (size + 1)]))
            return rq_fail(error, "its inputs are not finite; requant-verify looks for the cause "
                                  "in the weights");
        moments->order[i] = (uint32_t)i;
        for (size_t j = 0; j < i; j++)
            moments->gram[j * size + i] = moments->gram[i * size + j];
    }
    qsort_r(moments->order, size, sizeof *moments->order, by_energy, moments);
    /* The fewer inputs a column has, the more of what it shares with others is chance. */
    float damping = moments->damping + 0.25f * (float)size / (float)(moments->count + 1);
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        damp(moments, damping);
        if (factor(moments))
            return true;
        damping *= 4;
    }
    return rq_fail(error, "its inputs' moments cannot be factored");
}
