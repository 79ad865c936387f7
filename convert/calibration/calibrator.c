#include "convert/calibration/calibrator.h"

#include <string.h>

#include "convert/calibration/layer.h"

bool rq_calibrator_prepare(rq_calibrator *self, const rq_planned_file *file, rq_error *error) {
    const size_t layers = self->models[TEACHER]->architecture.layers;
    const size_t wanted = file->layer < 0 ? layers + 1 : rq_min((size_t)file->layer + 1, layers);
    for (; self->layers_done < wanted; self->layers_done++) {
        rq_arena_free(&self->drafted);
        if (!(self->layers_done < layers ? rq_calibrate_layer(self, error)
                                         : rq_calibrate_head(self, error)))
            return false;
    }
    return true;
}

bool rq_calibrator_replay(rq_calibrator *self, const rq_checkpoint *written,
                          const rq_planned_file *next, rq_error *error) {
    const size_t layers = self->models[TEACHER]->architecture.layers;
    const size_t wanted = next->layer < 0 ? layers : rq_min((size_t)next->layer, layers);
    for (; self->layers_done < wanted; self->layers_done++)
        if (!rq_replay_layer(self, written, error))
            return false;
    return true;
}

static bool start(rq_calibrator *self, rq_error *error) {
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
        self->models[i]->canceller = self->observer;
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
    *self = (rq_calibrator){arena, .plan = plan, .corpus = corpus, .observer = observer};
    if (start(self, error))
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
