/* Our own directory: a safetensors file for each of the plan's, the side files and a manifest. */
#include "formats/directory/directory.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "convert/artifact/artifact.h"
#include "convert/artifact/describe.h"
#include "convert/artifact/finished.h"
#include "convert/fingerprint.h"
#include "formats/directory/writer.h"
#include "formats/output/destination.h"

struct directory {
    rq_artifact artifact;
    rq_manifest manifest;
    rq_writer *unsynced;
    const char *unsynced_path;
};

/* --force converts anew, unless it is itself the rerun: a kill may have come after the move. */
static bool check_destination(rq_artifact *artifact, rq_error *error) {
    rq_conversion *conversion = artifact->conversion;
    const char *destination = conversion->destination;
    const bool occupied = rq_destination_has(destination, RQ_MANIFEST_NAME);
    rq_error why;
    if (occupied && (artifact->staging.interrupted || !conversion->force)) {
        if (!rq_check_finished(artifact->plan, destination, artifact->observer,
                               &conversion->file_bytes, &why, error))
            return false;
        conversion->was_finished = conversion->file_bytes;
        if (!conversion->was_finished && !conversion->force)
            return rq_fail(error,
                           "%s: not empty (%s); choose another path, or --force to replace "
                           "a converted model",
                           destination, why.message);
    }
    return conversion->was_finished || rq_destination_check(destination, conversion->force, error);
}

static bool prepare(rq_artifact *artifact, const rq_journal *journal, rq_error *error) {
    const rq_plan *plan = artifact->plan;
    rq_arena *arena = &artifact->arena;
    rq_names finished = {0};
    uint64_t needed = 0, largest = 0;
    for (size_t i = 0; i < plan->file_count; i++) {
        if (rq_journal_has(journal, i)) {
            if (!rq_names_add(&finished, arena, plan->files[i].name, error))
                return false;
            continue;
        }
        needed += rq_planned_file_bytes(&plan->files[i]);
        largest = rq_max(largest, rq_planned_file_bytes(&plan->files[i]));
    }
    rq_names_sort(&finished);
    rq_carried carried;
    if (!rq_carried_plan(&carried, plan->source, NULL, arena, error))
        return false;
    /* What compression will save is not known, so only the draft of a file is sure to be needed. */
    needed = carried.bytes + (plan->recipe->compress ? largest : needed);
    return rq_staging_prepare(&artifact->staging, &finished, needed, error) &&
           rq_describe_plan(&((struct directory *)artifact)->manifest, plan, &carried,
                            artifact->staging.path, artifact->observer, arena, error);
}

static bool land(rq_artifact *artifact, const rq_journal *journal, rq_error *error) {
    const rq_plan *plan = artifact->plan;
    rq_manifest *manifest = &((struct directory *)artifact)->manifest;
    for (size_t i = 0; i < plan->file_count; i++)
        manifest->files[manifest->file_count++] = rq_journal_listing(journal, i);
    manifest->fingerprint = rq_plan_fingerprint(plan, 0, plan->tensor_count);
    artifact->conversion->file_bytes = rq_manifest_file_bytes(manifest);
    const char *path =
        rq_path_join(&artifact->arena, artifact->staging.path, RQ_MANIFEST_NAME, error);
    return path && rq_manifest_write(manifest, path, error) &&
           rq_staging_commit(&artifact->staging, artifact->observer, error);
}

/* The run that wrote it may have died before it synced it. */
static bool check_file(const char *path, const rq_listed_file *listed, bool *valid,
                       rq_error *error) {
    rq_file file;
    uint64_t hash;
    if (!rq_file_stat(&file, path, error) ||
        !rq_hash_extent(&file, 0, file.size, &hash, NULL, error))
        return false;
    *valid = file.size == listed->bytes && hash == listed->xxh3;
    return !*valid || rq_sync(path, error);
}

static bool holds(const rq_artifact *artifact, size_t file, const rq_listed_file *listed,
                  bool *valid, rq_error *error) {
    rq_arena arena = {0};
    const char *path =
        rq_path_join(&arena, artifact->folder, artifact->plan->files[file].name, error);
    *valid = false;
    const bool ok = path && (!rq_exists(path) || check_file(path, listed, valid, error));
    rq_arena_free(&arena);
    return ok;
}

static bool read_back(const rq_artifact *artifact, const rq_journal *journal, size_t files,
                      rq_checkpoint *written, rq_error *error) {
    const rq_plan *plan = artifact->plan;
    rq_manifest manifest = {.compressed = plan->recipe->compress,
                            .file_count = files,
                            .tensor_count = (size_t)(plan->files[files].tensors - plan->tensors)};
    manifest.files = rq_arena_alloc(&written->arena, files, sizeof *manifest.files, error);
    manifest.tensors =
        rq_arena_alloc(&written->arena, manifest.tensor_count, sizeof *manifest.tensors, error);
    if (!manifest.files || !manifest.tensors)
        return false;
    for (size_t i = 0; i < files; i++)
        manifest.files[i] = rq_journal_listing(journal, i);
    memcpy(manifest.tensors, plan->tensors, manifest.tensor_count * sizeof *plan->tensors);
    rq_manifest_sort_tensors(&manifest);
    return rq_directory_read_listed(written, written->path, &manifest, error);
}

