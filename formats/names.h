/* What a tensor's name says about it. */
#pragma once

#include "formats/checkpoint.h"

#define RQ_LAYER_PREFIX "model.layers."
#define RQ_EMBEDDING_NAME "model.embed_tokens.weight"
#define RQ_HEAD_NAME "lm_head.weight"
#define RQ_PARTIAL_HEAD_NAME "lm_head_cand.weight" /* see rq_config_head_tokens */
#define RQ_ROPE_DIVISORS_NAME "rope_freqs.weight"  /* Llama 3's rope scaling, as a GGUF has it */
#define RQ_SPARSE_MOE_BLOCK ".block_sparse_moe."
#define RQ_EXPERTS ".mlp.experts."

/* Gives the language model the prefix "model.", whatever a multimodal wrapper calls it. */
const char *rq_logical_name(rq_arena *arena, const char *stored, rq_error *error);

/* The reverse. Inside is "model.language_model.", and outside is "language_model.model.". */
typedef enum rq_nesting { RQ_NOT_NESTED, RQ_NESTED_INSIDE, RQ_NESTED_OUTSIDE } rq_nesting;
const char *rq_stored_name(rq_arena *arena, const char *logical, rq_nesting nesting,
                           rq_error *error);

/* By its family, or else by the look of its name. */
rq_role rq_role_of(const rq_tensor *tensor);

static inline bool rq_is_expert_stack(const rq_tensor *tensor) {
    return tensor->shape.rank == 3 && rq_role_of(tensor) == RQ_EXPERT;
}

/* One of the three stacks that readers make of a layer's routed experts, which is what runs. */
bool rq_is_routed_stack(const rq_tensor *tensor);

/* A quantized source's scale for activations or the cache. Running ignores it, and exports leave
 * it out. */
bool rq_is_activation_scale(const rq_checkpoint *source, const rq_tensor *tensor);

/* Masks and clamps may hold infinities; weights may not. */
bool rq_may_be_infinite(const rq_tensor *tensor);

/* The number after "model.layers." or, with `any_prefix`, the name's first number that stands
 * between dots. -1 if there is none. */
long rq_layer_of(const char *name, bool any_prefix);
