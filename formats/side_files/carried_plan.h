/* What an output takes of its source's side files. Reading a model follows any link, but a file
 * from outside the model must not be copied into something that may be published. */
#pragma once

#include "formats/checkpoint.h"

typedef struct rq_carried {
    rq_side_source source; /* in which what is left out is absent */
    rq_names names;        /* a generator may turn out to lack some of them */
    rq_names left_out;     /* apart from hidden files, and the weights that were read */
    uint64_t bytes;        /* of the files, unless they come from a GGUF */
} rq_carried;

/* Tells the observer what is left out. */
bool rq_carried_plan(rq_carried *carried, const rq_checkpoint *checkpoint,
                     const rq_observer *observer, rq_arena *arena, rq_error *error);

/* Adds `left_out_files[]` to the document's root. */
void rq_carried_to_json(const rq_carried *carried, rq_json_builder *json);
