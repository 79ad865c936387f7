#include "convert/calibration/layer.h"

#include <string.h>

#include "base/parallel.h"
#include "convert/calibration/experts.h"
#include "runtime/host.h"
#include "runtime/load.h"

/* `place` is in the weights of the current layer or, after the last, of the model's ends. */
static const rq_draft *draft_at(const rq_calibrator *self, const void *place) {
    const rq_model *teacher = self->models[TEACHER];
    const rq_slot *slot = teacher->weights.slots;
    if (self->layers_done < teacher->architecture.layers)
        slot += teacher->weights.layers[self->layers_done].first_slot;
    while ((const void *)slot->matrix != place && (const void *)slot->stack != place &&
           (const void *)slot->vector != place)
        slot++;
    return &self->drafts[slot - teacher->weights.slots];
}

rq_encoding rq_draft_encoding(const rq_calibrator *self, const rq_tensor *tensor) {
    const size_t place = self->planned[tensor - self->plan->source->tensors];
    const rq_origin *origin = &self->plan->origins[place];
    return origin->kept || origin->tensor != tensor ? tensor->encoding
                                                    : self->plan->tensors[place].encoding;
}

static bool begin_drafts(rq_calibrator *self, size_t first, size_t count, rq_error *error) {
    for (size_t i = first; i < first + count; i++) {
        const rq_tensor *tensor = self->models[TEACHER]->weights.slots[i].tensor;
        rq_origin *origin =
            &self->plan->origins[self->planned[tensor - self->plan->source->tensors]];
        const rq_encoding encoding = rq_draft_encoding(self, tensor);
        if (!rq_draft_begin(&self->drafts[i], tensor, encoding, self->plan->recipe->method,
                            &self->drafted, error)) {
            origin->unsound = self->drafts[i].unsound;
            return false;
        }
        if (self->drafts[i].bands)
            origin->result = self->drafts[i].result;
        if (!rq_effort_add(&self->effort, rq_encoding_work(tensor), error))
            return false;
    }
    return true;
}

/* Loads the layer with every draft's result but `spared`, which stays as in the source. */
static bool load_drafts(rq_calibrator *self, rq_model *model, const rq_draft *spared,
                        rq_error *error) {
    const rq_layer *layer = &model->weights.layers[self->layers_done];
    for (size_t i = layer->first_slot; i < layer->first_slot + layer->slot_count; i++) {
        const rq_draft *draft = &self->drafts[i];
        model->weights.slots[i].tensor = spared && draft == spared ? draft->source : draft->result;
    }
    return rq_model_load_layer(model, self->layers_done, error);
}

static float *read_norm(const rq_calibrator *self, const float *const *norm, rq_arena *arena,
                        rq_error *error) {
    const rq_model *teacher = self->models[TEACHER];
    float *weights = rq_arena_buffer(arena, teacher->architecture.hidden, sizeof(float), error);
    const rq_slot *slot = &teacher->weights.slots[draft_at(self, norm) - self->drafts];
    return weights && rq_read_vector(slot, weights, error) ? weights : NULL;
}

/* The projections that read the normed stream. A `tied` head is also looked up as the embedding,
 * so its rows must stay near the source's. */
static bool calibrate_readers(rq_calibrator *self, const float *const *norm,
                              const rq_draft *const *drafts, size_t count, bool tied,
                              rq_arena *arena, rq_error *error) {
    const rq_architecture *a = &self->models[TEACHER]->architecture;
    const size_t hidden = a->hidden, step = self->corpus->window,
                 total = self->corpus->tokens.count;
    if (!rq_drafts_can_improve(drafts, count))
        return true;
    const float *weights = read_norm(self, norm, arena, error);
    float *inputs = rq_arena_buffer(arena, 2 * step, hidden * sizeof(float), error);
    rq_moments moments;
    if (!weights || !inputs ||
        !rq_moments_begin(&moments, hidden, tied ? 0 : hidden, true, self->gpu, &self->effort,
                          arena, error))
        return false;
    if (tied)
        moments.damping *= 10;
    float *errors = inputs + step * hidden;
    for (size_t first = 0; first < total; first += step) {
        const size_t rows = rq_min(step, total - first);
        rq_norm_rows(a, inputs, self->rounded + first * hidden, weights, rows);
        rq_norm_rows(a, errors, self->exact + first * hidden, weights, rows);
        for (size_t i = 0; i < rows * hidden; i++)
            errors[i] -= inputs[i];
        if (!rq_moments_add(&moments, inputs, errors, rows, error))
            return false;
    }
    return rq_drafts_calibrate(drafts, count, 0, &moments, error);
}

