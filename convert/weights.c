#include "convert/weights.h"

#include <string.h>
#include <unistd.h>

#include "convert/calibration/calibrator.h"
#include "convert/pipeline.h"
#include "formats/directory/directory.h"

struct job {
    rq_arena arena;
    rq_journal *journal;
    rq_calibrator *calibrator;
    rq_pipeline pipeline;
    rq_writer *unsynced;
    const char *unsynced_path;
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
    const rq_plan *plan = job->journal->plan;
    const rq_planned_file *next = &plan->files[finished];
    rq_checkpoint written = {.path = job->journal->directory};
    rq_manifest manifest = {.compressed = plan->recipe->compress,
                            .file_count = finished,
                            .tensor_count = (size_t)(next->tensors - plan->tensors)};
    manifest.files = rq_arena_alloc(&written.arena, finished, sizeof *manifest.files, error);
    manifest.tensors =
        rq_arena_alloc(&written.arena, manifest.tensor_count, sizeof *manifest.tensors, error);
    bool ok = manifest.files && manifest.tensors;
    if (ok) {
        for (size_t i = 0; i < finished; i++)
            manifest.files[i] = rq_journal_listing(job->journal, i);
        memcpy(manifest.tensors, plan->tensors, manifest.tensor_count * sizeof *plan->tensors);
        rq_manifest_sort_tensors(&manifest);
    }
    ok = ok && rq_directory_read_listed(&written, written.path, &manifest, error) &&
         rq_calibrator_replay(job->calibrator, &written, next, error);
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

/* After a failed sync the page cache may hold bytes that the disk never will, and they would pass
 * a later run's check. So the file goes. */
static bool sync_previous(struct job *job, rq_error *error) {
    const bool ok = !job->unsynced || rq_writer_sync(job->unsynced, error);
    rq_writer_close(job->unsynced);
    job->unsynced = NULL;
    if (!ok)
        unlink(job->unsynced_path);
    return ok;
}

/* Each file is synced only after the next is written, by when the disk has caught up with it. */
static bool write_file(struct job *job, size_t index, rq_error *error) {
    const rq_plan *plan = job->journal->plan;
    const rq_planned_file *file = &plan->files[index];
    const char *path = rq_path_join(&job->arena, job->journal->directory, file->name, error);
    if (!path)
        return false;
    const rq_quantized *encoded = NULL;
    if (job->calibrator &&
        !(encoded = rq_calibrator_prepare(job->calibrator, file, &job->pipeline.unsound, error)))
        return false;
    rq_writer *writer = rq_convert_file(&job->pipeline, file, encoded, path, error);
    rq_listed_file listed;
    if (!writer || !rq_writer_finish(writer, &listed, error) ||
        !rq_journal_add(job->journal, index, &listed, error) || !sync_previous(job, error)) {
        rq_writer_close(writer);
        return false;
    }
    job->unsynced = writer;
    job->unsynced_path = path;
    return true;
}

bool rq_write_weights(rq_journal *journal, const rq_observer *observer, bool *unsound,
                      rq_error *error) {
    const rq_portion portion =
        rq_team_portion(journal->team, journal->plan->file_count, bytes_to_read, journal);
    struct job job = {.journal = journal,
                      .pipeline = {journal->plan->recipe, .imatrix = journal->plan->imatrix}};
    bool ok = start_calibrating(&job, portion.weight, observer, error);
    rq_observer of_writing = observer ? *observer : (rq_observer){0};
    if (job.calibrator) /* which reports the progress */
        of_writing.progress = NULL;
    job.pipeline.progress = rq_progress_begin(&of_writing, "converting", portion.weight);
    for (size_t i = portion.first; ok && i < portion.end; i++)
        ok = rq_journal_has(journal, i) || write_file(&job, i, error);
    ok = ok && sync_previous(&job, error) &&
         (!job.calibrator || rq_calibrator_end(job.calibrator, error));
    *unsound = job.pipeline.unsound;
    rq_writer_close(job.unsynced);
    rq_calibrator_close(job.calibrator);
    rq_arena_free(&job.arena);
    return ok;
}
