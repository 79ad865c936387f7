#include "runtime/routing.h"

#include <string.h>

/* The numbers of the `kept` largest, in order. */
static void find_largest(const float *values, size_t count, size_t kept, uint32_t *largest) {
    size_t chosen = 0;
    for (uint32_t i = 0; i < count; i++) {
        size_t place = chosen;
        for (; place && values[largest[place - 1]] < values[i]; place--)
            if (place < kept)
                largest[place] = largest[place - 1];
        if (place < kept)
            largest[place] = i;
        chosen = rq_min(chosen + 1, kept);
    }
}

static void drop_weak_groups(const rq_mixture_sizes *sizes, float *preferences) {
    const size_t members = sizes->experts / sizes->groups;
    float strengths[RQ_MAX_EXPERTS / 2];
    uint32_t ranking[RQ_MAX_EXPERTS / 2];
    for (size_t group = 0; group < sizes->groups; group++) {
        const float *own = preferences + group * members;
        uint32_t best[2] = {0};
        find_largest(own, members, 2, best);
        strengths[group] = own[best[0]] + own[best[1]];
    }
    find_largest(strengths, sizes->groups, sizes->groups, ranking);
    for (size_t place = sizes->kept_groups; place < sizes->groups; place++)
        for (size_t i = 0; i < members; i++)
            preferences[ranking[place] * members + i] = -INFINITY;
}

/* Each fills in the scores and the choice, and returns what the scores are over. */
static float choose_by_sigmoid(const rq_mixture_sizes *sizes, const float *bias,
                               const float *logits, float *scores, uint32_t *chosen) {
    float preferences[RQ_MAX_EXPERTS], total = 0;
    for (size_t expert = 0; expert < sizes->experts; expert++) {
        total += scores[expert] = rq_sigmoid(logits[expert]);
        preferences[expert] = scores[expert] + bias[expert];
    }
    if (sizes->kept_groups < sizes->groups)
        drop_weak_groups(sizes, preferences);
    find_largest(preferences, sizes->experts, sizes->routes, chosen);
    return isnan(total) ? NAN : 1;
}

static float choose_by_softmax(const rq_mixture_sizes *sizes, const float *logits, float *scores,
                               uint32_t *chosen) {
    float total = 0;
    find_largest(logits, sizes->experts, sizes->routes, chosen);
    for (size_t expert = 0; expert < sizes->experts; expert++)
        total += scores[expert] = expf(logits[expert] - logits[chosen[0]]);
    return total;
}

void rq_route_token(const rq_mixture_sizes *sizes, const rq_mixture *weights, const float *logits,
                    rq_route *routes) {
    float scores[RQ_MAX_EXPERTS] = {0}, of_chosen = 1e-20f; /* as sigmoids can all be zero */
    uint32_t chosen[RQ_MAX_ROUTES] = {0};
    const float total = sizes->sigmoid
                            ? choose_by_sigmoid(sizes, weights->choice_bias, logits, scores, chosen)
                            : choose_by_softmax(sizes, logits, scores, chosen);
    for (size_t i = 0; i < sizes->routes; i++)
        of_chosen += scores[chosen[i]];
    const float divisor = sizes->renormalize && !isnan(total) ? of_chosen : total;
    for (size_t i = 0; i < sizes->routes; i++) {
        const float own = weights->expert_scales ? weights->expert_scales[chosen[i]] : 1;
        routes[i] = (rq_route){chosen[i], scores[chosen[i]] / divisor * sizes->scale * own};
    }
}

void rq_group_routes(const rq_route *routes, size_t count, size_t experts, uint32_t *starts,
                     uint32_t *order) {
    memset(starts, 0, (experts + 1) * sizeof *starts);
    for (size_t i = 0; i < count; i++)
        starts[routes[i].expert]++;
    for (size_t expert = 0; expert < experts; expert++)
        starts[expert + 1] += starts[expert];
    for (size_t i = count; i-- > 0;)
        order[--starts[routes[i].expert]] = (uint32_t)i;
}

rq_feed_forward rq_expert_block(const rq_architecture *a, const rq_mixture *weights, size_t expert,
                                const rq_matrix *gate, const rq_matrix *up, const rq_matrix *down) {
    const size_t at = expert * a->mixture.width;
    if (!weights->gate_bias)
        return (rq_feed_forward){.gate.weight = gate, .up.weight = up, .down.weight = down};
    return (rq_feed_forward){.gate = {gate, weights->gate_bias + at},
                             .up = {up, weights->up_bias + at},
                             .down = {down, weights->down_bias + expert * a->hidden}};
}

void rq_join_branches(const rq_architecture *a, const rq_mixture *weights, float *stream,
                      float *routed, float *dense) {
    rq_norm_row(a, routed, routed, &weights->routed_norm);
    rq_norm_row(a, dense, dense, &weights->shared.post_norm);
    rq_add_scaled(routed, dense, 1, a->hidden);
    rq_norm_row(a, routed, routed, &weights->post_norm);
    rq_add_scaled(stream, routed, 1, a->hidden);
}
