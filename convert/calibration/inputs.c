#include "convert/calibration/inputs.h"

#include <string.h>

static bool run_part(const rq_calibrator *self, rq_streamer *streamer, rq_blocks block,
                     rq_batch batch, rq_error *error) {
    if (self->layer < rq_calibrated_architecture(self)->layers)
        return rq_streamer_run(streamer, block, &batch, self->corpus->window, error);
    rq_scratch logits = {0}; /* without which the head shows nothing */
    bool ok = rq_scratch_reserve(&logits, batch.count * streamer->head_rows * sizeof(float), error);
    batch.logits = logits.data;
    ok = ok && rq_streamer_predict(streamer, &batch, error);
    rq_scratch_free(&logits);
    return ok;
}

struct surveying {
    const rq_calibrator *self;
    const rq_streamer *streamer;
    rq_survey *survey;
};

static bool is_normed(const rq_architecture *a, rq_module module) {
    return a->post_norms &&
           (module == RQ_ATTENTION_OUTPUT || module == RQ_DOWN || module == RQ_LAYER_INPUT_OUTPUT);
}

static bool note_readers(void *context, const rq_projection *shown) {
    const struct surveying *work = context;
    const rq_streamer *streamer = work->streamer;
    rq_survey *survey = work->survey;
    rq_readers readers = {.adds_to_stream = shown->adds_to_stream, .in_expert = shown->shares};
    for (size_t i = streamer->loaded.first; i < streamer->loaded.end; i++) {
        const rq_slot *slot = &streamer->slots[i];
        if (slot->repeats || !rq_slot_reads(slot, shown))
            continue;
        readers.slot = readers.count ? readers.slot : i;
        readers.is_normed = is_normed(rq_calibrated_architecture(work->self), slot->module);
        readers.width = rq_tensor_cols(slot->tensor);
        readers.tensors[readers.count++] = rq_quantized_at(work->self, i);
    }
    for (size_t i = 0; i < survey->count; i++)
        if (survey->readers[i].slot == readers.slot)
            return true;
    survey->readers[survey->count++] = readers;
    return survey->count < RQ_MAX_INPUTS;
}

bool rq_survey_part(const rq_calibrator *self, rq_streamer *streamer, rq_blocks block,
                    rq_survey *survey, rq_error *error) {
    const size_t bytes = rq_stream_width(rq_calibrated_architecture(self)) * sizeof(float);
    rq_scratch token = {0};
    survey->count = 0;
    if (!rq_scratch_reserve(&token, bytes, error))
        return false;
    const rq_batch batch = {.count = 1,
                            .stream = memcpy(token.data, self->exact, bytes),
                            .watch = note_readers,
                            .watch_context = &(struct surveying){self, streamer, survey}};
    const bool ok = run_part(self, streamer, block, batch, error);
    rq_scratch_free(&token);
    return ok;
}

struct capturing {
    rq_capture capture; /* whose `inputs` move on */
    const rq_slot *slot;
};

static bool copy_inputs(void *context, const rq_projection *shown) {
    struct capturing *work = context;
    const size_t width = work->capture.readers->width;
    if (!rq_slot_reads(work->slot, shown))
        return true;
    for (size_t t = 0; t < shown->count; t++) {
        const float *from = shown->inputs + t * shown->stride;
        const float share = shown->shares ? shown->shares[t] : 1;
        float *to = work->capture.inputs + t * width;
        for (size_t i = 0; i < width; i++)
            to[i] = from[i] * share;
    }
    work->capture.inputs += shown->count * width;
    return !work->capture.ends_pass;
}

bool rq_capture_inputs(const rq_calibrator *self, rq_streamer *streamer, rq_blocks block,
                       float *stream, size_t count, rq_capture capture, rq_error *error) {
    struct capturing work = {capture, &streamer->slots[capture.readers->slot]};
    const rq_batch batch = {
        .count = count, .stream = stream, .watch = copy_inputs, .watch_context = &work};
    return run_part(self, streamer, block, batch, error);
}

bool rq_note_input_ranges(void *calibrator, const rq_projection *shown) {
    const rq_calibrator *self = calibrator;
    const rq_streamer *streamer = self->quantized;
    for (size_t i = streamer->loaded.first; i < streamer->loaded.end; i++) {
        const rq_slot *slot = &streamer->slots[i];
        for (size_t t = 0; t < shown->count && rq_slot_reads(slot, shown); t++)
            rq_ranges_add(&rq_quantized_at(self, i)->ranges, shown->inputs + t * shown->stride,
                          rq_tensor_cols(slot->tensor));
    }
    return true;
}

static bool is_before_cache(void *key_slot, const rq_projection *shown) {
    return rq_slot_reads(key_slot, shown);
}

bool rq_find_cache_ranges(const rq_calibrator *self, rq_error *error) {
    rq_streamer *streamer = self->for_cache;
    const rq_slot_range slots = rq_streamer_slots(streamer, self->layer, RQ_FIRST_BLOCK);
    rq_batch batch = {
        .count = self->corpus->tokens.count, .stream = self->rounded, .watch = is_before_cache};
    for (size_t i = slots.first; i < slots.end; i++) {
        rq_slot *slot = &streamer->slots[i];
        float *peak = &rq_quantized_at(self, i)->ranges.cache_peak;
        streamer->stand_ins[i] = self->quantized->stand_ins[i];
        if (slot->matrix && slot->module == RQ_KEY) {
            batch.key_peak = peak;
            batch.watch_context = slot;
        } else if (slot->matrix && slot->module == RQ_VALUE) {
            batch.value_peak = peak;
        }
    }
    const bool ok =
        !batch.key_peak ||
        (rq_streamer_load_layer(streamer, self->layer, RQ_FIRST_BLOCK, error) &&
         rq_streamer_run(streamer, RQ_FIRST_BLOCK, &batch, self->corpus->window, error));
    rq_streamer_unload(streamer);
    return ok;
}
