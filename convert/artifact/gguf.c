/* A GGUF, or its shards: how it is known again, completed and moved into place. */
#include "convert/export/gguf.h"

#include "convert/artifact/laid_out.h"
#include "convert/fingerprint.h"
#include "formats/output/gguf_destination.h"
#include "verify/integrity.h"

static rq_gguf_destination destination_of(const rq_artifact *artifact) {
    const rq_conversion *conversion = artifact->conversion;
    return (rq_gguf_destination){conversion->destination, artifact->plan->source,
                                 conversion->files.file_count, conversion->force};
}

static bool has_same_plan(const rq_laid_out *self, const rq_gguf_record *record) {
    const char *digits = rq_gguf_text(rq_gguf_find(record->shards.headers[0], RQ_GGUF_PLAN_KEY));
    size_t tensors = 0;
    for (size_t i = 0; i < record->shards.count; i++)
        tensors += record->shards.headers[i]->tensor_count;
    return record->is_current && digits && strtoull(digits, NULL, 16) == (self->artifact.key | 1) &&
           tensors == self->plan->item_count;
}

/* The cheapest test comes first. Unless it `was_finished`, `why` has the reason. */
static bool check_finished(rq_laid_out *self, const char *path, rq_error *why, rq_error *error) {
    rq_artifact *artifact = &self->artifact;
    const rq_plan *plan = artifact->plan;
    rq_gguf_record record;
    if (!rq_gguf_read_record(&record, path, &artifact->arena, why))
        return true;
    rq_fail(why, "it is not this source in this recipe");
    if (!has_same_plan(self, &record) || !rq_require_intact(NULL, path, artifact->observer, why))
        return rq_proceed(artifact->observer, error);

    rq_progress progress =
        rq_progress_begin(artifact->observer, "comparing", rq_checkpoint_bytes(plan->source));
    uint64_t fingerprint;
    if (!rq_source_fingerprint(plan, artifact->feeds, 0, plan->tensor_count, &progress,
                               &fingerprint, error))
        return false;
    rq_fail(why, "the source's weights have changed since it was converted");
    if ((fingerprint | 1) != record.recipe.fingerprint)
        return true;
    for (size_t i = 0; i < self->plan->item_count; i++)
        self->plan->items[i].outcome->stats = record.stats[i];
    rq_laid_out_share_errors(self);
    artifact->conversion->was_finished = true;
    return true;
}

/* --force converts anew, unless it is itself the rerun: a kill may have come after the move. */
static bool check_destination(rq_artifact *artifact, rq_error *error) {
    const rq_conversion *conversion = artifact->conversion;
    const bool interrupted = artifact->staging.interrupted;
    rq_gguf_destination destination = destination_of(artifact);
    const char *first = rq_gguf_destination_path(&destination, 0, &artifact->arena, error);
    if (!first ||
        (interrupted && !rq_gguf_destination_recover(&destination, &artifact->staging, error)))
        return false;
    if (!rq_exists(first) || (conversion->force && !interrupted))
        return rq_gguf_destination_check(&destination, error);

    rq_error why;
    if (!check_finished((rq_laid_out *)artifact, first, &why, error))
        return false;
    if (conversion->was_finished)
        return true;
    destination.force = true; /* so that what --force would not help with is said first */
    return rq_gguf_destination_check(&destination, error) &&
           (conversion->force ||
            rq_fail(error, "%s: exists (%s); choose another path, or --force to replace it", first,
                    why.message));
}

/* Unless some of their bytes are known to be right, the files start anew, and so as zeros. */
static bool prepare(rq_artifact *artifact, const rq_journal *journal, rq_error *error) {
    const rq_laid_out *self = (rq_laid_out *)artifact;
    const rq_gguf_destination destination = destination_of(artifact);
    rq_names kept = {0};
    for (size_t i = 0; rq_journal_count(journal) && i < self->plan->file_count; i++)
        if (!rq_names_add(&kept, &artifact->arena, self->plan->files[i].name, error))
            return false;
    rq_names_sort(&kept);
    return rq_gguf_destination_prepare(&destination, &artifact->staging, &kept,
                                       rq_export_bytes(self->plan), error) &&
           rq_export_files_create(&self->files, error);
}

/* The record leaves out a hash of zero, which would change its size. */
static bool land(rq_artifact *artifact, const rq_journal *journal, rq_error *error) {
    rq_laid_out *self = (rq_laid_out *)artifact;
    const rq_gguf_destination destination = destination_of(artifact);
    (void)journal;
    const uint64_t *hashes = rq_laid_out_complete(self, error);
    self->plan->gguf->plan_xxh3 = artifact->key | 1;
    self->plan->gguf->recipe.fingerprint =
        rq_plan_fingerprint(artifact->plan, 0, artifact->plan->tensor_count) | 1;
    if (!hashes || !rq_gguf_place(self->plan, error))
        return false;
    if (!rq_export_files_finish(&self->files, error) ||
        !rq_gguf_seal_files(&self->files, hashes, error))
        return false;
    return rq_gguf_destination_commit(&destination, &artifact->staging, error);
}

const rq_artifact_kind rq_gguf_artifact = {
    RQ_LAID_OUT_MEMBERS,
    .open = rq_laid_out_open,
    .check_destination = check_destination,
    .prepare = prepare,
    .land = land,
};
