/* The tensors of each kind of block. */
#include <math.h>

#include "model/family.h"
#include "runtime/binder.h"

#define RUNS(...) ((const rq_run[]){__VA_ARGS__, {0}})

static void bind_input_norm(rq_binder *binder, rq_module module, rq_norm *norm) {
    if (!binder->a->raw_inputs)
        rq_bind_norm(binder, module, norm);
}

static void bind_post_norm(rq_binder *binder, rq_module module, rq_norm *norm) {
    if (binder->a->post_norms)
        rq_bind_norm(binder, module, norm);
}

/* Projections of the stream whose rows follow one another in one tensor. */
static void bind_fused(rq_binder *binder, rq_module module, bool biased, size_t count,
                       const size_t *sizes, rq_linear *const *linears) {
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += sizes[i];
    for (size_t i = 0, first = 0; i < count; first += sizes[i++]) {
        const rq_subset part = {sizes[i], .first = first};
        rq_bind(binder, module, ".weight", (rq_shape){2, {total, binder->a->hidden}},
                (rq_slot){.part = part, .matrix = &linears[i]->weight});
        if (biased)
            rq_bind(binder, module, ".bias", (rq_shape){1, {total}},
                    (rq_slot){.part = part, .vector = &linears[i]->bias});
    }
}

static void bind_heads(rq_binder *binder, const rq_layer_kind *kind, rq_attention *to) {
    const rq_architecture *a = binder->a;
    const size_t dim = kind->kv.dim, keys = kind->kv.count * dim;
    const size_t queries = a->heads * rq_query_stride(a, dim);
    if (rq_has_module(binder, RQ_QUERY_KEY_VALUE)) {
        bind_fused(binder, RQ_QUERY_KEY_VALUE, a->qkv_bias, 3, (size_t[]){queries, keys, keys},
                   (rq_linear *[]){&to->query, &to->key, &to->value});
    } else {
        rq_bind_linear(binder, RQ_QUERY, queries, a->hidden, a->qkv_bias, &to->query);
        if (!kind->borrows)
            rq_bind_linear(binder, RQ_KEY, keys, a->hidden, a->qkv_bias, &to->key);
        if (!kind->borrows && !kind->keys_are_values)
            rq_bind_linear(binder, RQ_VALUE, keys, a->hidden, a->qkv_bias, &to->value);
    }
    rq_bind_linear(binder, RQ_ATTENTION_OUTPUT, a->hidden, a->heads * dim, a->output_bias,
                   &to->output);
    if (a->head_norms)
        rq_bind_gains(binder, RQ_QUERY_NORM, a->whole_norms ? queries : dim, &to->query_norm);
    if (a->head_norms && !kind->borrows)
        rq_bind_gains(binder, RQ_KEY_NORM, a->whole_norms ? keys : dim, &to->key_norm);
    if (a->sinks)
        rq_bind_vector(binder, RQ_SINKS, "", a->heads, &to->sinks);
}

/* The tensor that would make keys and values of the latent is applied to the queries and to the
 * results instead. */
static void bind_latent_up(rq_binder *binder, rq_attention *to) {
    const rq_architecture *a = binder->a;
    const rq_latent_sizes *l = &a->latent;
    const size_t period = l->plain_dim + l->value_dim;
    const rq_shape shape = {2, {a->heads * period, l->rank}};
    const rq_subset keys = rq_select_runs(binder, a->heads, period, RUNS({0, l->plain_dim}));
    const rq_subset values =
        rq_select_runs(binder, a->heads, period, RUNS({l->plain_dim, l->value_dim}));
    rq_bind(binder, RQ_LATENT_UP, ".weight", shape,
            (rq_slot){.part = values, .matrix = &to->latent.value_down, .by_heads = true});
    rq_bind(binder, RQ_LATENT_UP, ".weight", shape,
            (rq_slot){.part = keys, .matrix = &to->latent.query_up, .turned_rows = l->plain_dim});
}

