/* Writes a checkpoint in the form that another engine loads. */
#pragma once

#include "base/observer.h"
#include "formats/side_files/carried_plan.h"
#include "quant/stats.h"

/* The way out, where an engine would not run a model as it is. */
#define RQ_OTHER_TARGETS \
    "requant-export --to hf and --to compressed-tensors keep it as transformers runs it"

/* What became of one of the source's tensors. */
typedef struct rq_outcome {
    const rq_tensor *source;
    const char *form; /* "gguf:Q4_1", or "implied" by the config; NULL if it is left out */
    uint64_t bytes;
    rq_stats stats; /* of the error that the export added */
} rq_outcome;

typedef struct rq_export_request {
    const char *destination;
    const char *target;   /* "gguf"; NULL lets a destination that ends in .gguf choose */
    const char *dtype;    /* of the floats; NULL lets the target choose */
    uint64_t shard_bytes; /* of tensors in one file, unless one alone has more; 0 for the usual */
    bool force, modelfile;
} rq_export_request;

/* Fills in a target that the destination implies, and refuses an unknown target or dtype. */
bool rq_export_check(rq_export_request *request, rq_error *error);

/* Gives an outcome for each of the source's tensors, and says in `carried` what became of its side
 * files. On failure the destination is as it was. */
const rq_outcome *rq_export_checkpoint(const rq_checkpoint *source,
                                       const rq_export_request *request, rq_carried *carried,
                                       const rq_observer *observer, rq_arena *arena,
                                       rq_error *error);
