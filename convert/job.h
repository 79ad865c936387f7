/* A conversion from its options to its result, as requant-convert and rq_convert both run it. */
#pragma once

#include "base/options.h"
#include "convert/convert.h"
#include "convert/evidence/texts.h"
#include "formats/gguf/imatrix.h"
#include "formats/side_files/carried_plan.h"

/* Starts zeroed. */
typedef struct rq_convert_job {
    /* The caller sets these, and the conversion's destination and team. */
    const char *source_path, *device;
    /* The options set these. */
    rq_recipe recipe;
    rq_conversion conversion;
    rq_names adapters;
    rq_texts texts;
    const char *to, *cache_type, *imatrix_path, *recipe_path, *saved_path;
    uint64_t target_size, shard_size;
    double target_bits;
    bool dry_run, modelfile;

    rq_arena arena;
    rq_checkpoint *source;
    rq_carried carried;
    rq_imatrix imatrix;
    rq_layout layout; /* of another engine's files */
    rq_plan plan;
    rq_names paths; /* of those files */
    double seconds;
    double search_seconds; /* a dry run's forecast for the trellis codes */
} rq_convert_job;

rq_options rq_convert_job_options(rq_convert_job *job);
bool rq_convert_job_run(rq_convert_job *job, const rq_observer *observer, rq_error *error);
/* These follow a run that succeeded. The first says about how many seconds --self-calibrate would
 * take, where a budget was spent on guesses and the model can write. Otherwise it is zero. */
double rq_convert_job_self_calibration_seconds(const rq_convert_job *job);
void rq_convert_job_to_json(const rq_convert_job *job, rq_json_builder *json);
void rq_convert_job_end(rq_convert_job *job);
