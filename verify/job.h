/* A verification from its options to its result, as requant-verify and rq_verify both run it. */
#pragma once

#include "base/options.h"
#include "base/output.h"
#include "runtime/backend.h"
#include "verify/ranking.h"

/* Starts zeroed. */
typedef struct rq_verify_job {
    /* The caller sets these. */
    rq_names model_paths;
    const char *device;
    const rq_team *team;
    const rq_evaluator *evaluator; /* or NULL */
    /* The options set these. */
    const char *source_path, *page_path, *card_path;
    rq_names adapters, text_paths;
    uint64_t max_tokens, context, skip;
    double min_sqnr, max_kl, min_cosine; /* NaN sets no gate */
    bool check_kernels, spread, all_turns, int8_cache, skip_ranking, force;

    rq_arena arena;
    rq_candidate *candidates; /* one for each path */
    size_t count;
    rq_checkpoint *source; /* or NULL */
    const rq_backend *backend;
    rq_selection selection;
    rq_output page;
} rq_verify_job;

/* Also sets the defaults. */
rq_options rq_verify_job_options(rq_verify_job *job);
/* Succeeds if the checks ran, whatever they found. */
bool rq_verify_job_run(rq_verify_job *job, const rq_observer *observer, rq_error *error);
/* These two follow a run that succeeded. The second fails with RQ_CHECK_FAILED if a check did. */
void rq_verify_job_to_json(const rq_verify_job *job, rq_json_builder *json);
bool rq_verify_job_judge(const rq_verify_job *job, rq_error *error);
void rq_verify_job_end(rq_verify_job *job);
