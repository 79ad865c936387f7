/* Drama 3's audio tower: a second, small transformer that completes each frame of speech from the
 * language model's output. Here are its sizes and its weights, under drama-rs's names. */
#pragma once

#include "model/config.h"
#include "runtime/model.h"

enum { RQ_MAX_CODEBOOKS = 32 };

/* Gains are for the norms between the blocks, and lie in host memory. */
typedef struct rq_tower_layer {
    const rq_matrix *codes; /* an embedding table */
    const float *code_gains, *hidden_gains, *final_gains;
    const rq_matrix *join; /* takes a code's embedding and then the hidden state */
    rq_attention attention;
    const rq_tensor *stored_attention; /* queries, gates, keys and values */
    rq_tensor queries;                 /* a view of the first two */
    rq_feed_forward feed_forward;
    const rq_matrix *head; /* NULL in a shared layer */
} rq_tower_layer;

typedef struct rq_tower {
    rq_arena arena;
    rq_model *backbone;
    rq_architecture architecture;
    rq_head_tokens tokens;
    size_t codebooks, codebook_size;
    size_t shared_layers;   /* they come first, and lead to no code */
    size_t heard_codebooks; /* after the first, this many are added to the backbone's input */

    const float *backbone_gains;    /* of its final norm */
    const rq_matrix *all_codebooks; /* their embedding tables, end to end */
    rq_tower_layer *layers;
    rq_slot *slots;
    size_t slot_count;
    const rq_backend *backend;
    rq_device *device;
    rq_cache *cache;
} rq_tower;

bool rq_has_tower(const rq_checkpoint *checkpoint);

/* Checks that the backbone's checkpoint has a tower that can run, and reads only its norms. The
 * backbone outlives the tower, which must not move. Close it even after a failure. */
bool rq_tower_open(rq_tower *tower, rq_model *backbone, rq_error *error);
/* Loads the tower, and then the backbone into what is left of its budget. */
bool rq_tower_load(rq_tower *tower, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error);
/* Takes one that is zeroed. */
void rq_tower_close(rq_tower *tower);

static inline bool rq_is_semantic(const rq_tower *tower, int32_t token) {
    return (uint32_t)token - tower->tokens.first_semantic < tower->codebook_size;
}
