#include "runtime/weights.h"

#include "formats/names.h"
#include "model/config.h"
#include "model/family.h"

/* After a failure, binding does nothing more, so that the lists below read straight through. */
struct binder {
    rq_weights *weights;
    const rq_checkpoint *checkpoint, *experts; /* without the second, no stack is bound */
    const rq_architecture *a;
    rq_arena *arena;
    rq_error *error;
    size_t layer;
    bool ok;
};

static bool add_slot(struct binder *binder, const rq_shape *shape, rq_slot slot) {
    rq_weights *weights = binder->weights;
    const rq_tensor *tensor = slot.tensor;
    if (!rq_shape_equal(&tensor->shape, shape) || !rq_encoding_is_real(tensor->encoding))
        return rq_fail(binder->error, "%s: %s is %s %s, but the config calls for weights of %s",
                       rq_tensor_path(tensor), tensor->name, rq_tensor_label(tensor).text,
                       rq_shape_label(&tensor->shape).text, rq_shape_label(shape).text);
    weights->slots = rq_arena_grow(binder->arena, weights->slots, weights->slot_count, sizeof slot,
                                   binder->error);
    if (weights->slots)
        weights->slots[weights->slot_count++] = slot;
    return weights->slots;
}

/* Finds the slot's tensor, unless it has one. */
static void bind(struct binder *binder, rq_module module, const char *suffix, rq_shape shape,
                 rq_slot slot) {
    if (!binder->ok)
        return;
    const rq_checkpoint *checkpoint = slot.stack ? binder->experts : binder->checkpoint;
    const rq_address address = {module, binder->layer, suffix};
    slot.module = module;
    if (!slot.tensor)
        slot.tensor = rq_checkpoint_find_at(checkpoint, address);
    binder->ok = slot.tensor ? add_slot(binder, &shape, slot)
                             : rq_fail(binder->error, "%s: it has no tensor %s", checkpoint->path,
                                       rq_name_at(binder->a->family->naming, address).text);
}

static void bind_vector(struct binder *binder, rq_module module, const char *suffix, size_t size,
                        const float **vector) {
    bind(binder, module, suffix, (rq_shape){1, {size}}, (rq_slot){.vector = vector});
}

static void bind_gains(struct binder *binder, rq_module module, size_t size, const float **gains) {
    bind(binder, module, ".weight", (rq_shape){1, {size}},
         (rq_slot){.vector = gains, .form = binder->a->centred_norms ? RQ_PLUS_ONE : RQ_AS_STORED});
}

static void bind_norm(struct binder *binder, rq_module module, rq_norm *norm) {
    bind_gains(binder, module, binder->a->hidden, &norm->weight);
    if (binder->a->norm_type == RQ_LAYER_NORM)
        bind_vector(binder, module, ".bias", binder->a->hidden, &norm->bias);
}

static void bind_matrix(struct binder *binder, rq_module module, size_t rows, size_t cols,
                        const rq_matrix **matrix) {
    bind(binder, module, ".weight", (rq_shape){2, {rows, cols}}, (rq_slot){.matrix = matrix});
}

static void bind_linear(struct binder *binder, rq_module module, size_t rows, size_t cols,
                        bool biased, rq_linear *linear) {
    bind_matrix(binder, module, rows, cols, &linear->weight);
    if (biased)
        bind_vector(binder, module, ".bias", rows, &linear->bias);
}

static void bind_stack(struct binder *binder, rq_module module, size_t rows, size_t cols,
                       const rq_stack **stack) {
    const size_t experts = binder->a->mixture.experts;
    if (binder->experts)
        bind(binder, module, ".weight", (rq_shape){3, {experts, rows, cols}},
             (rq_slot){.stack = stack, .resident = experts});
}

