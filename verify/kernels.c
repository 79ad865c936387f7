#include "verify/kernels.h"

#include <stdio.h>
#include <string.h>

#include "base/dense.h"
#include "base/random.h"
#include "formats/names.h"
#include "runtime/load.h"

/* The batch is a prime, so that it leaves every kernel a ragged tile. */
enum { BATCH = 19 };

enum kernel { DECODE, DEQUANTIZE, MATVEC, MATMUL, KERNELS };
static const struct {
    const char *name;
    double tolerance;
} kernels[KERNELS] = {{"decode", 0}, {"dequantize", 0}, {"matvec", 5e-4}, {"matmul", 5e-4}};

struct check {
    const rq_backend *backend;
    rq_device *device;
    const rq_matrix *matrix;
    float *inputs, *expected, *actual; /* of the products */
    rq_scratch reference, tuned;       /* a band's values */
    rq_stats stats[KERNELS];
};

static bool check_band(void *context, const rq_window *window, const rq_band *band,
                       rq_error *error) {
    struct check *check = context;
    const size_t rows = band->rows, cols = band->cols;
    if (!rq_scratch_reserve(&check->reference, rows * cols * sizeof(float), error) ||
        !rq_scratch_reserve(&check->tuned, rows * cols * sizeof(float), error))
        return false;
    float *reference = check->reference.data, *tuned = check->tuned.data;
    const rq_isa isa = rq_isa_best();
    rq_decode(band, reference, RQ_ISA_SCALAR);
    rq_decode(band, tuned, isa);
    rq_measure(&check->stats[DECODE], reference, tuned, rows, cols, isa);

    memset(tuned, 0xFF, rows * cols * sizeof(float)); /* NaN, wherever a kernel writes nothing */
    if (!check->backend->checks.dequantize(check->device, check->matrix, window->first_row, rows,
                                           tuned, error))
        return false;
    rq_measure(&check->stats[DEQUANTIZE], reference, tuned, rows, cols, isa);
    const rq_dense expected = rq_dense_of(check->expected, BATCH, window->matrix_rows);
    rq_gemm(rq_dense_part(expected, 0, window->first_row, BATCH, rows), 1,
            rq_dense_of(check->inputs, BATCH, cols),
            rq_transposed(rq_dense_of(reference, rows, cols)), false);
    return true;
}

static bool check_product(struct check *check, enum kernel kernel, size_t count, size_t rows,
                          rq_error *error) {
    rq_stats *stats = &check->stats[kernel];
    memset(check->actual, 0xFF, count * rows * sizeof(float));
    if (!check->backend->checks.multiply(check->device, check->matrix, check->inputs, count,
                                         check->actual, error))
        return false;
    rq_measure(stats, check->expected, check->actual, count, rows, rq_isa_best());
    /* A few outputs can be small by chance, which is no fault of the kernel's. On average, each
     * input gives outputs as large as the weights. */
    stats->signal = fmax(stats->signal, check->stats[DECODE].signal * (double)count);
    return true;
}

static bool check_matrix(struct check *check, const rq_tensor *matrix, rq_arena *arena,
                         rq_error *error) {
    const size_t rows = matrix->shape.dims[0], cols = matrix->shape.dims[1];
    check->inputs = rq_arena_buffer(arena, BATCH * cols, sizeof(float), error);
    check->expected = rq_arena_buffer(arena, BATCH * rows, sizeof(float), error);
    check->actual = rq_arena_buffer(arena, BATCH * rows, sizeof(float), error);
    if (!check->inputs || !check->expected || !check->actual)
        return false;
    rq_random random = {rows};
    for (size_t i = 0; i < BATCH * cols; i++)
        check->inputs[i] = rq_random_normal(&random);
    memset(check->stats, 0, sizeof check->stats);
    check->matrix = rq_load_matrix(check->backend, check->device, matrix, error);
    return check->matrix && rq_stream_tensor(matrix, check_band, check, error) &&
           check_product(check, MATVEC, 1, rows, error) &&
           check_product(check, MATMUL, BATCH, rows, error);
}

static rq_kernel_error *find_or_add(rq_report *report, enum kernel kernel, rq_encoding encoding,
                                    rq_error *error) {
    rq_kernel_error fresh = {.tolerance = kernels[kernel].tolerance};
    snprintf(fresh.name.text, sizeof fresh.name.text, "%s %.100s", kernels[kernel].name,
             rq_encoding_label(encoding).text);
    for (size_t i = 0; i < report->kernel_count; i++)
        if (strcmp(report->kernels[i].name.text, fresh.name.text) == 0)
            return &report->kernels[i];
    rq_kernel_error *all =
        rq_arena_grow(&report->arena, report->kernels, report->kernel_count, sizeof fresh, error);
    if (!all)
        return NULL;
    report->kernels = all;
    all[report->kernel_count] = fresh;
    return &all[report->kernel_count++];
}

static bool record(rq_report *report, const rq_tensor *tensor, const rq_stats stats[KERNELS],
                   rq_error *error) {
    for (enum kernel kernel = 0; kernel < KERNELS; kernel++) {
        rq_kernel_error *worst = find_or_add(report, kernel, tensor->encoding, error);
        if (!worst)
            return false;
        const double value = stats[kernel].noise ? stats[kernel].noise / stats[kernel].signal : 0;
        if (isnan(value) || value > worst->error)
            worst->error = value;
        const rq_failure failure = {"kernel",       rq_path_name(rq_tensor_path(tensor)),
                                    tensor->name,   .measured = true,
                                    .value = value, .limit = worst->tolerance};
        if (!(value <= failure.limit) &&
            !rq_report_failure(report, failure, error, "%s: %s has an error of %g, above %g",
                               tensor->name, worst->name.text, value, failure.limit))
            return false;
    }
    return true;
}

static bool check_tensor(struct check *check, rq_report *report, const rq_tensor *tensor,
                         rq_error *error) {
    const rq_shape *shape = &tensor->shape;
    if (rq_role_of(tensor) == RQ_OTHER || rq_may_be_infinite(tensor) ||
        shape->dims[shape->rank - 1] > RQ_MAX_COLS || shape->dims[shape->rank - 2] > INT32_MAX)
        return true;
    bool ok = true;
    for (size_t i = 0; ok && i < (shape->rank == 3 ? shape->dims[0] : 1); i++) {
        const rq_tensor matrix = rq_tensor_matrix(tensor, i);
        rq_arena arena = {0};
        ok = check_matrix(check, &matrix, &arena, error) &&
             record(report, tensor, check->stats, error);
        check->backend->unload(check->device);
        rq_arena_free(&arena);
    }
    return ok;
}

bool rq_verify_kernels(rq_report *report, const rq_checkpoint *model, const rq_backend *backend,
                       const rq_observer *observer, rq_error *error) {
    struct check check = {backend, .device = backend->open(NULL, 0, observer, error)};
    if (!check.device)
        return false;
    rq_progress progress =
        rq_progress_begin(observer, "checking kernels", rq_checkpoint_bytes(model));
    bool ok = true;
    for (size_t i = 0; ok && i < model->tensor_count; i++)
        ok = check_tensor(&check, report, &model->tensors[i], error) &&
             rq_progress_add(&progress, rq_tensor_bytes(&model->tensors[i]), error);
    backend->close(check.device);
    rq_scratch_free(&check.reference);
    rq_scratch_free(&check.tuned);
    return ok && (report->kernel_count ||
                  rq_fail(error, "%s: it holds no matrix to check a kernel on", model->path));
}
