#include "runtime/weights.h"

#include <stdio.h>

#include "base/parallel.h"
#include "formats/names.h"
#include "formats/view.h"
#include "quant/carry.h"

/* A tensor, and where its loaded form goes. */
struct rq_slot {
    const rq_tensor *tensor;
    const rq_matrix **matrix;
    const float **vector;
};

/* After a failure, binding does nothing more, so that the lists below read straight through. */
struct binder {
    rq_weights *weights;
    const rq_checkpoint *checkpoint;
    rq_arena *arena;
    rq_error *error;
    char prefix[48];
    bool ok;
};

static bool add_slot(struct binder *binder, const char *name, const rq_shape *shape,
                     struct rq_slot slot) {
    rq_weights *weights = binder->weights;
    const rq_tensor *tensor = slot.tensor = rq_checkpoint_find_tied(binder->checkpoint, name);
    if (!tensor)
        return rq_fail(binder->error, "%s: it has no tensor %s", binder->checkpoint->path, name);
    if (!rq_shape_equal(&tensor->shape, shape) || !rq_encoding_is_real(tensor->encoding))
        return rq_fail(binder->error, "%s: %s is %s %s, but the config calls for weights of %s",
                       rq_tensor_path(tensor), name, rq_encoding_label(tensor->encoding).text,
                       rq_shape_label(&tensor->shape).text, rq_shape_label(shape).text);
    weights->slots = rq_arena_grow(binder->arena, weights->slots, weights->slot_count, sizeof slot,
                                   binder->error);
    if (weights->slots)
        weights->slots[weights->slot_count++] = slot;
    return weights->slots;
}

static void bind(struct binder *binder, const char *module, const char *kind, rq_shape shape,
                 struct rq_slot slot) {
    char name[128];
    snprintf(name, sizeof name, "%s%s.%s", binder->prefix, module, kind);
    binder->ok = binder->ok && add_slot(binder, name, &shape, slot);
}

static void bind_norm(struct binder *binder, const char *module, size_t size, const float **norm) {
    bind(binder, module, "weight", (rq_shape){1, {size}}, (struct rq_slot){.vector = norm});
}

static void bind_matrix(struct binder *binder, const char *module, size_t rows, size_t cols,
                        const rq_matrix **matrix) {
    bind(binder, module, "weight", (rq_shape){2, {rows, cols}}, (struct rq_slot){.matrix = matrix});
}

static void bind_linear(struct binder *binder, const char *module, size_t rows, size_t cols,
                        bool biased, rq_linear *linear) {
    bind_matrix(binder, module, rows, cols, &linear->weight);
    if (biased)
        bind(binder, module, "bias", (rq_shape){1, {rows}},
             (struct rq_slot){.vector = &linear->bias});
}

static void bind_attention(struct binder *binder, const rq_architecture *a, rq_attention *to) {
    const size_t queries = a->heads * a->head_dim, keys = a->kv_heads * a->head_dim;
    bind_norm(binder, "input_layernorm", a->hidden, &to->norm);
    bind_linear(binder, "self_attn.q_proj", queries, a->hidden, a->qkv_bias, &to->query);
    bind_linear(binder, "self_attn.k_proj", keys, a->hidden, a->qkv_bias, &to->key);
    bind_linear(binder, "self_attn.v_proj", keys, a->hidden, a->qkv_bias, &to->value);
    bind_linear(binder, "self_attn.o_proj", a->hidden, queries, a->output_bias, &to->output);
    if (a->head_norms) {
        bind_norm(binder, "self_attn.q_norm", a->head_dim, &to->query_norm);
        bind_norm(binder, "self_attn.k_norm", a->head_dim, &to->key_norm);
    }
}

static void bind_feed_forward(struct binder *binder, const rq_architecture *a,
                              rq_feed_forward *to) {
    const bool biased = a->feed_forward_bias;
    bind_norm(binder, "post_attention_layernorm", a->hidden, &to->norm);
    bind_linear(binder, "mlp.gate_proj", a->intermediate, a->hidden, biased, &to->gate);
    bind_linear(binder, "mlp.up_proj", a->intermediate, a->hidden, biased, &to->up);
    bind_linear(binder, "mlp.down_proj", a->hidden, a->intermediate, biased, &to->down);
}

