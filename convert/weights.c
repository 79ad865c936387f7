#include "convert/weights.h"

#include "convert/calibration/calibrator.h"
#include "convert/peaks.h"
#include "convert/searching.h"

struct job {
    rq_artifact *artifact;
    rq_journal *journal;
    rq_calibrator *calibrator;
    rq_device *gpu; /* NULL, or searches for trellises where nothing is calibrated */
    rq_pipeline pipeline;
};

static uint64_t bytes_to_read(const void *context, size_t index) {
    const rq_journal *journal = context;
    const rq_planned_file *file = &journal->plan->files[index];
    uint64_t bytes = 0;
    for (size_t i = 0; !rq_journal_has(journal, index) && i < file->count; i++)
        bytes += rq_tensor_bytes(file->origins[i].tensor);
    return bytes;
}

/* Takes the text through the layers of the plan's first files, as an earlier run wrote them. */
static bool catch_up(struct job *job, size_t finished, rq_error *error) {
    const rq_artifact *artifact = job->artifact;
    rq_checkpoint written = {.path = artifact->folder};
    const bool ok =
        artifact->kind->read_back(artifact, job->journal, finished, &written, error) &&
        rq_calibrator_replay(job->calibrator, &written, &artifact->plan->files[finished], error);
    rq_arena_free(&written.arena);
    return ok;
}

static bool start_calibrating(struct job *job, uint64_t bytes, const rq_observer *observer,
                              rq_error *error) {
    const rq_plan *plan = job->journal->plan;
    const size_t finished = rq_journal_count(job->journal);
    if (!plan->corpus || finished == plan->file_count)
        return true;
    if (!(job->calibrator = rq_calibrator_open(plan, observer, error)))
        return false;
    rq_calibrator_begin(job->calibrator, &plan->files[finished], bytes, observer);
    return !finished || catch_up(job, finished, error);
}

static bool write_file(struct job *job, size_t index, rq_error *error) {
    rq_artifact *artifact = job->artifact;
    const rq_planned_file *file = &artifact->plan->files[index];
    const rq_quantized *encoded = NULL;
    if (!rq_find_peaks(artifact->plan, file, error))
        return false;
    if (job->calibrator &&
        !(encoded = rq_calibrator_prepare(job->calibrator, file, &job->pipeline.unsound, error)))
        return false;
    rq_arena arena = {0};
    if (job->gpu) {
        const rq_algebra algebra = artifact->plan->gpu->algebra(job->gpu);
        encoded = rq_search_on_device(file, &algebra, &job->pipeline.unsound, &arena, error);
    }
    const bool ok =
        (!job->gpu || encoded) &&
        artifact->kind->write(artifact, job->journal, &job->pipeline, index, encoded, error);
    rq_arena_free(&arena);
    if (job->calibrator) /* which needs the memory more */
        rq_pipeline_free(&job->pipeline);
    return ok;
}

static void announce(const rq_journal *journal, rq_portion portion, const rq_observer *observer) {
    rq_search_rates rates = {0};
    double seconds = 0;
    for (size_t i = portion.first; i < portion.end; i++)
        if (!rq_journal_has(journal, i))
            seconds += rq_search_seconds(&journal->plan->files[i], &rates);
    rq_announce_search(journal->plan, seconds, observer);
}

bool rq_write_weights(rq_artifact *artifact, rq_journal *journal, bool *unsound, rq_error *error) {
    const rq_observer *observer = artifact->observer;
    const rq_portion portion =
        rq_team_portion(journal->team, journal->plan->file_count, bytes_to_read, journal);
    struct job job = {artifact, journal, .pipeline.recipe = journal->plan->recipe};
    const rq_backend *gpu = journal->plan->corpus ? NULL : journal->plan->gpu;
    if (rq_team_leads(journal->team))
        announce(journal, portion, observer);
    bool ok = gpu ? (job.gpu = gpu->open(NULL, 0, NULL, error)) != NULL
                  : start_calibrating(&job, portion.weight, observer, error);
    rq_observer of_writing = observer ? *observer : (rq_observer){0};
    if (job.calibrator) /* which reports the progress */
        of_writing.progress = NULL;
    job.pipeline.progress = rq_progress_begin(&of_writing, "converting", portion.weight);
    for (size_t i = portion.first; ok && i < portion.end; i++)
        ok = rq_journal_has(journal, i) || write_file(&job, i, error);
    ok = ok && artifact->kind->sync(artifact, error) &&
         (!job.calibrator || rq_calibrator_end(job.calibrator, error));
    *unsound = job.pipeline.unsound;
    rq_pipeline_free(&job.pipeline);
    rq_calibrator_close(job.calibrator);
    if (gpu && job.gpu)
        gpu->close(job.gpu);
    return ok;
}
