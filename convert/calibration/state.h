/* A calibrator's state, which its files share. */
#pragma once

#include "convert/calibration/calibrator.h"
#include "runtime/streaming.h"

struct rq_calibrator {
    rq_arena arena, layer_arena;
    const rq_plan *plan;
    const rq_corpus *corpus;
    float variety; /* as in rq_hessian */
    rq_effort effort;
    rq_observer canceller; /* the caller's, without the back ends' warnings */
    rq_device *gpu;        /* NULL, or the algebra's */
    rq_algebra algebra;

    /* The last two have the weights as they are quantized so far. The last is NULL in a model
     * without mixtures. */
    rq_streamer *source, *quantized, *one_expert;
    rq_streamer
        *for_cache; /* NULL, or the quantized model on the reference, which shows its keys */
    float *exact, *rounded; /* the source's residual stream, and the quantized model's */
    size_t layer;           /* the next; the prediction counts as one after the last */

    size_t *places;        /* by slot: where its tensor is in the plan */
    rq_quantized *tensors; /* in the plan's order */
    bool unsound;
};

static inline const rq_architecture *rq_calibrated_architecture(const rq_calibrator *self) {
    return rq_streamer_architecture(self->source);
}

static inline rq_quantized *rq_quantized_at(const rq_calibrator *self, size_t slot) {
    return &self->tensors[self->places[slot]];
}

/* The plan's for a slot's tensor, or the tensor's own where it is kept. */
static inline rq_encoding rq_target_encoding(const rq_calibrator *self, size_t slot) {
    const size_t place = self->places[slot];
    const rq_origin *origin = &self->plan->origins[place];
    const rq_tensor *tensor = self->source->slots[slot].tensor;
    const bool is_as_stored = origin->tensor == tensor->unturned;
    return origin->kept || is_as_stored ? tensor->encoding : self->plan->tensors[place].encoding;
}

static inline bool rq_head_is_tied(const rq_calibrator *self) {
    const size_t head = self->places[rq_streamer_head(self->source)];
    for (size_t slot = 0; slot < self->source->embedding.end; slot++)
        if (self->places[slot] == head)
            return true;
    return false;
}
