/* The back end that defines the others: f32 throughout, on weights from the reference decoders. */
#include <cblas.h>
#include <string.h>

#include "runtime/backend.h"
#include "runtime/norm.h"
#include "runtime/rope.h"

enum { MAX_BATCH = 256 };

struct rq_matrix {
    size_t rows, cols;
    float values[];
};

struct rq_device {
    rq_arena arena, loaded;
    const rq_architecture *architecture;
    size_t context;
    const rq_batch *batch;
    float *stream, *normed, *queries, *mixed, *gates, *ups; /* a row for each token */
    float *keys, *values;                                   /* [layer, position, head, element] */
    float *scores, *logits;
};

static bool allocate_buffers(rq_device *device, rq_error *error) {
    const rq_architecture *a = device->architecture;
    const size_t batch = rq_min(device->context, MAX_BATCH), cached = a->layers * device->context;
    const struct {
        float **buffer;
        size_t rows, cols;
    } buffers[] = {
        {&device->stream, batch, a->hidden},
        {&device->normed, batch, a->hidden},
        {&device->queries, batch, a->heads * a->head_dim},
        {&device->mixed, batch, a->heads * a->head_dim},
        {&device->gates, batch, a->intermediate},
        {&device->ups, batch, a->intermediate},
        {&device->keys, cached, a->kv_heads * a->head_dim},
        {&device->values, cached, a->kv_heads * a->head_dim},
        {&device->scores, batch, device->context},
        {&device->logits, 1, a->vocabulary},
    };
    for (size_t i = 0; i < RQ_COUNT(buffers); i++)
        if (!(*buffers[i].buffer = rq_arena_buffer(&device->arena, buffers[i].rows,
                                                   buffers[i].cols * sizeof(float), error)))
            return false;
    return true;
}

static void unload(rq_device *device) {
    rq_arena_free(&device->loaded);
}

static void close_device(rq_device *device) {
    unload(device);
    rq_arena_free(&device->arena);
}

static rq_device *open_device(const rq_architecture *architecture, size_t context,
                              const rq_observer *observer, rq_error *error) {
    (void)observer;
    rq_arena arena = {0};
    rq_device *device = rq_arena_alloc(&arena, 1, sizeof *device, error);
    if (!device)
        return NULL;
    *device = (rq_device){arena, .architecture = architecture, .context = context};
    if (!architecture || allocate_buffers(device, error))
        return device;
    close_device(device);
    return NULL;
}

static const rq_matrix *load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    const size_t count = rq_shape_count(&tensor->shape);
    rq_matrix *matrix;
#pragma omp critical(rq_reference_load)
    matrix = rq_arena_alloc(&device->loaded, 1, sizeof *matrix + count * sizeof(float), error);
    if (!matrix || !rq_decode_tensor(tensor, matrix->values, RQ_ISA_SCALAR, error))
        return NULL;
    matrix->rows = tensor->shape.dims[0];
    matrix->cols = count / matrix->rows;
    return matrix;
}

static const float *load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    const rq_matrix *column = load_matrix(device, tensor, error);
    return column ? column->values : NULL;
}

static bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error) {
    (void)error;
    device->batch = batch;
    pass(device, model);
    return true;
}

static void apply(const rq_linear *linear, const float *inputs, size_t count, float *outputs,
                  bool add) {
    const int rows = (int)linear->weight->rows, cols = (int)linear->weight->cols;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)count, rows, cols, 1, inputs, cols,
                linear->weight->values, cols, add, outputs, rows);
    for (size_t t = 0; linear->bias && t < count; t++)
        cblas_saxpy(rows, 1, linear->bias, 1, outputs + t * linear->weight->rows, 1);
}

static void norm_stream(rq_device *device, const float *weights) {
    const size_t hidden = device->architecture->hidden;
    for (size_t t = 0; t < device->batch->count; t++)
        rq_norm(device->normed + t * hidden, device->stream + t * hidden, weights, hidden,
                device->architecture->norm_epsilon);
}

static float *cached(const rq_device *device, float *cache, size_t layer, size_t position) {
    const rq_architecture *a = device->architecture;
    return cache + (layer * device->context + position) * a->kv_heads * a->head_dim;
}

static void embed(rq_device *device, const rq_matrix *table) {
    for (size_t t = 0; t < device->batch->count; t++)
        memcpy(device->stream + t * table->cols,
               table->values + (size_t)device->batch->tokens[t] * table->cols,
               table->cols * sizeof(float));
}

