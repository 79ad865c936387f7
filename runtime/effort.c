#include "runtime/effort.h"

#include <math.h>

/* As measured with AVX2: for each value, and for each multiply-add of the forward pass. */
static const double encoding_work = 150, loading_work = 30, product_work = 1.3,
                    searching_work = 12000;

rq_effort rq_effort_begin(const rq_observer *observer, const char *stage, uint64_t bytes,
                          double work) {
    return (rq_effort){rq_progress_begin(observer, stage, bytes), work,
                       .lock = PTHREAD_MUTEX_INITIALIZER};
}

bool rq_effort_add(rq_effort *effort, double work, rq_error *error) {
    const double bytes = (double)effort->progress.total;
    pthread_mutex_lock(&effort->lock);
    effort->done += work;
    const double reached = fmin(bytes * effort->done / effort->total, bytes - 1);
    const uint64_t step = (uint64_t)fmax(reached - (double)effort->told, 0);
    effort->told += step;
    pthread_mutex_unlock(&effort->lock);
    return step ? rq_progress_add(&effort->progress, step, error)
                : rq_proceed(effort->progress.observer, error);
}

bool rq_effort_end(rq_effort *effort, rq_error *error) {
    return rq_progress_add(&effort->progress, effort->progress.total - effort->told, error);
}

double rq_encoding_work(const rq_tensor *tensor) {
    return encoding_work * (double)rq_shape_count(&tensor->shape);
}

double rq_loading_work(const rq_tensor *tensor) {
    return loading_work * (double)rq_shape_count(&tensor->shape);
}

double rq_searching_work(rq_encoding encoding) {
    return rq_encoding_is_rotated(encoding) ? searching_work : 0;
}

static size_t latent_work(const rq_architecture *a) {
    const rq_latent_sizes *l = &a->latent;
    const size_t queries = a->heads * (l->plain_dim + l->rope_dim);
    return (l->query_rank ? l->query_rank * (a->hidden + queries) : a->hidden * queries) +
           a->hidden * (a->head_dim + a->heads * l->value_dim) +
           a->heads * l->rank * (l->plain_dim + l->value_dim);
}

static size_t first_block_work(const rq_architecture *a, rq_layer_kind kind, size_t window) {
    const rq_delta_sizes *d = &a->delta;
    const size_t recalled = d->value_heads * d->value_dim, mixed = a->heads * kind.kv.dim;
    if (kind.delta)
        return a->hidden * (d->channels + 2 * recalled) + 8 * recalled * d->key_dim;
    const size_t projected =
        a->heads * rq_query_stride(a, kind.kv.dim) + 2 * kind.kv.count * kind.kv.dim + mixed;
    return (a->latent.rank ? latent_work(a) : a->hidden * projected) + 2 * mixed * window;
}

static size_t second_block_work(const rq_architecture *a, rq_layer_kind kind) {
    const rq_mixture_sizes *m = &a->mixture;
    const size_t rows = kind.mixture ? m->experts + 3 * (m->routes * m->width + m->shared_width)
                                     : (a->gated_feed_forward ? 3 : 2) * (size_t)kind.intermediate;
    return a->hidden * (rows + 2 * a->layer_input);
}

double rq_token_work(const rq_architecture *a, size_t layer, rq_blocks blocks, size_t window) {
    const size_t products =
        (blocks & RQ_FIRST_BLOCK ? first_block_work(a, a->kinds[layer], window) : 0) +
        (blocks & RQ_SECOND_BLOCK ? second_block_work(a, a->kinds[layer]) : 0);
    return product_work * (double)products;
}
