/* An export from its options to its result, as requant-export and rq_export both run it. */
#pragma once

#include "base/options.h"
#include "convert/export/export.h"

/* Starts zeroed. */
typedef struct rq_export_job {
    const char *source_path;   /* the caller sets this, and the request's destination */
    rq_export_request request; /* the options set the rest */

    rq_arena arena;
    rq_checkpoint *source;
    const rq_outcome *outcomes; /* of each of its tensors */
    rq_carried carried;
    uint64_t bytes;
    double seconds;
} rq_export_job;

rq_options rq_export_job_options(rq_export_job *job);
bool rq_export_job_run(rq_export_job *job, const rq_observer *observer, rq_error *error);
/* After a run that succeeded. */
void rq_export_job_to_json(const rq_export_job *job, rq_json_builder *json);
void rq_export_job_end(rq_export_job *job);
