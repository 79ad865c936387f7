#include "convert/calibration/layer.h"

#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "convert/calibration/experts.h"
#include "convert/calibration/inputs.h"
#include "formats/view.h"
#include "runtime/host.h"

static bool copy_band(void *context, const rq_window *window, const rq_band *band,
                      rq_error *error) {
    (void)error;
    const rq_band rows = rq_band_slice(context, window->first_row, window->rows);
    rq_band_copy(&rows, band);
    return true;
}

/* A matrix is encoded, run, solved and measured, so it is read into memory once. */
static const rq_tensor *hold(const rq_tensor *matrix, rq_arena *arena, rq_error *error) {
    struct {
        rq_band band;
        rq_tensor tensor;
    } *held = rq_arena_alloc(arena, 1, sizeof *held, error);
    const rq_band whole = {
        matrix->encoding, 0, rq_tensor_rows(matrix), rq_tensor_cols(matrix), {0}};
    void *memory = rq_arena_buffer(arena, 1, rq_band_bytes(&whole), error);
    if (!held || !memory)
        return NULL;
    held->band = whole;
    rq_band_place(&held->band, memory);
    held->tensor = rq_tensor_in_memory(matrix, &held->band);
    return rq_stream_tensor(matrix, copy_band, &held->band, error) ? &held->tensor : NULL;
}

/* By the recipe's own method, which calibration then improves on. */
static bool quantize(rq_calibrator *self, size_t slot, const rq_tensor *source, rq_error *error) {
    rq_quantized *tensor = rq_quantized_at(self, slot);
    const bool ok = rq_quantize(tensor, source, rq_target_encoding(self, slot),
                                self->plan->origins[self->places[slot]].peak,
                                self->plan->recipe->method, &self->layer_arena, error);
    self->unsound |= tensor->unsound;
    return ok && rq_effort_add(&self->effort, rq_encoding_work(source), error);
}

/* Stacks of experts are too large to hold. */
static bool quantize_layer(rq_calibrator *self, rq_error *error) {
    const rq_slot_range slots = rq_streamer_slots(self->source, self->layer, RQ_BOTH_BLOCKS);
    for (size_t i = slots.first; i < slots.end; i++) {
        const rq_slot *slot = &self->source->slots[i];
        if (slot->repeats)
            continue;
        const bool is_held = slot->matrix && rq_target_encoding(self, i).codec != &rq_plain;
        const rq_tensor *source =
            is_held ? hold(slot->tensor, &self->layer_arena, error) : slot->tensor;
        if (!source || !quantize(self, i, source, error))
            return false;
    }
    for (size_t i = slots.first; i < slots.end; i++) {
        self->source->stand_ins[i] = rq_quantized_at(self, i)->source;
        self->quantized->stand_ins[i] = rq_quantized_at(self, i)->result;
        if (self->one_expert)
            self->one_expert->stand_ins[i] = rq_quantized_at(self, i)->result;
    }
    return true;
}

static bool count_pass(rq_calibrator *self, rq_blocks block, size_t tokens, rq_error *error) {
    const double work =
        rq_token_work(rq_calibrated_architecture(self), self->layer, block, self->corpus->window);
    return rq_effort_add(&self->effort, (double)tokens * work, error);
}

static bool run_window(rq_calibrator *self, rq_streamer *streamer, rq_blocks block, float *stream,
                       size_t count, rq_error *error) {
    const bool notes_ranges = streamer == self->quantized && self->plan->needs_input_ranges;
    const rq_batch batch = {.count = count,
                            .stream = stream,
                            .watch = notes_ranges ? rq_note_input_ranges : NULL,
                            .watch_context = self};
    return rq_streamer_run(streamer, block, &batch, self->corpus->window, error) &&
           count_pass(self, block, count, error);
}

static bool advance(rq_calibrator *self, rq_streamer *streamer, rq_blocks block, float *stream,
                    rq_error *error) {
    const size_t step = self->corpus->window, total = self->corpus->tokens.count;
    const size_t row = rq_stream_width(rq_calibrated_architecture(self));
    for (size_t first = 0; first < total; first += step)
        if (!run_window(self, streamer, block, stream + first * row, rq_min(step, total - first),
                        error))
            return false;
    return true;
}

/* What one window tells some readers: the inputs that the quantized model gives them, and how far
 * it is from the source. That is measured in the stream after a projection that adds to it, and
 * otherwise in the inputs. */