static void bind_latent(rq_binder *binder, rq_attention *to) {
    const rq_architecture *a = binder->a;
    const rq_latent_sizes *l = &a->latent;
    const size_t queries = a->heads * (l->plain_dim + l->rope_dim);
    if (l->query_rank) {
        rq_bind_linear(binder, RQ_QUERY_DOWN, l->query_rank, a->hidden, a->qkv_bias,
                       &to->latent.query_down);
        rq_bind_gains(binder, RQ_QUERY_DOWN_NORM, l->query_rank, &to->latent.query_norm);
        rq_bind_matrix(binder, RQ_QUERY_UP, queries, l->query_rank, &to->query.weight);
    } else {
        rq_bind_matrix(binder, RQ_QUERY, queries, a->hidden, &to->query.weight);
    }
    rq_bind_linear(binder, RQ_LATENT_DOWN, a->head_dim, a->hidden, a->qkv_bias, &to->key);
    rq_bind_gains(binder, RQ_LATENT_NORM, l->rank, &to->latent.norm);
    if (rq_is_whole(binder, RQ_LATENT_UP, RQ_LATENT_KEYS)) {
        bind_latent_up(binder, to);
    } else {
        rq_bind(binder, RQ_LATENT_VALUES, ".weight",
                (rq_shape){2, {a->heads * l->value_dim, l->rank}},
                (rq_slot){.matrix = &to->latent.value_down, .by_heads = true});
        rq_bind(binder, RQ_LATENT_KEYS, ".weight",
                (rq_shape){2, {a->heads * l->rank, l->plain_dim}},
                (rq_slot){.matrix = &to->latent.query_up, .by_heads = true});
    }
    rq_bind_linear(binder, RQ_ATTENTION_OUTPUT, a->hidden, a->heads * l->value_dim, a->output_bias,
                   &to->output);
}

static void bind_attention(rq_binder *binder, const rq_layer_kind *kind, rq_attention *to) {
    *to = (rq_attention){kind->cache, kind->rope, kind->window, kind->kv,
                         .carried_at = kind->lent_at};
    bind_input_norm(binder, RQ_ATTENTION_NORM, &to->norm);
    if (binder->a->latent.rank)
        bind_latent(binder, to);
    else
        bind_heads(binder, kind, to);
    bind_post_norm(binder, RQ_ATTENTION_POST_NORM, &to->post_norm);
}

static void bind_runs(rq_binder *binder, rq_module module, size_t period, const rq_run *runs,
                      rq_linear *to) {
    const size_t groups = binder->a->delta.key_heads;
    const rq_subset part = rq_select_runs(binder, groups, period, runs);
    rq_bind(binder, module, ".weight", (rq_shape){2, {groups * period, binder->a->hidden}},
            (rq_slot){.part = part, .matrix = &to->weight});
}

static void bind_fused_delta(rq_binder *binder, rq_delta *to) {
    const rq_delta_sizes *d = &binder->a->delta;
    const size_t heads = d->value_heads / d->key_heads;
    const size_t key = d->key_dim, values = heads * d->value_dim, period = 2 * (key + values);
    bind_runs(binder, RQ_DELTA_QKVZ, period, RUNS({0, key}, {key, key}, {2 * key, values}),
              &to->qkv);
    bind_runs(binder, RQ_DELTA_QKVZ, period, RUNS({2 * key + values, values}), &to->z);
}

static void bind_fused_rates(rq_binder *binder, rq_delta *to) {
    const size_t heads = binder->a->delta.value_heads / binder->a->delta.key_heads;
    bind_runs(binder, RQ_DELTA_BA, 2 * heads, RUNS({heads, heads}), &to->a);
    bind_runs(binder, RQ_DELTA_BA, 2 * heads, RUNS({0, heads}), &to->b);
}

static void bind_delta(rq_binder *binder, const rq_layer_kind *kind, rq_delta *to) {
    const rq_delta_sizes *d = &binder->a->delta;
    const size_t hidden = binder->a->hidden, values = d->value_heads * d->value_dim;
    to->layer = kind->cache;
    bind_input_norm(binder, RQ_ATTENTION_NORM, &to->norm);
    if (rq_is_whole(binder, RQ_DELTA_QKVZ, RQ_DELTA_QKV)) {
        bind_fused_delta(binder, to);
    } else {
        rq_bind_matrix(binder, RQ_DELTA_QKV, d->channels, hidden, &to->qkv.weight);
        rq_bind_matrix(binder, RQ_DELTA_Z, values, hidden, &to->z.weight);
    }
    if (rq_has_module(binder, RQ_DELTA_BA)) {
        bind_fused_rates(binder, to);
    } else {
        rq_bind_matrix(binder, RQ_DELTA_A, d->value_heads, hidden, &to->a.weight);
        rq_bind_matrix(binder, RQ_DELTA_B, d->value_heads, hidden, &to->b.weight);
    }
    rq_bind_matrix(binder, RQ_DELTA_OUTPUT, hidden, values, &to->output.weight);
    rq_bind(binder, RQ_DELTA_CONVOLUTION, ".weight", (rq_shape){3, {d->channels, 1, d->taps}},
            (rq_slot){.vector = &to->taps, .turned_rows = d->channels});
    rq_bind_vector(binder, RQ_DELTA_LOG_RATE, "", d->value_heads, &to->log_rate);
    rq_bind_vector(binder, RQ_DELTA_STEP_BIAS, "", d->value_heads, &to->step_bias);
    rq_bind_vector(binder, RQ_DELTA_NORM, ".weight", d->value_dim, &to->head_norm);
}

