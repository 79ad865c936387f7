#include "runtime/weights.h"

#include "formats/names.h"
#include "model/config.h"
#include "model/family.h"
#include "runtime/binder.h"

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

static void bind_embedding(rq_binder *binder) {
    const rq_architecture *a = binder->a;
    rq_weights *weights = binder->weights;
    weights->embedding_tensor = find_table(binder->checkpoint, RQ_TOKEN_TABLE, RQ_HEAD);
    rq_bind(binder, RQ_TOKEN_TABLE, ".weight", (rq_shape){2, {a->vocabulary, a->hidden}},
            (rq_slot){weights->embedding_tensor, .matrix = &weights->embedding.tokens});
    if (a->learned_positions)
        rq_bind_matrix(binder, RQ_POSITION_TABLE, a->learned_positions, a->hidden,
                       &weights->embedding.positions);
    if (!a->layer_input)
        return;
    const size_t inputs = a->layers * a->layer_input;
    rq_embedding *to = &weights->embedding;
    rq_bind_matrix(binder, RQ_LAYER_INPUT_TABLE, a->vocabulary, inputs, &to->layer_table);
    rq_bind_matrix(binder, RQ_LAYER_INPUT_PROJECTION, inputs, a->hidden, &to->layer_projection);
    rq_bind_gains(binder, RQ_LAYER_INPUT_NORM, a->layer_input, &to->layer_norm);
}

/* The logits' scale goes into its weights. */
static void bind_final_norm(rq_binder *binder) {
    rq_weights *weights = binder->weights;
    rq_bind_norm(binder, RQ_FINAL_NORM, &weights->norm);
    for (size_t i = 0; i < weights->slot_count; i++)
        weights->slots[i].factor = binder->a->logit_scale;
}

static bool find_head(const rq_binder *binder, rq_architecture *a, bool needed) {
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

static bool bind_model(rq_binder binder, rq_architecture *a, bool head_needed) {
    rq_weights *weights = binder.weights;
    *weights = (rq_weights){
        .layers = rq_arena_alloc(binder.arena, a->layers, sizeof(rq_layer), binder.error)};
    binder.ok = weights->layers;
    bind_final_norm(&binder);
    bind_embedding(&binder);
    binder.ok = binder.ok && find_head(&binder, a, head_needed);
    if (weights->head_tensor && weights->head_tensor != weights->embedding_tensor)
        rq_bind(&binder, RQ_HEAD, ".weight", (rq_shape){2, {a->candidates, a->hidden}},
                (rq_slot){weights->head_tensor, .matrix = &weights->head});
    rq_bind_layers(&binder);
    return binder.ok;
}

bool rq_weights_bind(rq_weights *weights, const rq_checkpoint *checkpoint,
                     const rq_checkpoint *experts, rq_architecture *a, rq_arena *arena,
                     rq_error *error) {
    return bind_model((rq_binder){weights, checkpoint, experts, a, arena, .error = error}, a, true);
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
        (rq_binder){&weights, checkpoint, experts, a, &arena, .error = error}, a, head_needed);
    rq_arena_free(&arena);
    return ok;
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
