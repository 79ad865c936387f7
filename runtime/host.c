#include "runtime/host.h"

#include <string.h>

void rq_norm_row(const rq_architecture *a, float *to, const float *from, const rq_norm *norm) {
    const size_t size = a->hidden;
    if (a->norm_type == RQ_RMS_NORM) {
        rq_rms_norm(to, from, norm->weight, size, a->norm_epsilon);
        return;
    }
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < size; i++)
        sum += from[i];
    const float mean = (float)(sum / (double)size);
    for (size_t i = 0; i < size; i++)
        to[i] = from[i] - mean;
    rq_rms_norm(to, to, norm->weight, size, a->norm_epsilon);
    rq_add_scaled(to, norm->bias, 1, size);
}

void rq_find_sites(const rq_batch *batch, rq_token_site *sites) {
    for (size_t s = 0; s < batch->segment_count; s++)
        for (size_t t = 0; t < batch->segments[s].count; t++)
            *sites++ = (rq_token_site){batch->segments[s].cache, batch->segments[s].position + t};
}

bool rq_show(const rq_batch *batch, bool *ended, const rq_projection *projection) {
    if (!*ended && batch->watch)
        *ended = !batch->watch(batch->watch_context, projection);
    return !*ended;
}

void rq_route_token(const rq_mixture_sizes *sizes, const float *logits, rq_route *routes) {
    size_t chosen = 0;
    for (uint32_t expert = 0; expert < sizes->experts; expert++) {
        size_t place = chosen;
        for (; place && logits[routes[place - 1].expert] < logits[expert]; place--)
            if (place < sizes->routes)
                routes[place] = routes[place - 1];
        if (place < sizes->routes)
            routes[place].expert = expert;
        chosen = rq_min(chosen + 1, sizes->routes);
    }

    const float largest = logits[routes[0].expert];
    float total = 0, of_chosen = 0;
    for (size_t expert = 0; expert < sizes->experts; expert++)
        total += expf(logits[expert] - largest);
    for (size_t i = 0; i < chosen; i++)
        of_chosen += routes[i].weight = expf(logits[routes[i].expert] - largest);
    for (size_t i = 0; i < chosen; i++)
        routes[i].weight /= sizes->renormalize && !isnan(total) ? of_chosen : total;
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

void rq_delta_unit(const rq_delta_sizes *sizes, float *channels, size_t head) {
    float *x = channels + head * sizes->key_dim;
    const float length = head < sizes->key_heads ? 1 / sqrtf((float)sizes->key_dim) : 1;
    const float scale = length / sqrtf(rq_sum_of_squares(x, sizes->key_dim) + 1e-6f);
    for (size_t i = 0; i < sizes->key_dim; i++)
        x[i] *= scale;
}

float rq_delta_decay(const rq_delta *weights, size_t head, float a) {
    const float x = a + weights->step_bias[head];
    return expf(-expf(weights->log_rate[head]) * (x > 20 ? x : log1pf(expf(x))));
}
