/* What each tensor of a drama-rs-v1 directory holds, by its name in its file. */
#pragma once

#include "formats/checkpoint.h"

typedef struct rq_drama_layout rq_drama_layout;

/* Takes the sizes from the config, whose path the caller puts before an error. */
rq_drama_layout *rq_drama_layout_new(rq_checkpoint *checkpoint, rq_error *error);

/* Adds the logical tensors that a stored one holds, under `prefix`. One that the format does not
 * define keeps its name. */
bool rq_drama_add(rq_drama_layout *layout, const char *prefix, const rq_tensor *stored,
                  rq_error *error);

/* A stored attention starts with all heads' queries, and then all heads' gates. This view has those
 * rows alone, with each head's query beside its gate, as Hugging Face has them. */
bool rq_drama_view_queries(rq_tensor *tensor, size_t heads, size_t head_dim, rq_arena *arena,
                           rq_error *error);