bool rq_weights_bind(rq_weights *weights, const rq_checkpoint *checkpoint, const rq_architecture *a,
                     rq_arena *arena, rq_error *error) {
    *weights = (rq_weights){.layers = rq_arena_alloc(arena, a->layers, sizeof(rq_layer), error)};
    struct binder binder = {weights, checkpoint, arena, error, .ok = weights->layers};
    const bool tied = rq_checkpoint_find_tied(checkpoint, RQ_HEAD_NAME) ==
                      rq_checkpoint_find_tied(checkpoint, RQ_EMBEDDING_NAME);
    bind_matrix(&binder, "model.embed_tokens", a->vocabulary, a->hidden, &weights->embedding);
    if (!tied)
        bind_matrix(&binder, "lm_head", a->vocabulary, a->hidden, &weights->head);
    bind_norm(&binder, "model.norm", a->hidden, &weights->norm);
    for (size_t i = 0; binder.ok && i < a->layers; i++) {
        snprintf(binder.prefix, sizeof binder.prefix, RQ_LAYER_PREFIX "%zu.", i);
        weights->layers[i].attention.layer = i;
        bind_attention(&binder, a, &weights->layers[i].attention);
        bind_feed_forward(&binder, a, &weights->layers[i].feed_forward);
    }
    for (size_t i = !tied; binder.ok && i < weights->slot_count; i++)
        weights->bytes_per_token += rq_tensor_bytes(weights->slots[i].tensor);
    return binder.ok;
}

const rq_matrix *rq_load_matrix(const rq_backend *backend, rq_device *device,
                                const rq_tensor *tensor, rq_error *error) {
    const rq_encoding fitting = rq_fitting_encoding(tensor->encoding);
    const rq_matrix *matrix = NULL;
    /* A view would skip the hashes, and the reference must not depend on an encoder. */
    if (!rq_encoding_is_writable(tensor->encoding) && fitting.codec != &rq_plain && !tensor->xxh3 &&
        backend != &rq_reference_backend) {
        rq_arena arena = {0};
        rq_tensor carried = *tensor;
        if (rq_view_carried(&carried, fitting, &arena, error))
            matrix = backend->load_matrix(device, &carried, error);
        rq_arena_free(&arena);
    }
    return matrix ? matrix : backend->load_matrix(device, tensor, error);
}

struct loading {
    const struct rq_slot *slots;
    const rq_backend *backend;
    rq_device *device;
    rq_progress progress;
};

static bool load_slot(void *context, size_t index, rq_error *error) {
    struct loading *loading = context;
    const struct rq_slot *slot = &loading->slots[index];
    const void *loaded;
    if (slot->matrix)
        loaded = *slot->matrix =
            rq_load_matrix(loading->backend, loading->device, slot->tensor, error);
    else
        loaded = *slot->vector =
            loading->backend->load_vector(loading->device, slot->tensor, error);
    rq_progress_add(&loading->progress, rq_tensor_bytes(slot->tensor));
    return loaded;
}

bool rq_weights_load(rq_weights *weights, const rq_backend *backend, rq_device *device,
                     const rq_observer *observer, rq_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < weights->slot_count; i++)
        total += rq_tensor_bytes(weights->slots[i].tensor);
    if (backend->has_room && !backend->has_room(device, total, error))
        return false;
    const double start = rq_now();
    struct loading loading = {weights->slots, backend, device,
                              rq_progress_begin(observer, "loading", total)};
    if (!rq_parallel_for(weights->slot_count, load_slot, &loading, error))
        return false;
    weights->loaded_bytes = total;
    weights->load_seconds = rq_now() - start;
    if (!weights->head)
        weights->head = weights->embedding;
    return true;
}