static void bind_dense_block(rq_binder *binder, size_t width, rq_module post_norm,
                             rq_feed_forward *to) {
    const rq_architecture *a = binder->a;
    const bool biased = a->feed_forward_bias;
    bind_input_norm(binder, RQ_FEED_FORWARD_NORM, &to->norm);
    if (rq_is_whole(binder, RQ_GATE_UP, RQ_GATE)) {
        bind_fused(binder, RQ_GATE_UP, biased, 2, (size_t[]){width, width},
                   (rq_linear *[]){&to->gate, &to->up});
    } else {
        if (a->gated_feed_forward)
            rq_bind_linear(binder, RQ_GATE, width, a->hidden, biased, &to->gate);
        rq_bind_linear(binder, RQ_UP, width, a->hidden, biased, &to->up);
    }
    rq_bind_linear(binder, RQ_DOWN, a->hidden, width, biased, &to->down);
    bind_post_norm(binder, post_norm, &to->post_norm);
}

static void bind_stack(rq_binder *binder, rq_module module, size_t rows, size_t cols,
                       rq_subset part, const rq_stack **stack) {
    const size_t experts = binder->a->mixture.experts;
    if (binder->experts)
        rq_bind(binder, module, ".weight", (rq_shape){3, {experts, rows, cols}},
                (rq_slot){.part = part, .stack = stack, .resident = experts});
}

static void bind_expert_bias(rq_binder *binder, rq_module module, size_t rows, rq_subset part,
                             const float **bias) {
    const char *suffix = rq_module_role(module) == RQ_EXPERT ? ".bias" : "";
    if (binder->a->mixture.biased)
        rq_bind(binder, module, suffix, (rq_shape){2, {binder->a->mixture.experts, rows}},
                (rq_slot){.part = part, .vector = bias});
}

static void bind_fused_experts(rq_binder *binder, rq_mixture *to) {
    const size_t width = binder->a->mixture.width, hidden = binder->a->hidden;
    rq_subset gates = {.count = width}, ups = {width, .first = width};
    if (binder->a->family->naming->alternates) {
        gates = rq_select_runs(binder, width, 2, RUNS({0, 1}));
        ups = rq_select_runs(binder, width, 2, RUNS({1, 1}));
    }
    bind_stack(binder, RQ_EXPERTS_GATE_UP, 2 * width, hidden, gates, &to->gate);
    bind_stack(binder, RQ_EXPERTS_GATE_UP, 2 * width, hidden, ups, &to->up);
    bind_expert_bias(binder, RQ_EXPERTS_GATE_UP_BIAS, 2 * width, gates, &to->gate_bias);
    bind_expert_bias(binder, RQ_EXPERTS_GATE_UP_BIAS, 2 * width, ups, &to->up_bias);
}

static void bind_routed_experts(rq_binder *binder, rq_mixture *to) {
    const rq_mixture_sizes *m = &binder->a->mixture;
    const size_t hidden = binder->a->hidden;
    const rq_subset all = {0};
    rq_bind_linear(binder, RQ_ROUTER, m->experts, hidden, m->biased, &to->router);
    if (m->sigmoid)
        rq_bind_vector(binder, RQ_CHOICE_BIAS, "", m->experts, &to->choice_bias);
    if (rq_is_whole(binder, RQ_EXPERTS_GATE_UP, RQ_EXPERTS_GATE)) {
        bind_fused_experts(binder, to);
    } else {
        bind_stack(binder, RQ_EXPERTS_GATE, m->width, hidden, all, &to->gate);
        bind_stack(binder, RQ_EXPERTS_UP, m->width, hidden, all, &to->up);
        bind_expert_bias(binder, RQ_EXPERTS_GATE, m->width, all, &to->gate_bias);
        bind_expert_bias(binder, RQ_EXPERTS_UP, m->width, all, &to->up_bias);
    }
    bind_stack(binder, RQ_EXPERTS_DOWN, hidden, m->width, all, &to->down);
    bind_expert_bias(binder, RQ_EXPERTS_DOWN_BIAS, hidden, all, &to->down_bias);
}

