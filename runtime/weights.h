/* A checkpoint's tensors, under the parts that they play in the forward pass. */
#pragma once

#include "formats/checkpoint.h"
#include "runtime/backend.h"

/* The architecture's kinds say which two of these a layer has. */
typedef struct rq_layer {
    rq_attention attention;
    rq_delta delta;
    rq_feed_forward feed_forward;
    rq_mixture mixture;
    size_t first_slot, slot_count;
} rq_layer;

/* A tensor, and the one place where its loaded form goes. */
typedef struct rq_slot {
    const rq_tensor *tensor;
    rq_module module;       /* its job here: a tied table is stored as one and serves as both */
    size_t first_row, rows; /* of a tensor that fuses several projections; 0 rows take them all */
    const rq_matrix **matrix;
    const rq_stack **stack;
    const float **vector;
    enum { RQ_AS_STORED, RQ_PLUS_ONE, RQ_TRANSPOSED } form; /* of a vector */
    size_t resident;                                        /* of a stack: see load_stack */
    bool on_host;                                           /* by a GPU's placement */
} rq_slot;

static inline size_t rq_slot_rows(const rq_slot *slot) {
    return slot->rows ? slot->rows : rq_tensor_rows(slot->tensor);
}

/* As stored. */
uint64_t rq_slot_bytes(const rq_slot *slot);

typedef struct rq_weights {
    rq_embedding embedding;
    const rq_matrix *head;
    rq_norm norm;
    rq_layer *layers;
    const rq_tensor *embedding_tensor, *head_tensor; /* the same where they are tied */
    rq_slot *slots;                                  /* those outside the layers come first */
    size_t slot_count;
    const int32_t *candidates; /* the token of each row of a partial head, or NULL */
} rq_weights;

/* Finds each tensor and checks its shape, reading none. Routed experts come from `experts`.
 * `weights` must not move afterwards. */
bool rq_weights_bind(rq_weights *weights, const rq_checkpoint *checkpoint,
                     const rq_checkpoint *experts, rq_architecture *architecture, rq_arena *arena,
                     rq_error *error);

/* Only checks. A head need not be there unless it is `needed`, nor a speech model's experts. */
bool rq_weights_check(const rq_checkpoint *checkpoint, rq_architecture *architecture,
                      bool head_needed, rq_error *error);

/* drama-rs can leave a speech model's routed experts in the checkpoint that it came from. */
bool rq_is_dense_only(const rq_checkpoint *checkpoint);

/* What decoding a token reads, as stored. */
uint64_t rq_bytes_per_token(const rq_weights *weights, const rq_architecture *architecture);