static bool run_window(rq_calibrator *self, rq_model *model, const rq_batch *window,
                       rq_blocks block, rq_error *error) {
    const double work =
        rq_token_work(&model->architecture, self->layers_done, block, self->corpus->window);
    return rq_model_run_layer(model, window, block, error) &&
           rq_effort_add(&self->effort, (double)window->count * work, error);
}

struct capture {
    const rq_tensor *tensor;
    float *inputs;
    size_t count;
};

static void capture_inputs(void *context, const rq_tapped *product) {
    struct capture *capture = context;
    if (product->tensor != capture->tensor)
        return;
    const size_t cols = rq_tensor_cols(product->tensor);
    memcpy(capture->inputs + capture->count * cols, product->inputs,
           product->count * cols * sizeof(float));
    capture->count += product->count;
}

/* A window's inputs to a projection, and the streams after it. */
struct weighing {
    float *inputs, *stream;
    const float *exact;
    size_t size, hidden;
};

/* Later norms divide a token's stream by its length, so its errors count relative to that. */
static void weigh_token(void *context, size_t token) {
    const struct weighing *w = context;
    const float *exact = w->exact + token * w->hidden;
    float *inputs = w->inputs + token * w->size, *stream = w->stream + token * w->hidden;
    const float weight = 1 / sqrtf(rq_sum_of_squares(exact, w->hidden) + 1e-12f);
    for (size_t i = 0; i < w->size; i++)
        inputs[i] *= weight;
    for (size_t i = 0; i < w->hidden; i++)
        stream[i] = (exact[i] - stream[i]) * weight;
}

/* The projection that adds to the stream, aimed at the source's stream after the block. */
static bool calibrate_writer(rq_calibrator *self, const rq_draft *draft, rq_blocks block,
                             rq_arena *arena, rq_error *error) {
    rq_model *student = self->models[STUDENT];
    const size_t hidden = student->architecture.hidden, size = rq_tensor_cols(draft->source);
    const size_t step = self->corpus->window, total = self->corpus->tokens.count;
    if (!draft->bands)
        return true;
    struct capture capture = {draft->source,
                              rq_arena_buffer(arena, step, size * sizeof(float), error), 0};
    rq_batch batch = {.stream = rq_arena_buffer(arena, step, hidden * sizeof(float), error),
                      .tap = capture_inputs,
                      .tap_context = &capture};
    rq_moments moments;
    if (!capture.inputs || !batch.stream || !load_drafts(self, student, draft, error) ||
        !rq_moments_begin(&moments, size, hidden, false, self->gpu, &self->effort, arena, error))
        return false;
    for (size_t first = 0; first < total; first += step) {
        batch.count = rq_min(step, total - first);
        capture.count = 0;
        memcpy(batch.stream, self->rounded + first * hidden, batch.count * hidden * sizeof(float));
        if (!run_window(self, student, &batch, block, error))
            return false;
        rq_parallel_each(batch.count, weigh_token,
                         &(struct weighing){capture.inputs, batch.stream,
                                            self->exact + first * hidden, size, hidden});
        if (!rq_moments_add(&moments, capture.inputs, batch.stream, batch.count, error))
            return false;
    }
    return rq_drafts_calibrate(&draft, 1, 0, &moments, error);
}

static bool advance(rq_calibrator *self, rq_model *model, float *stream, rq_blocks block,
                    rq_error *error) {
    const size_t step = self->corpus->window, total = self->corpus->tokens.count;
    for (size_t first = 0; first < total; first += step) {
        const rq_batch window = {.count = rq_min(step, total - first),
                                 .stream = stream + first * model->architecture.hidden};
        if (!run_window(self, model, &window, block, error))
            return false;
    }
    return true;
}

static bool calibrate_dense(rq_calibrator *self, rq_blocks block, const float *const *norm,
                            const rq_linear *const *linears, size_t count, rq_arena *arena,
                            rq_error *error) {
    const rq_draft *drafts[5];
    for (size_t i = 0; i < count; i++)
        drafts[i] = draft_at(self, &linears[i]->weight);
    return calibrate_readers(self, norm, drafts + 1, count - 1, false, arena, error) &&
           advance(self, self->models[TEACHER], self->exact, block, error) &&
           calibrate_writer(self, drafts[0], block, arena, error);
}