struct evidence {
    const rq_readers *readers;
    rq_blocks block;
    bool is_last; /* in its block, so that the source's stream moves on */
    size_t error_size;
    float *inputs, *errors;
    const float *exact, *rounded; /* what is compared; either may lie in `errors` */
};

/* A norm after a block divides each token by its length, so there errors count relative to that.
 * Elsewhere a token counts by its size: the huge ones are the sinks that all others attend to. */
static void compare_token(void *context, size_t token) {
    const struct evidence *e = context;
    const size_t size = e->error_size, width = e->readers->width;
    const float *exact = e->exact + token * size, *rounded = e->rounded + token * size;
    float *inputs = e->inputs + token * width, *errors = e->errors + token * size;
    const bool is_normed = e->readers->is_normed;
    const float weight = is_normed ? 1 / sqrtf(rq_sum_of_squares(exact, size) + 1e-12f) : 1;
    for (size_t i = 0; i < size; i++)
        errors[i] = (exact[i] - rounded[i]) * weight;
    for (size_t i = 0; is_normed && i < width; i++)
        inputs[i] *= weight;
}

static bool observe_stream(rq_calibrator *self, struct evidence *e, float *exact,
                           const float *rounded, size_t count, rq_error *error) {
    e->exact = exact;
    e->rounded = memcpy(e->errors, rounded, count * e->error_size * sizeof(float));
    return run_window(self, self->source, e->block, exact, count, error) &&
           rq_capture_inputs(self, self->quantized, e->block, e->errors, count,
                             (rq_capture){e->readers, e->inputs, .ends_pass = false}, error) &&
           count_pass(self, e->block, count, error);
}

static bool observe_inputs(rq_calibrator *self, struct evidence *e, float *exact, float *rounded,
                           size_t count, rq_error *error) {
    e->exact = e->errors;
    e->rounded = e->inputs;
    return rq_capture_inputs(self, self->source, e->block, exact, count,
                             (rq_capture){e->readers, e->errors, .ends_pass = !e->is_last},
                             error) &&
           rq_capture_inputs(self, self->quantized, e->block, rounded, count,
                             (rq_capture){e->readers, e->inputs, .ends_pass = true}, error) &&
           (!e->is_last || count_pass(self, e->block, 2 * count, error));
}

static bool sum_evidence(rq_calibrator *self, struct evidence *e, rq_hessian *hessian,
                         rq_error *error) {
    const size_t step = self->corpus->window, total = self->corpus->tokens.count;
    const size_t row = rq_stream_width(rq_calibrated_architecture(self));
    for (size_t first = 0; first < total; first += step) {
        const size_t count = rq_min(step, total - first);
        float *exact = self->exact + first * row, *rounded = self->rounded + first * row;
        const bool ok = e->readers->adds_to_stream
                            ? observe_stream(self, e, exact, rounded, count, error)
                            : observe_inputs(self, e, exact, rounded, count, error);
        if (!ok)
            return false;
        rq_parallel_each(count, compare_token, e);
        if (!rq_hessian_add(hessian, e->inputs, e->errors, count, error))
            return false;
    }
    return true;
}

/* A `tied` head is also looked up as the embedding, so its rows must stay near the source's. */
static bool calibrate_readers(rq_calibrator *self, struct evidence e, bool tied, rq_error *error) {
    const rq_readers *readers = e.readers;
    const size_t window = self->corpus->window;
    rq_arena arena = {0};
    rq_hessian hessian;
    e.error_size =
        readers->adds_to_stream ? rq_calibrated_architecture(self)->hidden : readers->width;
    e.inputs = rq_arena_buffer(&arena, window, readers->width * sizeof(float), error);
    e.errors = rq_arena_buffer(&arena, window, e.error_size * sizeof(float), error);
    bool ok =
        e.inputs && e.errors &&
        rq_hessian_begin(&hessian, readers->width, tied ? 0 : e.error_size,
                         !readers->adds_to_stream, self->algebra, &self->effort, &arena, error);
    hessian.variety = self->variety;
    if (ok && tied)
        hessian.damping *= 10;
    ok = ok && sum_evidence(self, &e, &hessian, error) &&
         rq_calibrate(readers->tensors, readers->count, 0, &hessian, error);
    rq_arena_free(&arena);
    return ok;
}

