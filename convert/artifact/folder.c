/* A model for vLLM or MLX: how it is known again, completed and moved into place. */
#include <string.h>

#include "base/hash.h"
#include "convert/artifact/laid_out.h"
#include "convert/export/record.h"
#include "convert/fingerprint.h"
#include "formats/output/destination.h"
#include "formats/tensor_json.h"
#include "runtime/corpus.h"

static const uint64_t *hash_files(rq_laid_out *self, const char *directory, rq_error *error) {
    rq_arena *arena = &self->artifact.arena;
    uint64_t *hashes = rq_arena_alloc(arena, self->plan->file_count, sizeof *hashes, error);
    for (size_t i = 0; hashes && i < self->plan->file_count; i++) {
        const char *path = rq_path_join(arena, directory, self->plan->files[i].name, error);
        rq_file file;
        if (!path || !rq_file_stat(&file, path, error) ||
            !rq_hash_extent(&file, 0, file.size, &hashes[i], NULL, error))
            return NULL;
    }
    return hashes;
}

/* The heads tell neither the side files nor how the codes were chosen. */
static bool open_folder(rq_artifact *artifact, rq_error *error) {
    const rq_plan *plan = artifact->plan;
    const rq_export_plan *files = &artifact->conversion->files;
    if (!rq_laid_out_open(artifact, error))
        return false;
    const uint64_t evidence[] = {plan->corpus ? plan->corpus->xxh3 : 0,
                                 plan->corpus ? plan->corpus->window : 0,
                                 plan->imatrix ? plan->imatrix->xxh3 : 0};
    uint64_t key = rq_hash_text(XXH3_64bits_withSeed(evidence, sizeof evidence, artifact->key),
                                plan->recipe->method_name);
    for (size_t i = 0; i < plan->tensor_count; i++)
        key = rq_hash_text(key, rq_encoding_label(plan->tensors[i].encoding).text);
    for (const rq_export_file *file = files->files; file < files->files + files->file_count;
         file++) {
        uint64_t hash = 0;
        if (file->copy_of && !rq_side_copy(file->copy_of, NULL, NULL, &hash, error))
            return false;
        key = rq_hash_text(key ^ hash, file->name);
    }
    artifact->key = key;
    return true;
}

static bool has_hash(const cJSON *object, const char *key, uint64_t hash) {
    return rq_json_string_is(object, key, rq_hash_label(hash).text);
}

/* The cheapest test comes first. Unless it `was_finished`, `why` has the reason. */
static bool compare_record(rq_laid_out *self, const cJSON *record, rq_error *why, rq_error *error) {
    rq_artifact *artifact = &self->artifact;
    const rq_plan *plan = artifact->plan;
    const cJSON *sqnr = rq_json_get(record, "sqnr_db"),
                *largest = rq_json_get(record, "max_abs_error");
    rq_fail(why, "it is not this source in this recipe");
    if (!has_hash(record, "plan", artifact->key) ||
        (size_t)cJSON_GetArraySize(sqnr) != plan->tensor_count ||
        cJSON_GetArraySize(largest) != cJSON_GetArraySize(sqnr))
        return true;
    const uint64_t *hashes = hash_files(self, artifact->conversion->destination, why);
    if (!hashes)
        return true;
    for (size_t i = 0; i < self->plan->file_count; i++)
        if (!has_hash(rq_json_get(record, RQ_EXPORT_HASHES), self->plan->files[i].name, hashes[i]))
            return !rq_fail(why, "%s has changed", self->plan->files[i].name);

    rq_progress progress =
        rq_progress_begin(artifact->observer, "comparing", rq_checkpoint_bytes(plan->source));
    uint64_t fingerprint;
    if (!rq_source_fingerprint(plan, artifact->feeds, 0, plan->tensor_count, &progress,
                               &fingerprint, error))
        return false;
    rq_fail(why, "the source's weights have changed since it was converted");
    if (!has_hash(record, "fingerprint", fingerprint))
        return true;
    sqnr = sqnr->child, largest = largest->child;
    for (size_t i = 0; i < plan->tensor_count; i++, sqnr = sqnr->next, largest = largest->next)
        plan->tensors[i].stats = rq_stats_from_json(sqnr, largest);
    artifact->conversion->was_finished = true;
    return true;
}