static void bind_query_key_value(struct binder *binder, rq_attention *to) {
    const rq_architecture *a = binder->a;
    const size_t queries = a->heads * rq_query_stride(a), keys = a->kv_heads * a->head_dim;
    if (!rq_names_of(a->family->naming, RQ_QUERY_KEY_VALUE)) {
        bind_linear(binder, RQ_QUERY, queries, a->hidden, a->qkv_bias, &to->query);
        bind_linear(binder, RQ_KEY, keys, a->hidden, a->qkv_bias, &to->key);
        bind_linear(binder, RQ_VALUE, keys, a->hidden, a->qkv_bias, &to->value);
        return;
    }
    rq_linear *const linears[] = {&to->query, &to->key, &to->value};
    const size_t starts[] = {0, queries, queries + keys, queries + 2 * keys};
    for (size_t i = 0; i < RQ_COUNT(linears); i++) {
        const size_t first = starts[i], rows = starts[i + 1] - first;
        bind(binder, RQ_QUERY_KEY_VALUE, ".weight", (rq_shape){2, {starts[3], a->hidden}},
             (rq_slot){.first_row = first, .rows = rows, .matrix = &linears[i]->weight});
        if (a->qkv_bias)
            bind(binder, RQ_QUERY_KEY_VALUE, ".bias", (rq_shape){1, {starts[3]}},
                 (rq_slot){.first_row = first, .rows = rows, .vector = &linears[i]->bias});
    }
}

static void bind_attention(struct binder *binder, rq_attention *to) {
    const rq_architecture *a = binder->a;
    bind_norm(binder, RQ_ATTENTION_NORM, &to->norm);
    bind_query_key_value(binder, to);
    bind_linear(binder, RQ_ATTENTION_OUTPUT, a->hidden, a->heads * a->head_dim, a->output_bias,
                &to->output);
    if (a->head_norms) {
        bind_gains(binder, RQ_QUERY_NORM, a->head_dim, &to->query_norm);
        bind_gains(binder, RQ_KEY_NORM, a->head_dim, &to->key_norm);
    }
    if (a->post_norms)
        bind_norm(binder, RQ_ATTENTION_POST_NORM, &to->post_norm);
}

static void bind_delta(struct binder *binder, rq_delta *to) {
    const rq_delta_sizes *d = &binder->a->delta;
    const size_t hidden = binder->a->hidden, values = d->value_heads * d->value_dim;
    bind_norm(binder, RQ_ATTENTION_NORM, &to->norm);
    bind_matrix(binder, RQ_DELTA_QKV, d->channels, hidden, &to->qkv.weight);
    bind_matrix(binder, RQ_DELTA_Z, values, hidden, &to->z.weight);
    bind_matrix(binder, RQ_DELTA_A, d->value_heads, hidden, &to->a.weight);
    bind_matrix(binder, RQ_DELTA_B, d->value_heads, hidden, &to->b.weight);
    bind_matrix(binder, RQ_DELTA_OUTPUT, hidden, values, &to->output.weight);
    bind(binder, RQ_DELTA_CONVOLUTION, ".weight", (rq_shape){3, {d->channels, 1, d->taps}},
         (rq_slot){.vector = &to->taps, .form = RQ_TRANSPOSED});
    bind_vector(binder, RQ_DELTA_LOG_RATE, "", d->value_heads, &to->log_rate);
    bind_vector(binder, RQ_DELTA_STEP_BIAS, "", d->value_heads, &to->step_bias);
    bind_vector(binder, RQ_DELTA_NORM, ".weight", d->value_dim, &to->head_norm);
}

static void bind_feed_forward(struct binder *binder, rq_feed_forward *to) {
    const rq_architecture *a = binder->a;
    const bool biased = a->feed_forward_bias;
    bind_norm(binder, RQ_FEED_FORWARD_NORM, &to->norm);
    if (a->gated_feed_forward)
        bind_linear(binder, RQ_GATE, a->intermediate, a->hidden, biased, &to->gate);
    bind_linear(binder, RQ_UP, a->intermediate, a->hidden, biased, &to->up);
    bind_linear(binder, RQ_DOWN, a->hidden, a->intermediate, biased, &to->down);
    if (a->post_norms)
        bind_norm(binder, RQ_FEED_FORWARD_POST_NORM, &to->post_norm);
}

