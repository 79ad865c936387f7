#include "runtime/weights.h"

#include <stdio.h>

#include "formats/names.h"
#include "model/config.h"

/* After a failure, binding does nothing more, so that the lists below read straight through. */
struct binder {
    rq_weights *weights;
    const rq_checkpoint *checkpoint, *experts; /* without the second, no stack is bound */
    const rq_architecture *a;
    rq_arena *arena;
    rq_error *error;
    char prefix[48];
    bool ok;
};

static bool add_slot(struct binder *binder, const char *name, const rq_shape *shape, rq_slot slot) {
    rq_weights *weights = binder->weights;
    const rq_checkpoint *checkpoint = slot.stack ? binder->experts : binder->checkpoint;
    const rq_tensor *tensor = slot.tensor = rq_checkpoint_find_tied(checkpoint, name);
    if (!tensor)
        return rq_fail(binder->error, "%s: it has no tensor %s", checkpoint->path, name);
    if (!rq_shape_equal(&tensor->shape, shape) || !rq_encoding_is_real(tensor->encoding))
        return rq_fail(binder->error, "%s: %s is %s %s, but the config calls for weights of %s",
                       rq_tensor_path(tensor), name, rq_tensor_label(tensor).text,
                       rq_shape_label(&tensor->shape).text, rq_shape_label(shape).text);
    weights->slots = rq_arena_grow(binder->arena, weights->slots, weights->slot_count, sizeof slot,
                                   binder->error);
    if (weights->slots)
        weights->slots[weights->slot_count++] = slot;
    return weights->slots;
}

static void bind(struct binder *binder, const char *module, const char *kind, rq_shape shape,
                 rq_slot slot) {
    char name[128];
    snprintf(name, sizeof name, "%s%s.%s", binder->prefix, module, kind);
    binder->ok = binder->ok && add_slot(binder, name, &shape, slot);
}

static void bind_vector(struct binder *binder, const char *module, const char *kind, size_t size,
                        const float **vector) {
    bind(binder, module, kind, (rq_shape){1, {size}}, (rq_slot){.vector = vector});
}

static void bind_norm(struct binder *binder, const char *module, size_t size, const float **norm) {
    bind(binder, module, "weight", (rq_shape){1, {size}},
         (rq_slot){.vector = norm, .form = binder->a->centred_norms ? RQ_PLUS_ONE : RQ_AS_STORED});
}

static void bind_matrix(struct binder *binder, const char *module, size_t rows, size_t cols,
                        const rq_matrix **matrix) {
    bind(binder, module, "weight", (rq_shape){2, {rows, cols}}, (rq_slot){.matrix = matrix});
}

static void bind_linear(struct binder *binder, const char *module, size_t rows, size_t cols,
                        bool biased, rq_linear *linear) {
    bind_matrix(binder, module, rows, cols, &linear->weight);
    if (biased)
        bind_vector(binder, module, "bias", rows, &linear->bias);
}

static void bind_stack(struct binder *binder, const char *module, size_t rows, size_t cols,
                       const rq_stack **stack) {
    const size_t experts = binder->a->mixture.experts;
    if (binder->experts)
        bind(binder, module, "weight", (rq_shape){3, {experts, rows, cols}},
             (rq_slot){.stack = stack, .resident = experts});
}

static void bind_attention(struct binder *binder, rq_attention *to) {
    const rq_architecture *a = binder->a;
    const size_t queries = a->heads * rq_query_stride(a), keys = a->kv_heads * a->head_dim;
    bind_norm(binder, "input_layernorm", a->hidden, &to->norm.weight);
    bind_linear(binder, "self_attn.q_proj", queries, a->hidden, a->qkv_bias, &to->query);
    bind_linear(binder, "self_attn.k_proj", keys, a->hidden, a->qkv_bias, &to->key);
    bind_linear(binder, "self_attn.v_proj", keys, a->hidden, a->qkv_bias, &to->value);
    bind_linear(binder, "self_attn.o_proj", a->hidden, a->heads * a->head_dim, a->output_bias,
                &to->output);
    if (a->head_norms) {
        bind_norm(binder, "self_attn.q_norm", a->head_dim, &to->query_norm);
        bind_norm(binder, "self_attn.k_norm", a->head_dim, &to->key_norm);
    }
}

