/* Linear layers, and the steps with which every block begins and ends. */
#include "runtime/reference/device.h"

struct rounding_inputs {
    const rq_matrix *matrix;
    float *to;
    const float *from;
};

static void round_token(void *context, size_t token) {
    const struct rounding_inputs *work = context;
    const rq_matrix *matrix = work->matrix;
    rq_round_inputs(matrix->rounding, matrix->expert, work->to + token * matrix->cols,
                    work->from + token * matrix->cols, matrix->cols);
}

void rq_reference_apply(const rq_device *device, const rq_linear *linear, const float *inputs,
                        size_t count, float *outputs, bool add) {
    const rq_matrix *matrix = linear->weight;
    if (matrix->rounding && matrix->rounding->inputs) {
        rq_parallel_each(count, round_token,
                         &(struct rounding_inputs){matrix, device->rounded, inputs});
        inputs = device->rounded;
    }
    rq_gemm(rq_dense_of(outputs, count, matrix->rows), 1, rq_dense_of(inputs, count, matrix->cols),
            rq_transposed(rq_dense_of(matrix->values, matrix->rows, matrix->cols)), add);
    for (size_t t = 0; linear->bias && t < count; t++)
        rq_add_scaled(outputs + t * matrix->rows, linear->bias, 1, matrix->rows);
}

struct norming {
    const rq_architecture *a;
    float *to;
    const float *from;
    const rq_norm *norm;
};

static void norm_token(void *context, size_t token) {
    const struct norming *n = context;
    rq_norm_row(n->a, n->to + token * n->a->hidden, n->from + token * n->a->hidden, n->norm);
}

bool rq_reference_begin_block(rq_device *device, const rq_norm *norm, rq_projection readers) {
    const rq_architecture *a = device->architecture;
    if (device->ended)
        return false;
    readers.inputs = device->normed;
    readers.count = device->batch->count;
    readers.stride = a->hidden;
    rq_parallel_each(readers.count, norm_token,
                     &(struct norming){a, device->normed, device->stream, norm});
    return !readers.readers[0] || rq_show(device->batch, &device->ended, &readers);
}

void rq_reference_end_block(rq_device *device, const rq_linear *last, const float *inputs,
                            const rq_norm *post_norm) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count;
    const bool is_normed = post_norm && post_norm->weight;
    const rq_projection shown = {
        {last->weight}, inputs, count, last->weight->cols, .adds_to_stream = !is_normed};
    if (!rq_show(device->batch, &device->ended, &shown))
        return;
    if (!is_normed) {
        rq_reference_apply(device, last, inputs, count, device->stream, true);
        return;
    }
    rq_reference_apply(device, last, inputs, count, device->results, false);
    rq_parallel_each(count, norm_token,
                     &(struct norming){a, device->results, device->results, post_norm});
    rq_add_scaled(device->stream, device->results, 1, count * a->hidden);
}
