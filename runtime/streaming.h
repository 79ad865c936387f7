/* A model that is on its device a layer at a time. */
#pragma once

#include "runtime/forward.h"

/* Instead of rq_model_load: a device that holds one layer at a time, with that layer's cache. */
bool rq_model_stream(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                     rq_error *error);
/* Replaces the loaded layer. Each slot's tensor is read anew, so a caller may have swapped it. */
bool rq_model_load_layer(rq_model *model, size_t layer, rq_error *error);

/* Takes the batch's `stream`, at most the context long and from position 0, through the loaded
 * layer or one of its two blocks. */
bool rq_model_run_layer(rq_model *model, const rq_batch *batch, rq_blocks blocks, rq_error *error);
