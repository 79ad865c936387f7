#include "convert/calibration/experts.h"

#include <stdio.h>
#include <string.h>

#include "convert/calibration/inputs.h"

/* A token that an expert takes. Its errors count as much as the router weighs the result. */
struct visit {
    size_t token;
    float weight;
};

struct expert {
    size_t index;
    bool is_routed;
    struct visit *visits;
    size_t count;
};

static bool sum_inputs(rq_calibrator *self, const struct expert *expert, const rq_readers *readers,
                       rq_hessian *hessian, rq_arena *arena, rq_error *error) {
    const size_t row = rq_stream_width(rq_calibrated_architecture(self)), width = readers->width;
    const size_t step = self->corpus->window;
    float *stream = rq_arena_buffer(arena, step, row * sizeof(float), error);
    float *inputs = rq_arena_buffer(arena, step, width * sizeof(float), error);
    if (!stream || !inputs)
        return false;
    for (size_t first = 0; first < expert->count; first += step) {
        const struct visit *visits = expert->visits + first;
        const size_t count = rq_min(step, expert->count - first);
        for (size_t t = 0; t < count; t++)
            memcpy(stream + t * row, self->rounded + visits[t].token * row, row * sizeof(float));
        if (!rq_capture_inputs(self, self->one_expert, RQ_SECOND_BLOCK, stream, count,
                               (rq_capture){readers, inputs, .ends_pass = true}, error))
            return false;
        for (size_t t = 0; t < count; t++)
            for (size_t i = 0; i < width; i++)
                inputs[t * width + i] *= visits[t].weight;
        if (!rq_hessian_add(hessian, inputs, NULL, count, error))
            return false;
    }
    return true;
}

static bool calibrate_readers(rq_calibrator *self, const struct expert *expert,
                              const rq_readers *readers, rq_arena *arena, rq_error *error) {
    rq_hessian hessian;
    if (!rq_streamer_load_expert(self->one_expert, self->layer, expert->index, error) ||
        !rq_hessian_begin(&hessian, readers->width, 0, false, self->algebra, &self->effort, arena,
                          error) ||
        !sum_inputs(self, expert, readers, &hessian, arena, error))
        return false;
    hessian.variety = self->variety;
    return rq_calibrate(readers->tensors, readers->count, expert->index, &hessian, error);
}

static bool calibrate_expert(rq_calibrator *self, const rq_survey *survey,
                             const struct expert *expert, rq_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < survey->count; i++) {
        const rq_readers *readers = &survey->readers[i];
        const bool is_routed = self->source->slots[readers->slot].stack;
        if (!readers->in_expert || is_routed != expert->is_routed ||
            !rq_can_improve(readers->tensors, readers->count))
            continue;
        rq_arena arena = {0};
        ok = calibrate_readers(self, expert, readers, &arena, error);
        rq_arena_free(&arena);
    }
    return ok;
}

static void find_visits(const rq_calibrator *self, const rq_route *routes, struct expert *expert) {
    const size_t per_token = rq_calibrated_architecture(self)->mixture.routes;
    expert->count = 0;
    for (size_t i = 0; i < self->corpus->tokens.count * per_token; i++)
        if (routes[i].expert == expert->index)
            expert->visits[expert->count++] = (struct visit){i / per_token, routes[i].weight};
}

static bool calibrate_routed(rq_calibrator *self, const rq_survey *survey, const rq_route *routes,
                             struct visit *visits, rq_error *error) {
    const size_t experts = rq_calibrated_architecture(self)->mixture.experts;
    char unreached[600] = "";
    for (struct expert expert = {0, true, visits, 0}; expert.index < experts; expert.index++) {
        find_visits(self, routes, &expert);
        if (expert.count && !calibrate_expert(self, survey, &expert, error))
            return false;
        const size_t used = strlen(unreached);
        if (!expert.count)
            snprintf(unreached + used, sizeof unreached - used, "%s%zu", used ? ", " : "",
                     expert.index);
        if (*unreached && (expert.index + 1 == experts || used > sizeof unreached - 20)) {
            rq_warn(self->effort.progress.observer,
                    "the experts of layer %zu: the text never reaches %s, which stay uncalibrated",
                    self->layer, unreached);
            *unreached = '\0';
        }
    }
    return true;
}

static bool is_before_experts(void *context, const rq_projection *shown) {
    (void)context;
    return !shown->shares;
}

static bool calibrate_all(rq_calibrator *self, rq_arena *arena, rq_error *error) {
    const rq_corpus *corpus = self->corpus;
    const size_t tokens = corpus->tokens.count;
    const size_t per_token = rq_calibrated_architecture(self)->mixture.routes;
    rq_route *routes = rq_arena_alloc(arena, tokens * per_token, sizeof *routes, error);
    struct visit *visits = rq_arena_alloc(arena, tokens * per_token, sizeof *visits, error);
    const rq_batch routing = {
        .count = tokens, .stream = self->rounded, .routes = routes, .watch = is_before_experts};
    if (!routes || !visits ||
        !rq_streamer_run(self->quantized, RQ_SECOND_BLOCK, &routing, corpus->window, error))
        return false;

    rq_survey survey;
    if (!rq_streamer_load_expert(self->one_expert, self->layer, 0, error) ||
        !rq_survey_part(self, self->one_expert, RQ_SECOND_BLOCK, &survey, error) ||
        !calibrate_routed(self, &survey, routes, visits, error))
        return false;

    /* A shared expert takes every token, and the back end shows its weight. */
    for (size_t t = 0; t < tokens; t++)
        visits[t] = (struct visit){t, 1};
    return calibrate_expert(self, &survey, &(struct expert){0, false, visits, tokens}, error);
}

bool rq_calibrate_experts(rq_calibrator *self, rq_error *error) {
    rq_arena arena = {0};
    const bool ok = calibrate_all(self, &arena, error);
    rq_arena_free(&arena);
    return ok;
}
