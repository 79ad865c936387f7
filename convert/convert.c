#include "convert/convert.h"

#include <limits.h>
#include <stdio.h>

#include "convert/describe.h"
#include "convert/evidence/own_text.h"
#include "convert/fingerprint.h"
#include "convert/finished.h"
#include "convert/weights.h"
#include "formats/output/destination.h"
#include "formats/output/staging.h"
#include "verify/integrity.h"

/* What the leader tells its team. */
struct orders {
    bool was_finished;
    char directory[PATH_MAX], journal[PATH_MAX];
};

struct job {
    const rq_plan *plan;
    rq_conversion *conversion;
    const rq_observer *observer;
    const rq_team *team;
    rq_arena arena;
    rq_staging staging;
    struct orders orders;
    rq_journal journal;
    rq_manifest manifest;
    bool kept_text; /* the journal has what the model wrote */
    bool unsound;   /* the source holds a value that is not finite */
};

/* --force converts anew, unless it is itself the rerun: a kill may have come after the move. */
static bool check_destination(struct job *job, rq_error *error) {
    rq_conversion *conversion = job->conversion;
    const char *destination = conversion->destination;
    const bool occupied = rq_destination_has_manifest(destination);
    rq_error why;
    if (occupied && (job->staging.interrupted || !conversion->force)) {
        if (!rq_check_finished(job->plan, destination, job->observer, &conversion->file_bytes, &why,
                               error))
            return false;
        job->orders.was_finished = conversion->was_finished = conversion->file_bytes;
        if (!conversion->was_finished && !conversion->force)
            return rq_fail(error,
                           "%s: not empty (%s); choose another path, or --force to replace "
                           "a converted model",
                           destination, why.message);
    }
    return conversion->was_finished || rq_destination_check(destination, conversion->force, error);
}

static bool resolve(char *resolved, const char *path, rq_error *error) {
    return realpath(path, resolved) || rq_fail_errno(error, path, "open");
}

/* An interrupted run may have left the destination half moved, so its folders are claimed before
 * the destination is judged. Otherwise a refusal touches nothing. */
static bool lead_in(struct job *job, rq_error *error) {
    rq_staging *staging = &job->staging;
    if (!rq_staging_locate(staging, job->conversion->destination, job->conversion->force, error) ||
        (staging->interrupted && !rq_staging_claim(staging, error)) ||
        !check_destination(job, error))
        return false;
    return job->orders.was_finished ||
           ((staging->interrupted || rq_staging_claim(staging, error)) &&
            resolve(job->orders.directory, staging->path, error) &&
            resolve(job->orders.journal, staging->journal, error));
}

static bool prepare_directory(struct job *job, rq_error *error) {
    const rq_plan *plan = job->plan;
    rq_names finished = {0};
    uint64_t needed = 0, largest = 0;
    for (size_t i = 0; i < plan->file_count; i++) {
        if (rq_journal_has(&job->journal, i)) {
            if (!rq_names_add(&finished, &job->arena, plan->files[i].name, error))
                return false;
            continue;
        }
        needed += rq_planned_file_bytes(&plan->files[i]);
        largest = rq_max(largest, rq_planned_file_bytes(&plan->files[i]));
    }
    if (plan->own_text && !rq_own_text_keep(plan->own_text, job->staging.journal, error))
        return false;
    job->kept_text = plan->own_text;
    job->conversion->resumed = finished.count;
    rq_names_sort(&finished);
    rq_carried carried;
    if (!rq_carried_plan(&carried, plan->source, NULL, &job->arena, error))
        return false;
    /* What compression will save is not known, so only the draft of a file is sure to be needed. */
    needed = carried.bytes + (plan->recipe->compress ? largest : needed);
    return rq_staging_prepare(&job->staging, &finished, needed, error) &&
           rq_describe_plan(&job->manifest, plan, &carried, job->staging.path, job->observer,
                            &job->arena, error);
}

static bool land(struct job *job, rq_error *error) {
    rq_manifest *manifest = &job->manifest;
    for (size_t i = 0; i < job->plan->file_count; i++)
        manifest->files[manifest->file_count++] = rq_journal_listing(&job->journal, i);
    manifest->fingerprint = rq_plan_fingerprint(job->plan, 0, job->plan->tensor_count);
    job->conversion->file_bytes = rq_manifest_file_bytes(manifest);
    const char *path = rq_path_join(&job->arena, job->staging.path, RQ_MANIFEST_NAME, error);
    return path && rq_manifest_write(manifest, path, error) &&
           rq_staging_commit(&job->staging, job->observer, error);
}

static bool run(struct job *job, rq_error *error) {
    const bool leads = rq_team_leads(job->team);
    struct orders *orders = &job->orders;
    if ((leads && !lead_in(job, error)) || !rq_team_merge(job->team, orders, sizeof *orders, error))
        return false;
    if (orders->was_finished)
        return true;
    /* Damage in the source would otherwise come out under fresh hashes. */
    const bool ok =
        (leads || rq_staging_join(&job->staging, orders->journal, error)) &&
        rq_require_intact(job->team, job->plan->source->path, job->observer, error) &&
        rq_journal_open(&job->journal, job->plan, orders->journal, orders->directory, job->team,
                        job->observer, error) &&
        (!leads || prepare_directory(job, error)) &&
        rq_team_merge(job->team, &(char){0}, 1, error) && /* nobody writes until it is clear */
        rq_write_weights(&job->journal, job->observer, &job->unsound, error);
    if (!leads)
        rq_staging_end(&job->staging);
    return ok && rq_journal_gather(&job->journal, job->observer, error) &&
           (!leads || land(job, error));
}

/* A source that holds a NaN will fail again. Other members may have finished files of their own. */
static bool is_worth_resuming(const struct job *job) {
    return job->staging.interrupted || job->team ||
           (!job->unsound && (job->kept_text || rq_journal_count(&job->journal)));
}

bool rq_convert_plan(const rq_plan *plan, rq_conversion *conversion, const rq_observer *observer,
                     rq_error *error) {
    struct job job = {plan, conversion, observer, conversion->team, .staging = rq_staging_none()};
    if (plan->corpus && job.team) {
        if (!rq_team_leads(job.team))
            return true;
        rq_warn(observer, "calibration takes the layers in order, so one rank does all the work");
        job.team = NULL;
    }
    bool ok = rq_destination_check_apart(conversion->destination, plan->source, error) &&
              run(&job, error);
    job.staging.keep = ok || is_worth_resuming(&job);
    if (!ok && job.staging.keep && rq_staging_is_claimed(&job.staging)) {
        const rq_error cause = *error;
        rq_error_set(error, cause.status, "%s. The same command goes on from the files in %s",
                     cause.message, job.staging.path);
    }
    ok = ok && rq_staging_clear(&job.staging, error);
    rq_staging_end(&job.staging);
    rq_journal_close(&job.journal);
    rq_arena_free(&job.arena);
    return ok;
}