static void bind_delta(struct binder *binder, rq_delta *to) {
    const rq_delta_sizes *d = &binder->a->delta;
    const size_t hidden = binder->a->hidden, values = d->value_heads * d->value_dim;
    bind_norm(binder, "input_layernorm", hidden, &to->norm.weight);
    bind_matrix(binder, "linear_attn.in_proj_qkv", d->channels, hidden, &to->qkv.weight);
    bind_matrix(binder, "linear_attn.in_proj_z", values, hidden, &to->z.weight);
    bind_matrix(binder, "linear_attn.in_proj_a", d->value_heads, hidden, &to->a.weight);
    bind_matrix(binder, "linear_attn.in_proj_b", d->value_heads, hidden, &to->b.weight);
    bind_matrix(binder, "linear_attn.out_proj", hidden, values, &to->output.weight);
    bind(binder, "linear_attn.conv1d", "weight", (rq_shape){3, {d->channels, 1, d->taps}},
         (rq_slot){.vector = &to->taps, .form = RQ_TRANSPOSED});
    bind_vector(binder, "linear_attn", "A_log", d->value_heads, &to->log_rate);
    bind_vector(binder, "linear_attn", "dt_bias", d->value_heads, &to->step_bias);
    bind_vector(binder, "linear_attn.norm", "weight", d->value_dim, &to->head_norm);
}

static void bind_feed_forward(struct binder *binder, rq_feed_forward *to) {
    const rq_architecture *a = binder->a;
    const bool biased = a->feed_forward_bias;
    bind_norm(binder, "post_attention_layernorm", a->hidden, &to->norm.weight);
    bind_linear(binder, "mlp.gate_proj", a->intermediate, a->hidden, biased, &to->gate);
    bind_linear(binder, "mlp.up_proj", a->intermediate, a->hidden, biased, &to->up);
    bind_linear(binder, "mlp.down_proj", a->hidden, a->intermediate, biased, &to->down);
}

static void bind_mixture(struct binder *binder, rq_mixture *to) {
    const rq_mixture_sizes *m = &binder->a->mixture;
    const size_t hidden = binder->a->hidden, shared = m->shared_width;
    bind_norm(binder, "post_attention_layernorm", hidden, &to->norm.weight);
    bind_matrix(binder, "mlp.gate", m->experts, hidden, &to->router.weight);
    bind_stack(binder, "mlp.experts.gate_proj", m->width, hidden, &to->gate);
    bind_stack(binder, "mlp.experts.up_proj", m->width, hidden, &to->up);
    bind_stack(binder, "mlp.experts.down_proj", hidden, m->width, &to->down);
    if (!shared)
        return;
    bind_matrix(binder, "mlp.shared_expert_gate", 1, hidden, &to->shared_share.weight);
    bind_matrix(binder, "mlp.shared_expert.gate_proj", shared, hidden, &to->shared.gate.weight);
    bind_matrix(binder, "mlp.shared_expert.up_proj", shared, hidden, &to->shared.up.weight);
    bind_matrix(binder, "mlp.shared_expert.down_proj", hidden, shared, &to->shared.down.weight);
}

static void bind_layers(struct binder *binder) {
    size_t attentions = 0, deltas = 0;
    for (size_t i = 0; binder->ok && i < binder->a->layers; i++) {
        rq_layer *layer = &binder->weights->layers[i];
        snprintf(binder->prefix, sizeof binder->prefix, RQ_LAYER_PREFIX "%zu.", i);
        layer->first_slot = binder->weights->slot_count;
        if (binder->a->kinds[i].delta) {
            layer->delta.layer = deltas++;
            bind_delta(binder, &layer->delta);
        } else {
            layer->attention.layer = attentions++;
            layer->attention.rope = binder->a->kinds[i].rope;
            layer->attention.window = binder->a->kinds[i].window;
            bind_attention(binder, &layer->attention);
        }
        if (binder->a->kinds[i].mixture)
            bind_mixture(binder, &layer->mixture);
        else
            bind_feed_forward(binder, &layer->feed_forward);
        layer->slot_count = binder->weights->slot_count - layer->first_slot;
    }
}

