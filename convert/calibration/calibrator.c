#include "convert/calibration/calibrator.h"

#include <string.h>

#include "convert/calibration/forecast.h"

static size_t layers_before(const rq_calibrator *self, const rq_planned_file *file) {
    const size_t layers = self->models[TEACHER]->architecture.layers;
    return file->layer < 0 ? layers : rq_min((size_t)file->layer, layers);
}

void rq_calibrator_begin(rq_calibrator *self, const rq_planned_file *next, uint64_t bytes,
                         const rq_observer *observer) {
    double work = 0;
    for (size_t layer = 0; layer <= self->models[TEACHER]->architecture.layers; layer++)
        work += layer < layers_before(self, next) ? rq_forecast_replay(self, layer)
                                                  : rq_forecast_calibration(self, layer);
    self->effort = rq_effort_begin(observer, "converting", bytes, work);
}

bool rq_calibrator_end(rq_calibrator *self, rq_error *error) {
    return rq_effort_end(&self->effort, error);
}

/* What was forecast and then not needed, as for an expert that no token reaches, counts as done. */
static bool calibrate_next(rq_calibrator *self, rq_error *error) {
    const double due = self->effort.done + rq_forecast_calibration(self, self->layers_done);
    const bool is_head = self->layers_done == self->models[TEACHER]->architecture.layers;
    rq_arena_free(&self->drafted);
    return (is_head ? rq_calibrate_head(self, error) : rq_calibrate_layer(self, error)) &&
           rq_effort_add(&self->effort, due - self->effort.done, error);
}

bool rq_calibrator_prepare(rq_calibrator *self, const rq_planned_file *file, rq_error *error) {
    const size_t layers = self->models[TEACHER]->architecture.layers;
    const size_t wanted = file->layer < 0 ? layers + 1 : rq_min((size_t)file->layer + 1, layers);
    for (; self->layers_done < wanted; self->layers_done++)
        if (!calibrate_next(self, error))
            return false;
    return true;
}

bool rq_calibrator_replay(rq_calibrator *self, const rq_checkpoint *written,
                          const rq_planned_file *next, rq_error *error) {
    for (; self->layers_done < layers_before(self, next); self->layers_done++)
        if (!rq_replay_layer(self, written, error))
            return false;
    return true;
}

static bool start(rq_calibrator *self, const rq_observer *observer, rq_error *error) {
    const rq_plan *plan = self->plan;
    const size_t tokens = self->corpus->tokens.count;
    const rq_backend *backends[] = {rq_float_backend(plan->source), &rq_reference_backend,
                                    &rq_cpu_backend};
    self->gpu.backend = plan->gpu;
    if (plan->gpu && !(self->gpu.device = plan->gpu->open(NULL, 0, NULL, error)))
        return false;
    for (size_t i = 0; i < MODELS; i++) {
        if (!(self->models[i] = rq_model_open(plan->source, self->corpus->window, error)) ||
            !rq_model_stream(self->models[i], backends[i], NULL, error))
            return false;
        self->models[i]->canceller = observer;
    }
    const rq_model *teacher = self->models[TEACHER];
    const size_t row_bytes = teacher->architecture.hidden * sizeof(float);
    rq_arena *arena = &self->arena;
    self->planned = rq_arena_alloc(arena, plan->source->tensor_count, sizeof(size_t), error);
    self->drafts = rq_arena_alloc(arena, teacher->weights.slot_count, sizeof(rq_draft), error);
    self->exact = rq_arena_buffer(arena, tokens, row_bytes, error);
    self->rounded = rq_arena_buffer(arena, tokens, row_bytes, error);
    if (!self->planned || !self->drafts || !self->exact || !self->rounded ||
        !rq_corpus_embed(self->corpus, teacher, teacher->weights.embedding_tensor, self->exact,
                         error))
        return false;
    memcpy(self->rounded, self->exact, tokens * row_bytes);
    for (size_t i = 0; i < plan->tensor_count; i++)
        self->planned[plan->origins[i].tensor - plan->source->tensors] = i;
    return true;
}

rq_calibrator *rq_calibrator_open(const rq_plan *plan, const rq_corpus *corpus,
                                  const rq_observer *observer, rq_error *error) {
    rq_arena arena = {0};
    rq_calibrator *self = rq_arena_alloc(&arena, 1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (rq_calibrator){arena, .plan = plan, .corpus = corpus};
    if (start(self, observer, error))
        return self;
    rq_calibrator_close(self);
    return NULL;
}

void rq_calibrator_close(rq_calibrator *self) {
    if (!self)
        return;
    for (size_t i = 0; i < MODELS; i++)
        rq_model_close(self->models[i]);
    if (self->gpu.device)
        self->gpu.backend->close(self->gpu.device);
    rq_arena_free(&self->drafted);
    rq_arena_free(&self->arena);
}