static void bind_mixture(rq_binder *binder, rq_mixture *to) {
    const size_t hidden = binder->a->hidden, shared = binder->a->mixture.shared_width;
    bind_input_norm(binder, RQ_FEED_FORWARD_NORM, &to->norm);
    bind_routed_experts(binder, to);
    if (!shared)
        return;
    if (binder->a->mixture.shared_gate)
        rq_bind_matrix(binder, RQ_SHARED_ROUTER, 1, hidden, &to->shared_share.weight);
    rq_bind_matrix(binder, RQ_SHARED_GATE, shared, hidden, &to->shared.gate.weight);
    rq_bind_matrix(binder, RQ_SHARED_UP, shared, hidden, &to->shared.up.weight);
    rq_bind_matrix(binder, RQ_SHARED_DOWN, hidden, shared, &to->shared.down.weight);
}

static void bind_mixture_beside_dense(rq_binder *binder, size_t width, rq_mixture *to) {
    const size_t hidden = binder->a->hidden;
    rq_bind(binder, RQ_ROUTER_NORM, "", (rq_shape){1, {hidden}},
            (rq_slot){.vector = &to->router_norm.weight, .factor = 1 / sqrtf((float)hidden)});
    rq_bind_norm(binder, RQ_EXPERTS_NORM, &to->norm);
    bind_routed_experts(binder, to);
    rq_bind_vector(binder, RQ_EXPERT_SCALES, "", binder->a->mixture.experts, &to->expert_scales);
    rq_bind_norm(binder, RQ_EXPERTS_POST_NORM, &to->routed_norm);
    bind_dense_block(binder, width, RQ_SHARED_POST_NORM, &to->shared);
    rq_bind_norm(binder, RQ_FEED_FORWARD_POST_NORM, &to->post_norm);
}

static void bind_layer_end(rq_binder *binder, rq_layer_end *to) {
    const rq_architecture *a = binder->a;
    to->layer = binder->layer;
    if (a->layer_input) {
        rq_bind_matrix(binder, RQ_LAYER_INPUT_GATE, a->layer_input, a->hidden, &to->gate.weight);
        rq_bind_matrix(binder, RQ_LAYER_INPUT_OUTPUT, a->hidden, a->layer_input,
                       &to->output.weight);
        rq_bind_norm(binder, RQ_LAYER_INPUT_POST_NORM, &to->post_norm);
    }
    rq_bind_vector(binder, RQ_LAYER_SCALE, "", 1, &to->scale);
}

static void bind_second_block(rq_binder *binder, const rq_layer_kind *kind, rq_layer *layer) {
    if (!kind->mixture)
        bind_dense_block(binder, kind->intermediate, RQ_FEED_FORWARD_POST_NORM,
                         &layer->feed_forward);
    else if (binder->a->mixture.beside_dense)
        bind_mixture_beside_dense(binder, kind->intermediate, &layer->mixture);
    else
        bind_mixture(binder, &layer->mixture);
    if (binder->a->layer_scales)
        bind_layer_end(binder, &layer->end);
}

void rq_bind_layers(rq_binder *binder) {
    for (; binder->ok && binder->layer < binder->a->layers; binder->layer++) {
        const rq_layer_kind *kind = &binder->a->kinds[binder->layer];
        rq_layer *layer = &binder->weights->layers[binder->layer];
        layer->first_slot = binder->weights->slot_count;
        if (kind->delta)
            bind_delta(binder, kind, &layer->delta);
        else
            bind_attention(binder, kind, &layer->attention);
        layer->second_slot = binder->weights->slot_count;
        bind_second_block(binder, kind, layer);
        layer->slot_count = binder->weights->slot_count - layer->first_slot;
    }
}
