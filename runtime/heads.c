#include "runtime/heads.h"

#include <string.h>

#include "model/rope.h"
#include "quant/codec.h"

void rq_norm_whole(const rq_architecture *a, const rq_attention *attention, float *queries,
                   float *keys) {
    const rq_heads kv = attention->kv;
    rq_rms_norm(queries, queries, attention->query_norm, a->heads * kv.dim, a->norm_epsilon);
    rq_rms_norm(keys, keys, attention->key_norm, kv.count * kv.dim, a->norm_epsilon);
}

static void norm_and_turn(const rq_architecture *a, const rq_attention *attention,
                          const float *turns, float *head, const float *norm) {
    if (norm && !a->whole_norms)
        rq_rms_norm(head, head, norm, attention->kv.dim, a->norm_epsilon);
    rq_rope_apply(&a->ropes[attention->rope], head, turns);
}

void rq_finish_query(const rq_architecture *a, const rq_attention *attention, const float *turns,
                     float *query) {
    norm_and_turn(a, attention, turns, query, attention->query_norm);
}

static void norm_value(float *value, size_t dim, float epsilon) {
    const float scale = 1 / sqrtf(rq_sum_of_squares(value, dim) / (float)dim + epsilon);
    for (size_t i = 0; i < dim; i++)
        value[i] *= scale;
}

void rq_finish_key(const rq_architecture *a, const rq_attention *attention, const float *turns,
                   size_t head, float *key, float *value, float *carried) {
    const rq_heads kv = attention->kv;
    const size_t bytes = kv.dim * sizeof(float);
    const size_t key_at = attention->carried_at + head * kv.dim;
    const size_t value_at = key_at + kv.count * kv.dim;
    if (!attention->key.weight) {
        memcpy(key, carried + key_at, bytes);
        memcpy(value, carried + value_at, bytes);
        return;
    }
    if (!attention->value.weight)
        memcpy(value, key, bytes);
    norm_and_turn(a, attention, turns, key, attention->key_norm);
    if (a->value_norms)
        norm_value(value, kv.dim, a->norm_epsilon);
    if (attention->carries) {
        memcpy(carried + key_at, key, bytes);
        memcpy(carried + value_at, value, bytes);
    }
}

void rq_latent_key(const rq_latent_sizes *sizes, const rq_latent *weights, float *key,
                   const float *projected) {
    memcpy(key, projected + sizes->rank, sizes->rope_dim * sizeof(float));
    rq_rms_norm(key + sizes->rope_dim, projected, weights->norm, sizes->rank, RQ_LATENT_EPSILON);
}

float rq_round_head(int8_t *codes, const float *head, size_t dim) {
    float peak = 0, zero = 0;
#pragma omp simd reduction(max : peak) reduction(+ : zero)
    for (size_t i = 0; i < dim; i++) {
        peak = fabsf(head[i]) > peak ? fabsf(head[i]) : peak;
        zero += 0 * head[i];
    }
    const float scale = peak / INT8_MAX + zero, inverse = rq_inverse(scale);
    for (size_t i = 0; i < dim; i++)
        codes[i] = (int8_t)rq_nearest_code(head[i] * inverse, -INT8_MAX, INT8_MAX);
    return scale;
}