/* Errors in the stream must be those that came before, so there the projection is the source's. */
static bool load_quantized(rq_calibrator *self, rq_blocks block, const rq_readers *readers,
                           rq_error *error) {
    const rq_quantized *own = rq_quantized_at(self, readers->slot);
    const rq_tensor **stand_in = &self->quantized->stand_ins[readers->slot];
    *stand_in = readers->adds_to_stream ? own->source : own->result;
    const bool ok = rq_streamer_load_layer(self->quantized, self->layer, block, error);
    *stand_in = own->result;
    return ok;
}

/* Takes the source's stream through the block. */
static bool calibrate_block(rq_calibrator *self, rq_blocks block, rq_error *error) {
    rq_survey survey;
    if (!rq_streamer_load_layer(self->source, self->layer, block, error) ||
        !rq_survey_part(self, self->source, block, &survey, error))
        return false;
    bool has_open_experts = true;
    for (size_t i = 0; i < survey.count; i++) {
        const rq_readers *readers = &survey.readers[i];
        if (!rq_can_improve(readers->tensors, readers->count))
            continue;
        if (readers->in_expert) {
            if (has_open_experts &&
                (!rq_streamer_load_layer(self->quantized, self->layer, block, error) ||
                 !rq_calibrate_experts(self, error)))
                return false;
            has_open_experts = false;
            continue;
        }
        const struct evidence evidence = {readers, block, .is_last = i + 1 == survey.count};
        if (!load_quantized(self, block, readers, error) ||
            !calibrate_readers(self, evidence, false, error))
            return false;
        if (evidence.is_last)
            return true;
    }
    return advance(self, self->source, block, self->exact, error);
}

static bool load_and_advance(rq_calibrator *self, rq_streamer *streamer, rq_blocks block,
                             float *stream, rq_error *error) {
    return rq_streamer_load_layer(streamer, self->layer, block, error) &&
           advance(self, streamer, block, stream, error);
}

static bool finish_quantizing(const rq_calibrator *self, rq_slot_range slots, rq_error *error) {
    for (size_t i = slots.first; i < slots.end; i++)
        if (!rq_finish_quantizing(rq_quantized_at(self, i), &self->algebra, error))
            return false;
    return true;
}

bool rq_calibrate_layer(rq_calibrator *self, rq_error *error) {
    bool ok = quantize_layer(self, error);
    for (rq_blocks block = RQ_FIRST_BLOCK; ok && block <= RQ_SECOND_BLOCK; block++)
        ok = calibrate_block(self, block, error) &&
             finish_quantizing(self, rq_streamer_slots(self->source, self->layer, block), error) &&
             (block != RQ_FIRST_BLOCK || !self->for_cache || rq_find_cache_ranges(self, error)) &&
             load_and_advance(self, self->quantized, block, self->rounded, error);
    return ok;
}

/* Only the head's inputs are wanted, so one row of it will do. */
bool rq_calibrate_head(rq_calibrator *self, rq_error *error) {
    const size_t head = rq_streamer_head(self->source);
    if (!quantize(self, head, self->source->slots[head].tensor, error))
        return false;
    if (!rq_quantized_at(self, head)->bands)
        return true;
    rq_survey survey;
    if (!rq_streamer_load_head(self->source, 0, 1, error) ||
        !rq_streamer_load_head(self->quantized, 0, 1, error) ||
        !rq_survey_part(self, self->source, RQ_BOTH_BLOCKS, &survey, error))
        return false;
    const struct evidence evidence = {survey.readers, .block = RQ_BOTH_BLOCKS};
    return calibrate_readers(self, evidence, rq_head_is_tied(self), error);
}

/* The streams must come out as they do from rq_calibrate_layer, bit for bit. */
bool rq_replay_layer(rq_calibrator *self, const rq_checkpoint *written, rq_error *error) {
    const rq_slot_range slots = rq_streamer_slots(self->source, self->layer, RQ_BOTH_BLOCKS);
    for (size_t i = slots.first; i < slots.end; i++) {
        const rq_tensor *source = self->source->slots[i].tensor;
        const rq_encoding encoding = rq_target_encoding(self, i);
        /* The source's own NVFP4 may have been encoded again: see peaks.c. */
        if (encoding.codec != &rq_plain &&
            (!rq_encoding_equal(encoding, source->encoding) || rq_needs_peak(encoding)))
            self->quantized->stand_ins[i] = rq_checkpoint_find_logical(written, source->name);
    }
    bool ok = true;
    for (rq_blocks block = RQ_FIRST_BLOCK; ok && block <= RQ_SECOND_BLOCK; block++)
        ok = load_and_advance(self, self->source, block, self->exact, error) &&
             load_and_advance(self, self->quantized, block, self->rounded, error);
    return ok;
}