static bool calibrate_mixture(rq_calibrator *self, const rq_mixture *m, rq_arena *arena,
                              rq_error *error) {
    const rq_architecture *a = &self->models[TEACHER]->architecture;
    rq_mixture_drafts drafts = {
        draft_at(self, &m->router.weight),
        .routed = {draft_at(self, &m->gate), draft_at(self, &m->up), draft_at(self, &m->down)}};
    if (a->mixture.shared_width) {
        drafts.shared_share = draft_at(self, &m->shared_share.weight);
        drafts.shared = (rq_expert_drafts){draft_at(self, &m->shared.gate.weight),
                                           draft_at(self, &m->shared.up.weight),
                                           draft_at(self, &m->shared.down.weight)};
    }
    const size_t count = self->corpus->tokens.count;
    const float *weights = read_norm(self, &m->norm.weight, arena, error);
    float *inputs = rq_arena_buffer(arena, count, a->hidden * sizeof(float), error);
    if (!weights || !inputs)
        return false;
    rq_norm_rows(a, inputs, self->rounded, weights, count);
    return rq_calibrate_mixture(&drafts, a, inputs, count, self->gpu, &self->effort, error) &&
           advance(self, self->models[TEACHER], self->exact, RQ_SECOND_BLOCK, error);
}

/* Each list starts with the block's last projection. */
static bool calibrate_block(rq_calibrator *self, rq_blocks block, rq_arena *arena,
                            rq_error *error) {
    const rq_model *teacher = self->models[TEACHER];
    const rq_layer *layer = &teacher->weights.layers[self->layers_done];
    const rq_layer_kind kind = teacher->architecture.kinds[self->layers_done];
    const rq_attention *t = &layer->attention;
    const rq_delta *d = &layer->delta;
    const rq_feed_forward *f = &layer->feed_forward;
    const rq_linear *attention[] = {&t->output, &t->query, &t->key, &t->value};
    const rq_linear *delta[] = {&d->output, &d->qkv, &d->z, &d->a, &d->b};
    const rq_linear *dense[] = {&f->down, &f->gate, &f->up};
    if (block == RQ_SECOND_BLOCK && kind.mixture)
        return calibrate_mixture(self, &layer->mixture, arena, error);
    if (block == RQ_SECOND_BLOCK)
        return calibrate_dense(self, block, &f->norm.weight, dense, RQ_COUNT(dense), arena, error);
    if (kind.delta)
        return calibrate_dense(self, block, &d->norm.weight, delta, RQ_COUNT(delta), arena, error);
    return calibrate_dense(self, block, &t->norm.weight, attention, RQ_COUNT(attention), arena,
                           error);
}

bool rq_calibrate_layer(rq_calibrator *self, rq_error *error) {
    rq_model *teacher = self->models[TEACHER], *runner = self->models[RUNNER];
    const rq_layer *layer = &teacher->weights.layers[self->layers_done];
    bool ok = begin_drafts(self, layer->first_slot, layer->slot_count, error) &&
              rq_model_load_layer(teacher, self->layers_done, error);
    for (rq_blocks block = RQ_FIRST_BLOCK; ok && block <= RQ_SECOND_BLOCK; block++) {
        rq_arena arena = {0};
        ok = calibrate_block(self, block, &arena, error);
        rq_arena_free(&arena);
        ok = ok && load_drafts(self, runner, NULL, error) &&
             advance(self, runner, self->rounded, block, error);
    }
    return ok;
}

bool rq_calibrate_head(rq_calibrator *self, rq_error *error) {
    const rq_weights *weights = &self->models[TEACHER]->weights;
    const bool tied = weights->head_tensor == weights->embedding_tensor;
    const rq_draft *head = draft_at(self, tied ? &weights->embedding.tokens : &weights->head);
    rq_arena arena = {0};
    const bool ok = begin_drafts(self, (size_t)(head - self->drafts), 1, error) &&
                    calibrate_readers(self, &weights->norm.weight, &head, 1, tied, &arena, error);
    rq_arena_free(&arena);
    return ok;
}

/* The streams must come out as they do from rq_calibrate_layer, bit for bit. */
bool rq_replay_layer(rq_calibrator *self, const rq_checkpoint *written, rq_error *error) {
    rq_model *teacher = self->models[TEACHER], *runner = self->models[RUNNER];
    const rq_layer *layer = &teacher->weights.layers[self->layers_done];
    for (size_t i = layer->first_slot; i < layer->first_slot + layer->slot_count; i++) {
        const rq_tensor *source = teacher->weights.slots[i].tensor;
        const rq_tensor *result = rq_checkpoint_find_logical(written, source->name);
        const size_t place = self->planned[source - self->plan->source->tensors];
        const bool drafted =
            result && !self->plan->origins[place].kept && result->encoding.codec != &rq_plain;
        self->drafts[i] = (rq_draft){.source = source, .result = drafted ? result : source};
    }
    bool ok = rq_model_load_layer(teacher, self->layers_done, error) &&
              load_drafts(self, runner, NULL, error);
    for (rq_blocks block = RQ_FIRST_BLOCK; ok && block <= RQ_SECOND_BLOCK; block++)
        ok = advance(self, teacher, self->exact, block, error) &&
             advance(self, runner, self->rounded, block, error);
    return ok;
}