/* A speech model's head has only the end of text, and then a run of semantic tokens. */
static bool list_candidates(rq_weights *weights, const cJSON *config, rq_architecture *a,
                            rq_arena *arena, rq_error *error) {
    rq_head_tokens head;
    if (!rq_config_head_tokens(config, &head, error))
        return rq_fail_in(error, RQ_PARTIAL_HEAD_NAME);
    a->candidates = head.count;
    int32_t *tokens = rq_arena_alloc(arena, a->candidates, sizeof *tokens, error);
    for (size_t i = 0; tokens && i < a->candidates; i++)
        tokens[i] = (int32_t)rq_head_token(&head, i);
    return (weights->candidates = tokens);
}

static bool bind_model(struct binder binder, rq_architecture *a, bool head_needed) {
    const rq_checkpoint *checkpoint = binder.checkpoint;
    rq_weights *weights = binder.weights;
    *weights = (rq_weights){
        .layers = rq_arena_alloc(binder.arena, a->layers, sizeof(rq_layer), binder.error),
        .embedding_tensor = rq_checkpoint_find_tied(checkpoint, RQ_EMBEDDING_NAME),
        .head_tensor = rq_checkpoint_find_logical(checkpoint, RQ_PARTIAL_HEAD_NAME),
    };
    binder.ok = weights->layers;
    bind_norm(&binder, "model.norm", a->hidden, &weights->norm.weight);
    bind_matrix(&binder, "model.embed_tokens", a->vocabulary, a->hidden,
                &weights->embedding.tokens);
    if (!weights->head_tensor)
        weights->head_tensor = rq_checkpoint_find_tied(checkpoint, RQ_HEAD_NAME);
    else if (binder.ok &&
             !list_candidates(weights, checkpoint->config, a, binder.arena, binder.error))
        return rq_fail_in(binder.error, "%s", checkpoint->path);
    if (binder.ok && !weights->head_tensor && head_needed)
        return rq_fail(binder.error,
                       "%s: it has no tensor " RQ_HEAD_NAME ", and its config does not set "
                       "tie_word_embeddings",
                       checkpoint->path);
    if (weights->head_tensor && weights->head_tensor != weights->embedding_tensor)
        bind_matrix(&binder, weights->candidates ? "lm_head_cand" : "lm_head", a->candidates,
                    a->hidden, &weights->head);
    bind_layers(&binder);
    return binder.ok;
}

bool rq_weights_bind(rq_weights *weights, const rq_checkpoint *checkpoint,
                     const rq_checkpoint *experts, rq_architecture *a, rq_arena *arena,
                     rq_error *error) {
    return bind_model((struct binder){weights, checkpoint, experts, a, arena, .error = error}, a,
                      true);
}

bool rq_is_dense_only(const rq_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (rq_is_routed_stack(&checkpoint->tensors[i]))
            return false;
    return rq_checkpoint_find_logical(checkpoint, RQ_PARTIAL_HEAD_NAME);
}

bool rq_weights_check(const rq_checkpoint *checkpoint, rq_architecture *a, bool head_needed,
                      rq_error *error) {
    const rq_checkpoint *experts = rq_is_dense_only(checkpoint) ? NULL : checkpoint;
    rq_weights weights;
    rq_arena arena = {0};
    const bool ok = bind_model(
        (struct binder){&weights, checkpoint, experts, a, &arena, .error = error}, a, head_needed);
    rq_arena_free(&arena);
    return ok;
}

uint64_t rq_slot_bytes(const rq_slot *slot) {
    const uint64_t bytes = rq_tensor_bytes(slot->tensor);
    return slot->rows ? rq_share(bytes, slot->rows, slot->tensor->shape.dims[0]) : bytes;
}

uint64_t rq_bytes_per_token(const rq_weights *weights, const rq_architecture *a) {
    uint64_t total = 0;
    for (const rq_slot *slot = weights->slots; slot < weights->slots + weights->slot_count;
         slot++) {
        const uint64_t bytes = rq_slot_bytes(slot);
        if (slot->stack)
            total += rq_share(bytes, a->mixture.routes, a->mixture.experts);
        else if (slot->tensor != weights->embedding_tensor || slot->tensor == weights->head_tensor)
            total += bytes;
    }
    return total;
}
