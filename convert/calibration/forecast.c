#include "convert/calibration/forecast.h"

#include "convert/calibration/rotated.h"
#include "convert/calibration/solve.h"

static bool is_solved(const rq_calibrator *self, size_t slot) {
    const rq_encoding encoding = rq_target_encoding(self, slot);
    return rq_can_calibrate(encoding) &&
           !rq_encoding_equal(encoding, self->source->slots[slot].tensor->encoding);
}

static double tensor_work(const rq_calibrator *self, size_t slot) {
    const rq_tensor *tensor = self->source->slots[slot].tensor;
    const size_t cols = rq_tensor_cols(tensor), rows = rq_shape_count(&tensor->shape) / cols;
    const rq_encoding encoding = rq_target_encoding(self, slot);
    const size_t height = rq_tensor_rows(tensor), matrices = rows / height;
    if (!is_solved(self, slot))
        return rq_encoding_work(tensor);
    return rq_encoding_work(tensor) + rq_solving_work(encoding, rows, cols) +
           (rq_encoding_is_rotated(encoding) ? (double)matrices * rq_rotating_work(height, cols)
                                             : 0);
}

static double hessian_work(size_t size, size_t error_size, size_t count) {
    return rq_summing_work(size, error_size, count) + rq_factoring_work(size);
}

static double expert_work(size_t hidden, size_t width, size_t count) {
    return hessian_work(hidden, 0, count) + hessian_work(width, 0, count);
}

static double pass_work(const rq_calibrator *self, size_t layer, rq_blocks blocks) {
    return (double)self->corpus->tokens.count *
           rq_token_work(rq_calibrated_architecture(self), layer, blocks, self->corpus->window);
}

/* What a block takes to learn about its projections' inputs, which end in `inner` values. */
static double study_work(const rq_calibrator *self, size_t layer, rq_blocks block, size_t inner) {
    const rq_architecture *a = rq_calibrated_architecture(self);
    const rq_mixture_sizes *m = &a->mixture;
    const size_t tokens = self->corpus->tokens.count, hidden = a->hidden;
    if (block == RQ_SECOND_BLOCK && a->kinds[layer].mixture)
        return (double)m->experts * expert_work(hidden, m->width, tokens * m->routes / m->experts) +
               (m->shared_width ? expert_work(hidden, m->shared_width, tokens) : 0);
    return hessian_work(hidden, hidden, tokens) +
           hessian_work(inner, a->post_norms ? inner : hidden, tokens) +
           pass_work(self, layer, block);
}

static double block_work(const rq_calibrator *self, size_t layer, rq_blocks block) {
    const rq_slot_range slots = rq_streamer_slots(self->source, layer, block);
    double work = 0;
    size_t inner = 0;
    bool any_solved = false;
    for (size_t i = slots.first; i < slots.end; i++) {
        const rq_slot *slot = &self->source->slots[i];
        work += slot->repeats ? 0 : tensor_work(self, i);
        inner = slot->matrix ? rq_tensor_cols(slot->tensor) : inner;
        any_solved |= is_solved(self, i);
    }
    return work + (any_solved ? study_work(self, layer, block, inner) : 0);
}

static double head_work(const rq_calibrator *self) {
    const size_t head = rq_streamer_head(self->source);
    const size_t hidden = rq_calibrated_architecture(self)->hidden;
    const double summing =
        hessian_work(hidden, rq_head_is_tied(self) ? 0 : hidden, self->corpus->tokens.count);
    return tensor_work(self, head) + (is_solved(self, head) ? summing : 0);
}

double rq_forecast_replay(const rq_calibrator *self, size_t layer) {
    return 2 * pass_work(self, layer, RQ_BOTH_BLOCKS);
}

double rq_forecast_calibration(const rq_calibrator *self, size_t layer) {
    if (layer == rq_calibrated_architecture(self)->layers)
        return head_work(self);
    return rq_forecast_replay(self, layer) + block_work(self, layer, RQ_FIRST_BLOCK) +
           block_work(self, layer, RQ_SECOND_BLOCK);
}