static void norm_and_turn(const rq_device *device, float *heads, size_t count, const float *norm) {
    const rq_architecture *a = device->architecture;
    for (size_t t = 0; t < device->batch->count; t++) {
        float turns[RQ_MAX_HEAD_DIM];
        rq_rope_turns(a, device->batch->position + t, turns);
        for (size_t h = 0; h < count; h++, heads += a->head_dim) {
            if (norm)
                rq_norm(heads, heads, norm, a->head_dim, a->norm_epsilon);
            rq_rope_apply(heads, turns, a->head_dim);
        }
    }
}

static void project(rq_device *device, const rq_attention *attention) {
    const size_t count = device->batch->count, position = device->batch->position;
    float *keys = cached(device, device->keys, attention->layer, position);
    float *values = cached(device, device->values, attention->layer, position);
    norm_stream(device, attention->norm);
    apply(&attention->query, device->normed, count, device->queries, false);
    apply(&attention->key, device->normed, count, keys, false);
    apply(&attention->value, device->normed, count, values, false);
    norm_and_turn(device, device->queries, device->architecture->heads, attention->query_norm);
    norm_and_turn(device, keys, device->architecture->kv_heads, attention->key_norm);
}

/* Over the first `visible` scores; the rest become zero. */
static void softmax(float *scores, size_t visible, size_t count) {
    float largest = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < visible; i++)
        largest = scores[i] > largest ? scores[i] : largest;
    for (size_t i = 0; i < visible; i++)
        total += scores[i] = expf(scores[i] - largest);
    for (size_t i = 0; i < count; i++)
        scores[i] = i < visible ? scores[i] / (float)total : 0;
}

static void attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, end = device->batch->position + count;
    const int size = (int)a->head_dim, width = (int)a->heads * size;
    const int cache_width = (int)a->kv_heads * size;
    const float *keys = cached(device, device->keys, attention->layer, 0);
    const float *values = cached(device, device->values, attention->layer, 0);
    for (size_t h = 0; h < a->heads; h++) {
        const size_t own = h * a->head_dim, shared = h / (a->heads / a->kv_heads) * a->head_dim;
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)count, (int)end, size,
                    1 / sqrtf((float)size), device->queries + own, width, keys + shared,
                    cache_width, 0, device->scores, (int)end);
#pragma omp parallel for schedule(static, 1) if (count > 1)
        for (size_t t = 0; t < count; t++)
            softmax(device->scores + t * end, end - count + t + 1, end);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)count, size, (int)end, 1,
                    device->scores, (int)end, values + shared, cache_width, 0, device->mixed + own,
                    width);
    }
    apply(&attention->output, device->mixed, count, device->stream, true);
}

static void feed_forward(rq_device *device, const rq_feed_forward *weights) {
    const size_t count = device->batch->count;
    norm_stream(device, weights->norm);
    apply(&weights->gate, device->normed, count, device->gates, false);
    apply(&weights->up, device->normed, count, device->ups, false);
#pragma omp parallel for if (count > 1)
    for (size_t i = 0; i < count * device->architecture->intermediate; i++)
        device->ups[i] *= device->gates[i] / (1 + expf(-device->gates[i]));
    apply(&weights->down, device->ups, count, device->stream, true);
}

static void predict(rq_device *device, const float *norm, const rq_matrix *head) {
    const rq_batch *batch = device->batch;
    const rq_linear linear = {head, NULL};
    norm_stream(device, norm);
    if (batch->logits)
        apply(&linear, device->normed, batch->count, batch->logits, false);
    if (batch->next) {
        apply(&linear, device->normed + (batch->count - 1) * head->cols, 1, device->logits, false);
        *batch->next = rq_sample(device->logits, head->rows, &batch->sampling, batch->draw);
    }
}

static bool dequantize(rq_device *device, const rq_matrix *matrix, size_t first_row, size_t rows,
                       float *values, rq_error *error) {
    (void)device, (void)error;
    memcpy(values, matrix->values + first_row * matrix->cols, rows * matrix->cols * sizeof(float));
    return true;
}

static bool multiply(rq_device *device, const rq_matrix *matrix, const float *inputs, size_t count,
                     float *outputs, rq_error *error) {
    (void)device, (void)error;
    apply(&(rq_linear){matrix, NULL}, inputs, count, outputs, false);
    return true;
}

const rq_backend rq_reference_backend = {
    .name = "reference",
    .max_batch = MAX_BATCH,
    .open = open_device,
    .close = close_device,
    .load_matrix = load_matrix,
    .load_vector = load_vector,
    .unload = unload,
    .run = run,
    .embed = embed,
    .project = project,
    .attend = attend,
    .feed_forward = feed_forward,
    .predict = predict,
    .dequantize = dequantize,
    .multiply = multiply,
};
