#include "convert/calibration/calibrator.h"

#include <string.h>

#include "convert/calibration/forecast.h"
#include "convert/calibration/layer.h"

static size_t layers_before(const rq_calibrator *self, const rq_planned_file *file) {
    const size_t layers = rq_calibrated_architecture(self)->layers;
    return file->layer < 0 ? layers : rq_min((size_t)file->layer, layers);
}

void rq_calibrator_begin(rq_calibrator *self, const rq_planned_file *next, uint64_t bytes,
                         const rq_observer *observer) {
    double work = 0;
    for (size_t layer = 0; layer <= rq_calibrated_architecture(self)->layers; layer++)
        work += layer < layers_before(self, next) ? rq_forecast_replay(self, layer)
                                                  : rq_forecast_calibration(self, layer);
    self->effort = rq_effort_begin(observer, "converting", bytes, work);
}

bool rq_calibrator_end(rq_calibrator *self, rq_error *error) {
    return rq_effort_end(&self->effort, error);
}

/* What was forecast and then not needed, as for an expert that no token reaches, counts as done. */
static bool calibrate_next(rq_calibrator *self, rq_error *error) {
    const double due = self->effort.done + rq_forecast_calibration(self, self->layer);
    const bool is_head = self->layer == rq_calibrated_architecture(self)->layers;
    rq_arena_free(&self->layer_arena);
    return (is_head ? rq_calibrate_head(self, error) : rq_calibrate_layer(self, error)) &&
           rq_effort_add(&self->effort, due - self->effort.done, error);
}

const rq_quantized *rq_calibrator_prepare(rq_calibrator *self, const rq_planned_file *file,
                                          bool *unsound, rq_error *error) {
    const size_t layers = rq_calibrated_architecture(self)->layers;
    const size_t wanted = file->layer < 0 ? layers + 1 : rq_min((size_t)file->layer + 1, layers);
    for (; self->layer < wanted; self->layer++)
        if (!calibrate_next(self, error)) {
            *unsound = self->unsound;
            return NULL;
        }
    return self->tensors + (file->tensors - self->plan->tensors);
}

bool rq_calibrator_replay(rq_calibrator *self, const rq_checkpoint *written,
                          const rq_planned_file *next, rq_error *error) {
    for (; self->layer < layers_before(self, next); self->layer++)
        if (!rq_replay_layer(self, written, error))
            return false;
    return true;
}

/* Without units for bf16, the quantized model is quickest on its own codes. */
static bool open_models(rq_calibrator *self, rq_error *error) {
    const rq_checkpoint *checkpoint = self->plan->source;
    const rq_backend *gpu = self->plan->gpu;
    const rq_backend *both = gpu ? gpu : rq_bf16_backend();
    const rq_backend *exact = both ? both : rq_float_backend(checkpoint);
    const rq_backend *quick = both ? both : &rq_cpu_backend;
    const size_t context = self->corpus->window;
    if (gpu && !(self->gpu = gpu->open(NULL, 0, NULL, error)))
        return false;
    self->algebra = gpu ? gpu->algebra(self->gpu) : *rq_quick_algebra();

    if (!(self->source = rq_streamer_open(checkpoint, context, exact, &self->canceller, error)) ||
        !(self->quantized = rq_streamer_open(checkpoint, context, quick, &self->canceller, error)))
        return false;
    if (self->plan->needs_cache_ranges &&
        !(self->for_cache = rq_streamer_open(checkpoint, context, &rq_reference_backend,
                                             &self->canceller, error)))
        return false;
    return !rq_calibrated_architecture(self)->mixture.experts ||
           (self->one_expert =
                rq_streamer_open_for_experts(checkpoint, context, quick, &self->canceller, error));
}

static size_t place_of(const rq_plan *plan, const rq_tensor *tensor) {
    size_t place = 0;
    while (place < plan->tensor_count && strcmp(plan->tensors[place].name, tensor->name) != 0)
        place++;
    return place;
}

/* A head that only repeats the embedding is not in the plan. */
static bool find_places(rq_calibrator *self, rq_error *error) {
    const rq_plan *plan = self->plan;
    const rq_streamer *source = self->source;
    self->places = rq_arena_alloc(&self->arena, source->prediction.end, sizeof(size_t), error);
    self->tensors = rq_arena_alloc(&self->arena, plan->tensor_count, sizeof(rq_quantized), error);
    if (!self->places || !self->tensors)
        return false;
    for (size_t slot = 0; slot < source->prediction.end; slot++) {
        self->places[slot] = place_of(plan, source->slots[slot].tensor);
        if (self->places[slot] == plan->tensor_count)
            self->places[slot] = place_of(plan, source->model->weights.embedding_tensor);
    }
    return true;
}

static bool start_streams(rq_calibrator *self, rq_error *error) {
    const rq_tokens text = self->corpus->tokens;
    const size_t bytes =
        text.count * rq_stream_width(rq_calibrated_architecture(self)) * sizeof(float);
    self->exact = rq_arena_buffer(&self->arena, 1, bytes, error);
    self->rounded = rq_arena_buffer(&self->arena, 1, bytes, error);
    if (!self->exact || !self->rounded ||
        !rq_streamer_embed(self->source, text.ids, text.count, self->corpus->window, self->exact,
                           error))
        return false;
    memcpy(self->rounded, self->exact, bytes);
    return true;
}

rq_calibrator *rq_calibrator_open(const rq_plan *plan, const rq_observer *observer,
                                  rq_error *error) {
    rq_arena arena = {0};
    rq_calibrator *self = rq_arena_alloc(&arena, 1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (rq_calibrator){arena, .plan = plan, .corpus = plan->corpus};
    if (observer)
        self->canceller =
            (rq_observer){.cancelled = observer->cancelled, .context = observer->context};
    if (open_models(self, error) && find_places(self, error) &&
        rq_corpus_variety(self->corpus, &self->variety, error) && start_streams(self, error))
        return self;
    rq_calibrator_close(self);
    return NULL;
}

void rq_calibrator_close(rq_calibrator *self) {
    if (!self)
        return;
    rq_streamer_close(self->source);
    rq_streamer_close(self->quantized);
    rq_streamer_close(self->one_expert);
    rq_streamer_close(self->for_cache);
    if (self->gpu)
        self->plan->gpu->close(self->gpu);
    rq_arena_free(&self->layer_arena);
    rq_arena_free(&self->arena);
}