/* Gives a safer encoding to each tensor that did not fit its own. */
static bool replan_misfits(const rq_planned_file *file, const rq_recipe *recipe,
                           const rq_observer *observer, bool *any, rq_error *error) {
    for (size_t i = 0; i < file->count; i++) {
        rq_listed_tensor *tensor = &file->tensors[i];
        rq_origin *origin = &file->origins[i];
        if (origin->kept ? tensor->stats.noise == 0 : isfinite(tensor->stats.noise))
            continue;
        const rq_label failed = rq_encoding_label(tensor->encoding);
        if (recipe->bounded)
            return rq_fail(
                error,
                "%s does not fit %s, and keeping it would break the budget; add --rule '%s=%s'",
                tensor->name, failed.text, tensor->name, origin->kept ? "f32" : "keep");
        tensor->encoding =
            origin->kept ? rq_plain_encoding(RQ_F32) : rq_kept_encoding(origin->tensor);
        rq_warn(observer, "%s is kept as %s: its %s for %s", tensor->name,
                rq_encoding_label(tensor->encoding).text,
                origin->kept ? "scales are too fine" : "values are too large", failed.text);
        *any = origin->kept = true;
    }
    return true;
}

static rq_feed feed_of(const rq_plan *plan, const rq_planned_file *file, size_t tensor,
                       const rq_quantized *all) {
    const rq_origin *origin = &file->origins[tensor];
    const rq_quantized *encoded = all ? &all[tensor] : NULL;
    const rq_encoding encoding = file->tensors[tensor].encoding;
    if (encoded && encoded->result != encoded->source && !origin->kept)
        return (rq_feed){{encoded->source, .result = encoded->result}, encoding};
    return (rq_feed){{origin->tensor, NULL, plan->imatrix,
                      rq_imatrix_find(plan->imatrix, origin->tensor), origin->peak},
                     encoding};
}

static bool put(void *writer, size_t tensor, const rq_window *window, const rq_band *band,
                rq_error *error) {
    return rq_writer_put(writer, tensor, window, band, error);
}

static bool hash(void *writer, size_t tensor, const rq_band *band, rq_error *error) {
    return rq_writer_hash(writer, tensor, band, error);
}

/* A misfit is rare and changes the header, so the file is then simply written again. */
static rq_writer *convert_file(rq_artifact *artifact, rq_pipeline *pipeline,
                               const rq_planned_file *file, const rq_quantized *encoded,
                               const char *path, rq_error *error) {
    const rq_recipe *recipe = pipeline->recipe;
    rq_progress *progress = &pipeline->progress;
    rq_feed *feeds = rq_arena_alloc(&artifact->arena, file->count, sizeof *feeds, error);
    if (!feeds)
        return NULL;
    for (const uint64_t done = progress->done;; progress->done = done) {
        for (size_t i = 0; i < file->count; i++)
            feeds[i] = feed_of(artifact->plan, file, i, encoded);
        rq_writer *writer =
            rq_writer_open(path, file->tensors, file->count, recipe->compress, error);
        bool again = false;
        const bool ok =
            writer &&
            rq_convert_bands(pipeline, file, feeds, (rq_sink){put, hash, writer}, error) &&
            replan_misfits(file, recipe, progress->observer, &again, error);
        if (ok && !again)
            return writer;
        rq_writer_close(writer);
        if (!ok)
            return NULL;
    }
}

/* After a failed sync the page cache may hold bytes that the disk never will, and they would pass
 * a later run's check. So the file goes. */
static bool sync_previous(rq_artifact *artifact, rq_error *error) {
    struct directory *self = (struct directory *)artifact;
    const bool ok = !self->unsynced || rq_writer_sync(self->unsynced, error);
    rq_writer_close(self->unsynced);
    self->unsynced = NULL;
    if (!ok)
        unlink(self->unsynced_path);
    return ok;
}

/* Each file is synced only after the next is written, by when the disk has caught up with it. */
static bool write_file(rq_artifact *artifact, rq_journal *journal, rq_pipeline *pipeline,
                       size_t index, const rq_quantized *encoded, rq_error *error) {
    struct directory *self = (struct directory *)artifact;
    const rq_planned_file *file = &artifact->plan->files[index];
    const char *path = rq_path_join(&artifact->arena, artifact->folder, file->name, error);
    rq_writer *writer = path ? convert_file(artifact, pipeline, file, encoded, path, error) : NULL;
    rq_listed_file listed;
    if (!writer || !rq_writer_finish(writer, &listed, error) ||
        !rq_journal_add(journal, index, &listed, error) || !sync_previous(artifact, error)) {
        rq_writer_close(writer);
        return false;
    }
    rq_writer_write_back(writer); /* only now, or that sync would wait for it too */
    self->unsynced = writer;
    self->unsynced_path = path;
    return true;
}

static void close_directory(rq_artifact *artifact) {
    rq_writer_close(((struct directory *)artifact)->unsynced);
}

const rq_artifact_kind rq_directory_artifact = {
    sizeof(struct directory),
    .close = close_directory,
    .check_destination = check_destination,
    .prepare = prepare,
    .land = land,
    .holds = holds,
    .read_back = read_back,
    .write = write_file,
    .sync = sync_previous,
};
