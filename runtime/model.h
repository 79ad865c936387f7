/* A model on a device, and its forward pass. */
#pragma once

#include "runtime/placement.h"

typedef struct rq_model {
    rq_arena arena;
    const rq_checkpoint *checkpoint;
    rq_architecture architecture;
    rq_weights weights;
    size_t context;
    uint64_t memory;        /* the CPU back end's budget; 0 takes what is available */
    uint64_t vram;          /* the same for a GPU */
    rq_placement placement; /* once it is loaded on a GPU */
    const rq_backend *backend;
    rq_device *device;
    rq_arena loaded;
    uint64_t loaded_bytes;
    double load_seconds;
} rq_model;

/* Checks that the checkpoint can run, from its headers. A `context` of zero takes the model's
 * limit, at most 8,192. The checkpoint must outlive the model. */
rq_model *rq_model_open(const rq_checkpoint *checkpoint, size_t context, rq_error *error);
/* The same with the routed experts of another checkpoint of this model, unless that is NULL. Its
 * slots may have the parts that a GGUF stores, in place of the checkpoint's own tensors. */
rq_model *rq_model_open_to_load(const rq_checkpoint *checkpoint, const rq_checkpoint *experts,
                                size_t context, rq_error *error);
/* Takes NULL. */
void rq_model_close(rq_model *model);

/* With nothing on it yet. */
bool rq_model_open_device(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                          rq_error *error);
bool rq_model_load(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error);

/* Whether the tokens are in the vocabulary, and fit the context from `position` on. */
bool rq_model_accepts(const rq_model *model, const int32_t *tokens, size_t count, size_t position,
                      rq_error *error);

/* The batch holds at most the back end's max_batch tokens. Its results are by token id, even where
 * the head has only some tokens. */
bool rq_model_run(rq_model *model, const rq_batch *batch, rq_error *error);
