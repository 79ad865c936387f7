#include "convert/calibration/experts.h"

#include <stdio.h>
#include <string.h>

#include "base/dense.h"
#include "runtime/host.h"

enum { CHUNK = 512 };

/* The tokens that one expert takes: routes[order[i]] belongs to token order[i] / per_token. */
struct share {
    const float *inputs;
    const rq_route *routes;
    const uint32_t *order;
    size_t count, per_token, hidden;
    rq_gpu_sums gpu;
    rq_effort *effort;
};

static float *decoded(const rq_draft *draft, size_t matrix, rq_arena *arena, rq_error *error) {
    const size_t rows = rq_tensor_rows(draft->result), cols = rq_tensor_cols(draft->result);
    float *values = rq_arena_buffer(arena, rows, cols * sizeof(float), error);
    return values && rq_tensor_read(draft->result, matrix * rows, rows, values, error) ? values
                                                                                       : NULL;
}

static size_t gather(const struct share *share, size_t first, float *rows) {
    const size_t count = rq_min(CHUNK, share->count - first), hidden = share->hidden;
    for (size_t i = 0; i < count; i++)
        memcpy(rows + i * hidden,
               share->inputs + share->order[first + i] / share->per_token * hidden,
               hidden * sizeof(float));
    return count;
}

/* An error counts as much as the router weighs the expert's result. */
static bool add_weighed(rq_moments *moments, const struct share *share, size_t first, float *rows,
                        size_t count, rq_error *error) {
    for (size_t i = 0; i < count; i++) {
        const float weight = share->routes[share->order[first + i]].weight;
        for (size_t k = 0; k < moments->size; k++)
            rows[i * moments->size + k] *= weight;
    }
    return rq_moments_add(moments, rows, NULL, count, error);
}

static bool calibrate_in(rq_arena *arena, const rq_expert_drafts *drafts, size_t expert,
                         const struct share *share, rq_error *error) {
    const size_t hidden = share->hidden, width = rq_tensor_rows(drafts->gate->source);
    float *rows = rq_arena_buffer(arena, CHUNK, (hidden + 2 * width) * sizeof(float), error);
    rq_moments moments;
    if (!rows ||
        !rq_moments_begin(&moments, hidden, 0, false, share->gpu, share->effort, arena, error))
        return false;
    for (size_t first = 0; first < share->count; first += CHUNK)
        if (!add_weighed(&moments, share, first, rows, gather(share, first, rows), error))
            return false;
    if (!rq_drafts_calibrate((const rq_draft *[]){drafts->gate, drafts->up}, 2, expert, &moments,
                             error))
        return false;

    const float *gate = decoded(drafts->gate, expert, arena, error);
    const float *up = gate ? decoded(drafts->up, expert, arena, error) : NULL;
    if (!up ||
        !rq_moments_begin(&moments, width, 0, false, share->gpu, share->effort, arena, error))
        return false;
    float *gates = rows + CHUNK * hidden, *ups = gates + CHUNK * width;
    for (size_t first = 0; first < share->count; first += CHUNK) {
        const size_t count = gather(share, first, rows);
        rq_apply_weights(gate, width, hidden, rows, count, gates);
        rq_apply_weights(up, width, hidden, rows, count, ups);
        rq_gate_rows(ups, gates, count, width);
        if (!rq_effort_add(share->effort, 2 * (double)(count * hidden * width), error) ||
            !add_weighed(&moments, share, first, ups, count, error))
            return false;
    }
    return rq_drafts_calibrate(&drafts->down, 1, expert, &moments, error);
}

static bool calibrate_expert(const rq_expert_drafts *drafts, size_t expert,
                             const struct share *share, rq_error *error) {
    rq_arena arena = {0};
    const bool ok =
        !rq_drafts_can_improve((const rq_draft *[]){drafts->gate, drafts->up, drafts->down}, 3) ||
        calibrate_in(&arena, drafts, expert, share, error);
    rq_arena_free(&arena);
    return ok;
}

static bool calibrate_routed(const rq_mixture_drafts *drafts, size_t experts, struct share all,
                             uint32_t *order, rq_error *error) {
    const rq_observer *observer = all.effort->progress.observer;
    uint32_t starts[RQ_MAX_EXPERTS + 1];
    char unreached[600] = "";
    rq_group_routes(all.routes, all.count * all.per_token, experts, starts, order);
    for (size_t e = 0; e < experts; e++) {
        all.order = order + starts[e];
        all.count = starts[e + 1] - starts[e];
        if (!rq_proceed(observer, error) ||
            (all.count && !calibrate_expert(&drafts->routed, e, &all, error)))
            return false;
        const size_t used = strlen(unreached);
        if (!all.count)
            snprintf(unreached + used, sizeof unreached - used, "%s%zu", used ? ", " : "", e);
        if (*unreached && (e + 1 == experts || used > sizeof unreached - 20)) {
            const char *name = drafts->router->source->name;
            rq_warn(observer, "%.*sexperts: the text never reaches %s, which stay uncalibrated",
                    (int)(strlen(name) - strlen("gate.weight")), name, unreached);
            *unreached = '\0';
        }
    }
    return true;
}

static bool calibrate_all(rq_arena *arena, const rq_mixture_drafts *drafts,
                          const rq_mixture_sizes *m, struct share all, rq_error *error) {
    float *logits = rq_arena_buffer(arena, all.count, m->experts * sizeof(float), error);
    rq_route *routes = rq_arena_alloc(arena, all.count, m->routes * sizeof *routes, error);
    uint32_t *order = rq_arena_alloc(arena, all.count, m->routes * sizeof *order, error);
    const float *router =
        logits && routes && order ? decoded(drafts->router, 0, arena, error) : NULL;
    if (!router)
        return false;
    rq_apply_weights(router, m->experts, all.hidden, all.inputs, all.count, logits);
    for (size_t t = 0; t < all.count; t++)
        rq_route_token(m, logits + t * m->experts, routes + t * m->routes);
    all.routes = routes;
    if (!calibrate_routed(drafts, m->experts, all, order, error))
        return false;
    if (!m->shared_width)
        return true;

    if (!(router = decoded(drafts->shared_share, 0, arena, error)))
        return false;
    rq_apply_weights(router, 1, all.hidden, all.inputs, all.count, logits);
    for (uint32_t t = 0; t < all.count; t++)
        routes[order[t] = t].weight = rq_sigmoid(logits[t]);
    all.order = order;
    all.per_token = 1;
    return calibrate_expert(&drafts->shared, 0, &all, error);
}

bool rq_calibrate_mixture(const rq_mixture_drafts *drafts, const rq_architecture *a,
                          const float *inputs, size_t count, rq_gpu_sums gpu, rq_effort *effort,
                          rq_error *error) {
    const struct share all = {
        inputs,     .count = count,  .per_token = a->mixture.routes, .hidden = a->hidden,
        .gpu = gpu, .effort = effort};
    rq_arena arena = {0};
    const bool ok = calibrate_all(&arena, drafts, &a->mixture, all, error);
    rq_arena_free(&arena);
    return ok;
}
