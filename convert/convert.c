#include "convert/convert.h"

#include <limits.h>

#include "convert/evidence/own_text.h"
#include "convert/weights.h"
#include "formats/output/destination.h"
#include "verify/integrity.h"

/* What the leader tells its team. */
struct orders {
    bool was_finished;
    char folder[PATH_MAX], journal[PATH_MAX];
};

struct job {
    rq_artifact *artifact;
    struct orders orders;
    rq_journal journal;
    bool kept_text; /* the journal has what the model wrote */
    bool unsound;   /* the source holds a value that is not finite */
};

static bool resolve(char *resolved, const char *path, rq_error *error) {
    return realpath(path, resolved) || rq_fail_errno(error, path, "open");
}

/* An interrupted run may have left the destination half moved, so its folders are claimed before
 * the destination is judged. Otherwise a refusal touches nothing. */
static bool lead_in(struct job *job, rq_error *error) {
    rq_artifact *artifact = job->artifact;
    const rq_conversion *conversion = artifact->conversion;
    rq_staging *staging = &artifact->staging;
    if (!rq_staging_locate(staging, conversion->destination, conversion->force, error) ||
        (staging->interrupted && !rq_staging_claim(staging, error)) ||
        !artifact->kind->check_destination(artifact, error))
        return false;
    job->orders.was_finished = conversion->was_finished;
    return job->orders.was_finished ||
           ((staging->interrupted || rq_staging_claim(staging, error)) &&
            resolve(job->orders.folder, staging->path, error) &&
            resolve(job->orders.journal, staging->journal, error));
}

static bool join(struct job *job, rq_error *error) {
    rq_artifact *artifact = job->artifact;
    artifact->folder = job->orders.folder;
    if (!rq_team_leads(artifact->team) &&
        !rq_staging_join(&artifact->staging, job->orders.journal, error))
        return false;
    if (artifact->kind->enter && !artifact->kind->enter(artifact, error))
        return false;
    /* Damage in the source would otherwise come out under fresh hashes. */
    return rq_require_intact(artifact->team, artifact->plan->source->path, artifact->observer,
                             error) &&
           rq_journal_open(&job->journal, artifact, job->orders.journal, error);
}

static bool prepare(struct job *job, rq_error *error) {
    rq_artifact *artifact = job->artifact;
    const rq_own_text *text = artifact->plan->own_text;
    if (text && !rq_own_text_keep(text, artifact->staging.journal, error))
        return false;
    job->kept_text = text;
    artifact->conversion->resumed = rq_journal_count(&job->journal);
    return artifact->kind->prepare(artifact, &job->journal, error);
}

static bool run(struct job *job, rq_error *error) {
    rq_artifact *artifact = job->artifact;
    const bool leads = rq_team_leads(artifact->team);
    struct orders *orders = &job->orders;
    if (artifact->kind->open && !artifact->kind->open(artifact, error))
        return false;
    if ((leads && !lead_in(job, error)) ||
        !rq_team_merge(artifact->team, orders, sizeof *orders, error))
        return false;
    if (orders->was_finished)
        return true;
    const bool ok =
        join(job, error) && (!leads || prepare(job, error)) &&
        rq_team_merge(artifact->team, &(char){0}, 1, error) && /* nobody writes until it is clear */
        rq_write_weights(artifact, &job->journal, &job->unsound, error);
    if (!leads)
        rq_staging_end(&artifact->staging);
    return ok && rq_journal_gather(&job->journal, artifact->observer, error) &&
           (!leads || artifact->kind->land(artifact, &job->journal, error));
}

/* A source that holds a NaN will fail again. Other members may have finished files of their own. */
static bool is_worth_resuming(const struct job *job) {
    return job->artifact->staging.interrupted || job->artifact->team ||
           (!job->unsound && (job->kept_text || rq_journal_count(&job->journal)));
}

static bool convert(rq_artifact *artifact, rq_error *error) {
    struct job job = {.artifact = artifact};
    rq_staging *staging = &artifact->staging;
    bool ok = rq_destination_check_apart(artifact->conversion->destination, artifact->plan->source,
                                         error) &&
              run(&job, error);
    if (artifact->kind->close)
        artifact->kind->close(artifact);
    staging->keep = ok || is_worth_resuming(&job);
    if (!ok && staging->keep && rq_staging_is_claimed(staging)) {
        const rq_error cause = *error;
        rq_error_set(error, cause.status, "%s. The same command goes on from the files in %s",
                     cause.message, staging->path);
    }
    ok = ok && rq_staging_clear(staging, error);
    rq_staging_end(staging);
    rq_journal_close(&job.journal);
    return ok;
}

bool rq_convert_plan(const rq_plan *plan, rq_conversion *conversion, const rq_observer *observer,
                     rq_error *error) {
    const rq_team *team = conversion->team;
    if (plan->corpus && team) {
        if (!rq_team_leads(team))
            return true;
        rq_warn(observer, "calibration takes the layers in order, so one rank does all the work");
        team = NULL;
    }
    const rq_artifact_kind *kind = rq_format_is_folder(plan->recipe->target.format)
                                       ? &rq_folder_artifact
                                   : conversion->layout ? &rq_gguf_artifact
                                                        : &rq_directory_artifact;
    rq_arena arena = {0};
    rq_artifact *artifact = rq_arena_alloc(&arena, 1, kind->size, error);
    if (!artifact)
        return false;
    *artifact =
        (rq_artifact){kind, plan, conversion, team, observer, arena, .staging = rq_staging_none()};
    const bool ok = convert(artifact, error);
    arena = artifact->arena;
    rq_arena_free(&arena);
    return ok;
}