static void bind_mixture(struct binder *binder, rq_mixture *to) {
    const rq_mixture_sizes *m = &binder->a->mixture;
    const size_t hidden = binder->a->hidden, shared = m->shared_width;
    bind_norm(binder, RQ_FEED_FORWARD_NORM, &to->norm);
    bind_matrix(binder, RQ_ROUTER, m->experts, hidden, &to->router.weight);
    bind_stack(binder, RQ_EXPERTS_GATE, m->width, hidden, &to->gate);
    bind_stack(binder, RQ_EXPERTS_UP, m->width, hidden, &to->up);
    bind_stack(binder, RQ_EXPERTS_DOWN, hidden, m->width, &to->down);
    if (!shared)
        return;
    bind_matrix(binder, RQ_SHARED_ROUTER, 1, hidden, &to->shared_share.weight);
    bind_matrix(binder, RQ_SHARED_GATE, shared, hidden, &to->shared.gate.weight);
    bind_matrix(binder, RQ_SHARED_UP, shared, hidden, &to->shared.up.weight);
    bind_matrix(binder, RQ_SHARED_DOWN, hidden, shared, &to->shared.down.weight);
}

static void bind_layers(struct binder *binder) {
    size_t attentions = 0, deltas = 0;
    for (; binder->ok && binder->layer < binder->a->layers; binder->layer++) {
        const rq_layer_kind kind = binder->a->kinds[binder->layer];
        rq_layer *layer = &binder->weights->layers[binder->layer];
        layer->first_slot = binder->weights->slot_count;
        if (kind.delta) {
            layer->delta.layer = deltas++;
            bind_delta(binder, &layer->delta);
        } else {
            layer->attention = (rq_attention){attentions++, kind.rope, .window = kind.window};
            bind_attention(binder, &layer->attention);
        }
        if (kind.mixture)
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

/* Where the two are tied, either may be the one that is stored. */
static const rq_tensor *find_table(const rq_checkpoint *checkpoint, rq_module module,
                                   rq_module twin) {
    const rq_tensor *tensor = rq_checkpoint_find_weight(checkpoint, module);
    const bool tied = rq_config_ties_embeddings(checkpoint->config);
    return !tensor && tied ? rq_checkpoint_find_weight(checkpoint, twin) : tensor;
}

static void bind_embedding(struct binder *binder) {
    const rq_architecture *a = binder->a;
    rq_weights *weights = binder->weights;
    weights->embedding_tensor = find_table(binder->checkpoint, RQ_TOKEN_TABLE, RQ_HEAD);
    bind(binder, RQ_TOKEN_TABLE, ".weight", (rq_shape){2, {a->vocabulary, a->hidden}},
         (rq_slot){weights->embedding_tensor, .matrix = &weights->embedding.tokens});
    if (a->learned_positions)
        bind_matrix(binder, RQ_POSITION_TABLE, a->learned_positions, a->hidden,
                    &weights->embedding.positions);
}

static bool find_head(const struct binder *binder, rq_architecture *a, bool needed) {
    const rq_checkpoint *checkpoint = binder->checkpoint;
    rq_weights *weights = binder->weights;
    weights->head_tensor = rq_checkpoint_find_logical(checkpoint, RQ_PARTIAL_HEAD_NAME);
    if (weights->head_tensor)
        return list_candidates(weights, checkpoint->config, a, binder->arena, binder->error) ||
               rq_fail_in(binder->error, "%s", checkpoint->path);
    weights->head_tensor = find_table(checkpoint, RQ_HEAD, RQ_TOKEN_TABLE);
    return weights->head_tensor || !needed ||
           rq_fail(binder->error,
                   "%s: it has no tensor " RQ_HEAD_NAME ", and its config does not set "
                   "tie_word_embeddings",
                   checkpoint->path);
}

static bool bind_model(struct binder binder, rq_architecture *a, bool head_needed) {
    rq_weights *weights = binder.weights;
    *weights = (rq_weights){
        .layers = rq_arena_alloc(binder.arena, a->layers, sizeof(rq_layer), binder.error)};
    binder.ok = weights->layers;
    bind_norm(&binder, RQ_FINAL_NORM, &weights->norm);
    bind_embedding(&binder);
    binder.ok = binder.ok && find_head(&binder, a, head_needed);
    if (weights->head_tensor && weights->head_tensor != weights->embedding_tensor)
        bind(&binder, RQ_HEAD, ".weight", (rq_shape){2, {a->candidates, a->hidden}},
             (rq_slot){weights->head_tensor, .matrix = &weights->head});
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
        else if (rq_role_of(slot->tensor) != RQ_EMBEDDING || slot->tensor == weights->head_tensor)
            total += bytes;
    }
    return total;
}
