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
    rq_layer_end end;
    size_t first_slot, second_slot, slot_count; /* the second is that of its second block */
} rq_layer;

/* Some rows of each of a tensor's matrices, or some elements of each row of a vector's tensor. */
typedef struct rq_subset {
    size_t count, first;   /* a count of 0 takes them all */
    const uint32_t *order; /* NULL where they are consecutive */
} rq_subset;

/* A tensor, and the one place where its loaded form goes. */
typedef struct rq_slot {
    const rq_tensor *tensor;
    rq_module module; /* its job here: a tied table is stored as one and serves as both */
    rq_subset part;   /* of a tensor that fuses several projections */
    bool repeats;     /* the tensor is an earlier slot's too */
    const rq_matrix **matrix;
    const rq_stack **stack;
    const float **vector;
    /* 0, or the rows in each of the blocks that are transposed where they lie. A matrix is then
     * loaded as f32. */
    size_t turned_rows;
    bool by_heads; /* each head's rows take their own inputs, so a trellis is loaded as f32 */
    float addend, factor; /* a vector becomes (x + addend) * factor, unless the factor is 0 */
    size_t resident;      /* of a stack: see load_stack */
    bool on_host;         /* by a GPU's placement */
} rq_slot;

/* Of what is loaded. The encoding is the one that a back end is given. */
rq_shape rq_slot_shape(const rq_slot *slot);
rq_encoding rq_slot_encoding(const rq_slot *slot);

static inline size_t rq_slot_rows(const rq_slot *slot) {
    return slot->part.count ? slot->part.count : rq_tensor_rows(slot->tensor);
}

/* Makes a copy of a matrix's or a stack's tensor into the view of the slot's part. */
bool rq_slot_view(const rq_slot *slot, rq_tensor *tensor, rq_arena *arena, rq_error *error);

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
