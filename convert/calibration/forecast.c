#include "convert/calibration/forecast.h"

#include "convert/calibration/solve.h"

static bool is_solved(const rq_calibrator *self, const rq_tensor *tensor) {
    const rq_encoding encoding = rq_draft_encoding(self, tensor);
    return rq_can_calibrate(encoding) && !rq_encoding_equal(encoding, tensor->encoding);
}

static double tensor_work(const rq_calibrator *self, const rq_tensor *tensor) {
    const size_t cols = rq_tensor_cols(tensor);
    return rq_encoding_work(tensor) +
           (is_solved(self, tensor) ? rq_solving_work(rq_shape_count(&tensor->shape) / cols, cols)
                                    : 0);
}

static double moments_work(size_t size, size_t error_size, size_t count) {
    return rq_summing_work(size, error_size, count) + rq_factoring_work(size);
}

static double expert_work(size_t hidden, size_t width, size_t count) {
    return moments_work(hidden, 0, count) + moments_work(width, 0, count) +
           2 * (double)(hidden * width) * (double)count;
}

/* What the block takes to learn about its projections' inputs. */
static double study_work(const rq_calibrator *self, size_t layer, rq_blocks block) {
    const rq_architecture *a = &self->models[TEACHER]->architecture;
    const rq_mixture_sizes *m = &a->mixture;
    const size_t tokens = self->corpus->tokens.count, hidden = a->hidden;
    if (block == RQ_SECOND_BLOCK && a->kinds[layer].mixture)
        return (double)m->experts * expert_work(hidden, m->width, tokens * m->routes / m->experts) +
               (m->shared_width ? expert_work(hidden, m->shared_width, tokens) : 0);
    const size_t inner = block == RQ_SECOND_BLOCK ? a->intermediate
                         : a->kinds[layer].delta  ? a->delta.value_heads * a->delta.value_dim
                                                  : a->heads * a->head_dim;
    return moments_work(hidden, hidden, tokens) + moments_work(inner, hidden, tokens) +
           (double)tokens * rq_token_work(a, layer, block, self->corpus->window);
}

static double head_work(const rq_calibrator *self) {
    const rq_model *model = self->models[TEACHER];
    const rq_tensor *head = model->weights.head_tensor;
    const size_t hidden = model->architecture.hidden;
    const size_t error_size = head == model->weights.embedding_tensor ? 0 : hidden;
    return tensor_work(self, head) +
           (is_solved(self, head) ? moments_work(hidden, error_size, self->corpus->tokens.count)
                                  : 0);
}

double rq_forecast_replay(const rq_calibrator *self, size_t layer) {
    return 2 * (double)self->corpus->tokens.count *
           rq_token_work(&self->models[TEACHER]->architecture, layer, RQ_BOTH_BLOCKS,
                         self->corpus->window);
}

double rq_forecast_calibration(const rq_calibrator *self, size_t layer) {
    const rq_model *model = self->models[TEACHER];
    if (layer == model->architecture.layers)
        return head_work(self);
    const rq_slot *slots = model->weights.slots + model->weights.layers[layer].first_slot;
    double work = rq_forecast_replay(self, layer);
    bool any_solved = false;
    for (size_t i = 0; i < model->weights.layers[layer].slot_count; i++) {
        work += tensor_work(self, slots[i].tensor);
        any_solved |= is_solved(self, slots[i].tensor);
    }
    if (any_solved)
        work += study_work(self, layer, RQ_FIRST_BLOCK) + study_work(self, layer, RQ_SECOND_BLOCK);
    return work;
}
