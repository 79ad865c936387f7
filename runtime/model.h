/* A model on a device, and its forward pass. */
#pragma once

#include "runtime/weights.h"

typedef struct rq_model {
    rq_arena arena;
    const rq_checkpoint *checkpoint;
    rq_architecture architecture;
    rq_weights weights;
    size_t context;
    const rq_backend *backend;
    rq_device *device;
} rq_model;

/* Checks that the checkpoint can run, from its headers. A `context` of zero takes the model's
 * limit, at most 8,192. The checkpoint must outlive the model. */
rq_model *rq_model_open(const rq_checkpoint *checkpoint, size_t context, rq_error *error);
bool rq_model_load(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error);
/* Takes NULL. */
void rq_model_close(rq_model *model);

/* Whether the tokens are in the vocabulary, and fit the context from `position` on. */
bool rq_model_accepts(const rq_model *model, const int32_t *tokens, size_t count, size_t position,
                      rq_error *error);

/* The batch holds at most the back end's max_batch tokens. */
bool rq_model_run(rq_model *model, const rq_batch *batch, rq_error *error);
