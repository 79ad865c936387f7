#include "verify/integrity.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "base/arith.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "formats/directory/chunks.h"
#include "formats/directory/directory.h"
#include "formats/directory/manifest.h"
#include "formats/gguf/gguf.h"
#include "formats/hf/hub_cache.h"
#include "formats/hf/safetensors.h"
#include "verify/export_integrity.h"
#include "verify/gguf_changes.h"
#include "verify/gguf_integrity.h"

struct job {
    rq_report *report;
    const char *directory;
    rq_manifest manifest;
    rq_chunk_cache *cache; /* of a compressed model */
    rq_progress progress;
    size_t first; /* of this member's files */
    bool *faulty; /* by file */
};

struct hashes {
    rq_arena *arena;
    rq_file file;
    rq_safetensors header; /* empty for a side file, or where it is too damaged to read */
    uint64_t *entries;     /* of each in the header */
    uint64_t whole;
};

static int by_offset(const void *left, const void *right) {
    const rq_entry *a = *(const rq_entry *const *)left, *b = *(const rq_entry *const *)right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static bool hash_file(struct hashes *hashes, const rq_file *file, rq_progress *progress,
                      rq_arena *arena, rq_error *error) {
    const rq_safetensors *header = &hashes->header;
    const rq_entry **order = rq_arena_alloc(arena, header->count, sizeof(rq_entry *), error);
    hashes->entries = rq_arena_alloc(arena, header->count, sizeof(uint64_t), error);
    if (!order || !hashes->entries)
        return false;
    for (size_t i = 0; i < header->count; i++)
        order[i] = &header->entries[i];
    qsort(order, header->count, sizeof(rq_entry *), by_offset);

    rq_hasher whole = {0};
    const uint64_t data_start = header->count ? order[0]->offset : file->size;
    bool ok = rq_hash_extent(file, 0, data_start, &(uint64_t){0}, &whole, error) &&
              rq_progress_add(progress, data_start, error);
    for (size_t i = 0; ok && i < header->count; i++)
        ok = rq_hash_extent(file, order[i]->offset, order[i]->bytes,
                            &hashes->entries[order[i] - header->entries], &whole, error) &&
             rq_progress_add(progress, order[i]->bytes, error);
    hashes->whole = rq_hasher_digest(&whole);
    return ok;
}

/* The file has just been read, so a failure is either damage or a lack of memory. */
static bool check_inflated(const rq_listed_tensor *listed, const struct hashes *hashes,
                           rq_chunk_cache *cache, bool *damaged, rq_error *error) {
    rq_tensor tensor = {listed->name, listed->shape, listed->encoding, .xxh3 = listed->xxh3};
    errno = 0;
    *damaged =
        hashes->header.count &&
        rq_chunks_attach(&tensor, &hashes->header, &hashes->file, cache, hashes->arena, error) &&
        !rq_check_tensor(&tensor, error);
    return errno != ENOMEM || rq_fail_memory(error);
}

/* A part that the header lacks is left to the file's hash, or to the directory's reader. */
static bool is_damaged(const rq_listed_tensor *tensor, const struct hashes *hashes) {
    for (int part = 0; hashes->header.count && part < rq_part_count(tensor->encoding); part++) {
        const char *suffix = rq_part_of(tensor->encoding, part, 0).suffix;
        const rq_entry *entry = rq_safetensors_find(&hashes->header, tensor->name, suffix);
        if (entry && hashes->entries[entry - hashes->header.entries] != tensor->xxh3[part])
            return true;
    }
    return false;
}

static bool compare_hashes(struct job *job, const rq_listed_file *listed, const char *path,
                           const struct hashes *hashes, rq_error *error) {
    size_t count, damaged = 0;
    const rq_listed_tensor *tensors = rq_manifest_tensors_in(&job->manifest, listed->name, &count);
    bool *faulty = &job->faulty[listed - job->manifest.files];
    rq_failure failure = {.check = "hash", .file = listed->name};
    for (size_t i = 0; i < count; i++) {
        bool differs = !job->cache && is_damaged(&tensors[i], hashes);
        if (job->cache && !check_inflated(&tensors[i], hashes, job->cache, &differs, error))
            return false;
        if (!differs)
            continue;
        damaged++;
        failure.tensor = tensors[i].name;
        if (!rq_report_failure(job->report, failure, error,
                               "%s: %s is damaged: its hash is not the manifest's", path,
                               failure.tensor))
            return false;
    }
    *faulty = damaged || hashes->whole != listed->xxh3;
    return damaged || !*faulty ||
           rq_report_failure(job->report, failure, error,
                             "%s: damaged: its hash is not the manifest's", path);
}

/* A header too damaged to read is left to the file's hash. A lack of memory says nothing of it. */
static bool read_header(struct hashes *hashes, rq_error *error) {
    errno = 0;
    if (rq_safetensors_read(&hashes->header, &hashes->file, error))
        return true;
    rq_safetensors_free(&hashes->header);
    return errno != ENOMEM;
}

static bool check_file(struct job *job, const rq_listed_file *listed, struct hashes *hashes,
                       rq_arena *arena, rq_error *error) {
    const char *path = rq_path_join(arena, job->directory, listed->name, error);
    rq_file file;
    rq_error cause;
    if (!path)
        return false;
    job->faulty[listed - job->manifest.files] = true; /* until its hashes match */
    if (!rq_file_stat(&file, path, &cause))
        return rq_report_failure(job->report,
                                 (rq_failure){.check = "missing", .file = listed->name}, error,
                                 "%s", cause.message);
    if (file.size != listed->bytes) {
        const rq_failure failure = {"size", listed->name, .measured = true,
                                    .value = (double)file.size, .limit = (double)listed->bytes};
        return rq_report_failure(job->report, failure, error,
                                 "%s: it has %" PRIu64 " bytes, and should have %" PRIu64, path,
                                 file.size, listed->bytes);
    }
    hashes->file = file;
    return (!rq_is_weights_name(listed->name) || read_header(hashes, error)) &&
           hash_file(hashes, &file, &job->progress, arena, error) &&
           compare_hashes(job, listed, path, hashes, error);
}

static bool check_file_at(struct job *job, size_t index, rq_error *error) {
    rq_arena arena = {0};
    struct hashes hashes = {.arena = &arena};
    const bool ok = check_file(job, &job->manifest.files[index], &hashes, &arena, error);
    rq_safetensors_free(&hashes.header);
    rq_arena_free(&arena);
    return ok;
}

static bool check_own_file(void *context, size_t index, rq_error *error) {
    struct job *job = context;
    return check_file_at(job, job->first + index, error);
}

static uint64_t listed_bytes(const void *manifest, size_t file) {
    return ((const rq_manifest *)manifest)->files[file].bytes;
}

/* Damage is rare, so each member looks for itself at what another has found. */
static bool check_files(struct job *job, const rq_observer *observer, rq_error *error) {
    const rq_team *team = job->report->team;
    const size_t count = job->manifest.file_count;
    const rq_portion own = rq_team_portion(team, count, listed_bytes, &job->manifest);
    job->first = own.first;
    job->progress = rq_progress_begin(observer, "hashing", own.weight);
    bool ok = (job->faulty = rq_arena_alloc(&job->report->arena, count, sizeof(bool), error)) &&
              rq_parallel_for(own.end - own.first, check_own_file, job, error) &&
              rq_team_merge(team, job->faulty, count * sizeof(bool), error);
    for (size_t i = 0; ok && i < count; i++)
        if (job->faulty[i] && (i < own.first || i >= own.end))
            ok = check_file_at(job, i, error) &&
                 (job->faulty[i] || rq_fail(error, "%s: %s reads differently on two ranks",
                                            job->directory, job->manifest.files[i].name));
    return ok;
}

bool rq_verify_files(rq_report *report, const char *path, const rq_observer *observer,
                     rq_error *error) {
    struct job job = {.report = report};
    if (!(path = rq_locate_source(path, &report->arena, error)) ||
        !rq_directory_locate(path, &report->arena, &job.directory, error))
        return false;
    if (!job.directory) {
        bool is_gguf;
        return rq_gguf_recognize(path, &is_gguf, error) &&
               (is_gguf ? rq_verify_gguf : rq_verify_export)(report, path, observer, error);
    }
    const char *manifest = rq_path_join(&report->arena, job.directory, RQ_MANIFEST_NAME, error);
    if (!manifest || !rq_manifest_read(&job.manifest, &report->arena, manifest, error))
        return false;
    if (job.manifest.compressed && !(job.cache = rq_chunk_cache_make(&report->arena, error)))
        return false;
    report->file_count = job.manifest.file_count;
    rq_failure unlisted = {.check = "unlisted"};
    if (!rq_directory_check_listing(job.directory, &job.manifest, &unlisted.file, &report->arena,
                                    error) &&
        !(unlisted.file && rq_report_failure(report, unlisted, error, "%s", error->message)))
        return false;
    return check_files(&job, observer, error);
}

const rq_failure *rq_first_damage(const rq_report *report) {
    for (size_t i = 0; i < report->failure_count; i++)
        if (strcmp(report->failures[i].check, RQ_EDIT_OR_DAMAGE) != 0)
            return &report->failures[i];
    return NULL;
}

bool rq_require_intact(const rq_team *team, const char *path, const rq_observer *observer,
                       rq_error *error) {
    rq_report report = {.team = team};
    bool ok = rq_verify_files(&report, path, observer, error);
    rq_report_sort(&report);
    const rq_failure *damage = ok ? rq_first_damage(&report) : NULL;
    if (damage)
        ok = rq_fail(error, "%s%s", damage->message,
                     report.changes ? "; if that was meant, take out the hashes with "
                                      "gguf-new-metadata --remove-metadata " RQ_GGUF_DIGESTS_KEY
                                    : "");
    for (size_t i = 0; ok && i < report.failure_count; i++)
        rq_warn(observer, "%s", report.failures[i].message);
    rq_arena_free(&report.arena);
    return ok;
}

bool rq_require_intact_ggufs(const rq_engine *engine, const rq_observer *observer,
                             rq_error *error) {
    const rq_checkpoint *const loaded[] = {engine->model->checkpoint, engine->experts};
    for (size_t i = 0; i < RQ_COUNT(loaded); i++)
        if (loaded[i] && strcmp(loaded[i]->format, "gguf") == 0 &&
            !rq_require_intact(NULL, loaded[i]->path, observer, error))
            return false;
    return true;
}