/* The plan only bounds the record's size. */
static bool count_bytes(rq_artifact *artifact, const char *directory, rq_error *error) {
    const char *path = rq_path_join(&artifact->arena, directory, RQ_EXPORT_RECORD, error);
    rq_file record;
    if (!path || !rq_file_stat(&record, path, error))
        return false;
    artifact->conversion->file_bytes = rq_export_bytes(&artifact->conversion->files) + record.size;
    return true;
}

/* --force converts anew, unless it is itself the rerun: a kill may have come after the move. */
static bool check_destination(rq_artifact *artifact, rq_error *error) {
    const rq_conversion *conversion = artifact->conversion;
    const char *destination = conversion->destination;
    artifact->staging.check = rq_destination_check_export;
    if (rq_destination_has(destination, RQ_EXPORT_RECORD) &&
        (artifact->staging.interrupted || !conversion->force)) {
        rq_error why;
        cJSON *record = NULL;
        const bool ok = !rq_json_load_optional(destination, RQ_EXPORT_RECORD, &record, &why) ||
                        compare_record((rq_laid_out *)artifact, record, &why, error);
        cJSON_Delete(record);
        if (!ok || conversion->was_finished)
            return ok && count_bytes(artifact, destination, error);
        if (!conversion->force)
            return rq_fail(error,
                           "%s: not empty (%s); choose another path, or --force to replace it",
                           destination, why.message);
    }
    return rq_destination_check_export(destination, conversion->force, error);
}

/* Unless some of their bytes are known to be right, the shards start anew. */
static bool prepare(rq_artifact *artifact, const rq_journal *journal, rq_error *error) {
    const rq_laid_out *self = (rq_laid_out *)artifact;
    rq_names kept = {0};
    for (size_t i = 0; rq_journal_count(journal) && i < self->plan->file_count; i++)
        if (self->plan->files[i].is_shard &&
            !rq_names_add(&kept, &artifact->arena, self->plan->files[i].name, error))
            return false;
    const uint64_t needed =
        rq_staging_bytes_to_add(&artifact->staging, &kept, rq_export_bytes(self->plan));
    rq_names_sort(&kept);
    return rq_staging_prepare(&artifact->staging, &kept, needed, error) &&
           rq_export_files_create(&self->files, error);
}

/* The errors are in the order of the plan's tensors. */
static const char *record_text(rq_laid_out *self, const uint64_t *hashes, rq_error *error) {
    const rq_plan *plan = self->artifact.plan;
    rq_json_builder json = rq_record_begin(self->plan);
    cJSON *files = rq_json_add_object(&json, json.root, RQ_EXPORT_HASHES);
    for (size_t i = 0; i < self->plan->file_count; i++)
        rq_json_add_string(&json, files, self->plan->files[i].name, rq_hash_label(hashes[i]).text);
    rq_json_add_string(&json, json.root, "plan", rq_hash_label(self->artifact.key).text);
    rq_json_add_string(&json, json.root, "fingerprint",
                       rq_hash_label(rq_plan_fingerprint(plan, 0, plan->tensor_count)).text);
    cJSON *sqnr = rq_json_add_array(&json, json.root, "sqnr_db");
    cJSON *largest = rq_json_add_array(&json, json.root, "max_abs_error");
    for (size_t i = 0; i < plan->tensor_count; i++) {
        rq_json_add_number(&json, sqnr, NULL, rq_sqnr_db(&plan->tensors[i].stats));
        rq_json_add_number(&json, largest, NULL, rq_max_abs_error(&plan->tensors[i].stats));
    }
    return rq_json_finish(&json, false, &self->artifact.arena, error);
}

static bool land(rq_artifact *artifact, const rq_journal *journal, rq_error *error) {
    rq_laid_out *self = (rq_laid_out *)artifact;
    (void)journal;
    if (!rq_laid_out_complete(self, error) || !rq_export_files_finish(&self->files, error))
        return false;
    const uint64_t *hashes = hash_files(self, artifact->folder, error);
    const char *text = hashes ? record_text(self, hashes, error) : NULL;
    const char *path =
        text ? rq_path_join(&artifact->arena, artifact->folder, RQ_EXPORT_RECORD, error) : NULL;
    if (!path || !rq_write_new(path, text, strlen(text), error))
        return false;
    return count_bytes(artifact, artifact->folder, error) &&
           rq_staging_commit(&artifact->staging, artifact->observer, error);
}

const rq_artifact_kind rq_folder_artifact = {
    RQ_LAID_OUT_MEMBERS, .open = open_folder, .check_destination = check_destination,
    .prepare = prepare,  .land = land,
};
