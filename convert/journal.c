#include "convert/journal.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/parallel.h"
#include "convert/artifact/artifact.h"
#include "convert/fingerprint.h"
#include "formats/gguf/imatrix.h"
#include "runtime/corpus.h"

/* A record is one of the first, and one of the second for each tensor. Only the release that
 * wrote it reads it, so it is stored as it lies in memory. */
struct rq_file_record {
    uint64_t seal; /* the hash of the rest, seeded with the file's key */
    uint64_t stamp, fingerprint, bytes, xxh3;
};

struct rq_tensor_record {
    uint64_t xxh3[RQ_MAX_PARTS], fingerprint;
    rq_stats stats;
    char encoding[32]; /* which differs from the plan's where the values did not fit */
};

static size_t first_tensor(const rq_journal *journal, size_t file) {
    return (size_t)(journal->plan->files[file].tensors - journal->plan->tensors);
}

static struct rq_tensor_record *tensors_of(const rq_journal *journal, size_t file, size_t *size) {
    *size = journal->plan->files[file].count * sizeof *journal->tensors;
    return journal->tensors + first_tensor(journal, file);
}

static char *record_path(const rq_journal *journal, size_t file, rq_arena *arena, rq_error *error) {
    return rq_arena_printf(arena, error, "%s/%s.record", journal->folder,
                           journal->plan->files[file].name);
}

static uint64_t seal_of(const rq_journal *journal, size_t file) {
    struct rq_file_record unsealed = journal->files[file];
    unsealed.seal = journal->keys[file];
    size_t size;
    const struct rq_tensor_record *tensors = tensors_of(journal, file, &size);
    return XXH3_64bits_withSeed(tensors, size, XXH3_64bits(&unsealed, sizeof unsealed)) | 1;
}

static uint64_t hash_choices(const rq_plan *plan, size_t first, size_t count, uint64_t hash) {
    for (size_t i = first; i < first + count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        hash = rq_hash_text(hash + plan->origins[i].kept, tensor->name);
        hash = rq_hash_text(hash, rq_metadata_label(tensor->encoding, &tensor->shape).text);
        hash = rq_hash_text(hash, rq_encoding_label(plan->origins[i].tensor->encoding).text);
    }
    return hash;
}

/* A calibrated layer depends on the text, the device, the config and the layers before it. */
static bool hash_calibration(rq_journal *journal, uint64_t *hash, const rq_observer *observer,
                             rq_error *error) {
    const rq_plan *plan = journal->plan;
    const rq_side_source sides = rq_checkpoint_sides(plan->source);
    const rq_tokens *tokens = &plan->corpus->tokens;
    rq_progress progress =
        rq_progress_begin(observer, "hashing", rq_checkpoint_bytes(plan->source));
    rq_side_file config;
    uint64_t values;
    if (!rq_side_read(&sides, "config.json", RQ_MAX_JSON_BYTES, &journal->arena, &config, error) ||
        !rq_source_fingerprint(plan, journal->artifact->feeds, 0, plan->tensor_count, &progress,
                               &values, error))
        return false;
    enum { SOLVER_REVISION = 4 }; /* raise it with a change of method, so that two never mix */
    const uint64_t facts[] = {SOLVER_REVISION,
                              values,
                              plan->corpus->window,
                              plan->gpu != NULL,
                              XXH3_64bits(config.data, config.size),
                              XXH3_64bits(tokens->ids, tokens->count * sizeof *tokens->ids)};
    *hash =
        hash_choices(plan, 0, plan->tensor_count, XXH3_64bits_withSeed(facts, sizeof facts, *hash));
    return true;
}

static bool make_keys(rq_journal *journal, const rq_observer *observer, rq_error *error) {
    const rq_plan *plan = journal->plan;
    const rq_recipe *recipe = plan->recipe;
    uint64_t common = rq_hash_text(
        rq_hash_text(journal->artifact->key + recipe->compress, rq_version()), recipe->method_name);
    if (plan->imatrix)
        common = XXH3_64bits_withSeed(&plan->imatrix->xxh3, sizeof(uint64_t), common);
    if (plan->corpus && !hash_calibration(journal, &common, observer, error))
        return false;
    for (size_t i = 0; i < plan->file_count; i++)
        journal->keys[i] =
            hash_choices(plan, first_tensor(journal, i), plan->files[i].count, common);

    /* Merged, a bit and its complement are both set only where two members differ. */
    const uint64_t all = XXH3_64bits(journal->keys, plan->file_count * sizeof *journal->keys);
    uint64_t votes[] = {all, ~all};
    return rq_team_merge(journal->team, votes, sizeof votes, error) &&
           (!(votes[0] & votes[1]) ||
            rq_fail(error, "the ranks disagree on the plan: each needs the same source, options "
                           "and version of requant"));
}

static bool adopt(rq_journal *journal, size_t file, const rq_observer *observer, rq_error *error) {
    const rq_planned_file *planned = &journal->plan->files[file];
    const struct rq_tensor_record *records = journal->tensors + first_tensor(journal, file);
    for (size_t i = 0; i < planned->count; i++) {
        rq_listed_tensor *tensor = &planned->tensors[i];
        const rq_encoding planned_encoding = tensor->encoding;
        if (!rq_encoding_parse(records[i].encoding, &tensor->encoding, error))
            return false;
        if (!rq_encoding_equal(tensor->encoding, planned_encoding)) {
            rq_warn(observer, "%s is kept as %s: its values do not fit %s", tensor->name,
                    records[i].encoding, rq_encoding_label(planned_encoding).text);
            planned->origins[i].kept = true;
        }
        memcpy(tensor->xxh3, records[i].xxh3, sizeof tensor->xxh3);
        tensor->stats = records[i].stats;
        planned->origins[i].fingerprint = records[i].fingerprint;
    }
    return true;
}

bool rq_journal_gather(rq_journal *journal, const rq_observer *observer, rq_error *error) {
    const rq_plan *plan = journal->plan;
    bool ok = rq_team_merge(journal->team, journal->files,
                            plan->file_count * sizeof *journal->files, error) &&
              rq_team_merge(journal->team, journal->tensors,
                            plan->tensor_count * sizeof *journal->tensors, error);
    for (size_t i = 0; ok && i < plan->file_count; i++)
        ok = !rq_journal_has(journal, i) || adopt(journal, i, observer, error);
    return ok;
}

static void forget(rq_journal *journal, size_t file) {
    size_t size;
    struct rq_tensor_record *tensors = tensors_of(journal, file, &size);
    memset(tensors, 0, size);
    journal->files[file] = (struct rq_file_record){0};
}

struct recovery {
    rq_journal *journal;
    size_t first;
    rq_progress progress;
};

/* Each of these three clears `*valid` at a mismatch. A failure to read is an error instead, since
 * it may pass, and says nothing against the file. */
static bool read_record(rq_journal *journal, size_t file, const char *path, bool *valid,
                        rq_error *error) {
    struct rq_file_record *record = &journal->files[file];
    size_t size;
    struct rq_tensor_record *tensors = tensors_of(journal, file, &size);
    rq_file stored;
    if (!rq_file_stat(&stored, path, error))
        return false;
    *valid = stored.size == sizeof *record + size;
    if (*valid && !(rq_file_read(&stored, 0, sizeof *record, record, error) &&
                    rq_file_read(&stored, sizeof *record, size, tensors, error)))
        return false;
    *valid = *valid && record->seal == seal_of(journal, file);
    return true;
}

static bool check_source(const rq_journal *journal, size_t file, bool *valid, rq_error *error) {
    const struct rq_file_record *record = &journal->files[file];
    uint64_t fingerprint = record->fingerprint;
    const bool ok = record->stamp == journal->stamp || journal->plan->corpus ||
                    rq_source_fingerprint(
                        journal->plan, journal->artifact->feeds, first_tensor(journal, file),
                        journal->plan->files[file].count, &(rq_progress){0}, &fingerprint, error);
    *valid = fingerprint == record->fingerprint;
    return ok;
}

static bool check_artifact(const rq_journal *journal, size_t file, bool *valid, rq_error *error) {
    const rq_listed_file listed = rq_journal_listing(journal, file);
    return journal->artifact->kind->holds(journal->artifact, file, &listed, valid, error);
}

static uint64_t planned_bytes(const void *plan, size_t file) {
    return rq_planned_file_bytes(&((const rq_plan *)plan)->files[file]);
}

static bool recover_file(void *context, size_t index, rq_error *error) {
    struct recovery *recovery = context;
    rq_journal *journal = recovery->journal;
    const size_t file = recovery->first + index;
    rq_arena arena = {0};
    const char *record = record_path(journal, file, &arena, error);
    bool ok = record, valid = ok && rq_exists(record);
    ok = ok && (!valid || read_record(journal, file, record, &valid, error));
    ok = ok && (!valid || check_source(journal, file, &valid, error));
    ok = ok && (!valid || check_artifact(journal, file, &valid, error));
    if (!ok || !valid)
        forget(journal, file);
    rq_arena_free(&arena);
    return ok && rq_progress_add(&recovery->progress, planned_bytes(journal->plan, file), error);
}

/* Calibration goes on from the start of the first layer that lacks a file. */
static void keep_leading_layers(rq_journal *journal) {
    const rq_plan *plan = journal->plan;
    size_t end = 0;
    while (end < plan->file_count && rq_journal_has(journal, end))
        end++;
    while (end && end < plan->file_count && plan->files[end - 1].layer == plan->files[end].layer)
        end--;
    for (size_t i = end; i < plan->file_count; i++)
        forget(journal, i);
}

bool rq_journal_open(rq_journal *journal, const rq_artifact *artifact, const char *folder,
                     rq_error *error) {
    const rq_plan *plan = artifact->plan;
    const rq_team *team = artifact->team;
    const rq_observer *observer = artifact->observer;
    *journal = (rq_journal){.artifact = artifact, .plan = plan, .team = team, .folder = folder};
    rq_arena *arena = &journal->arena;
    journal->keys = rq_arena_alloc(arena, plan->file_count, sizeof *journal->keys, error);
    journal->files = rq_arena_alloc(arena, plan->file_count, sizeof *journal->files, error);
    journal->tensors = rq_arena_alloc(arena, plan->tensor_count, sizeof *journal->tensors, error);
    if (!journal->keys || !journal->files || !journal->tensors ||
        !rq_source_stamp(plan->source, &journal->stamp, error) ||
        !make_keys(journal, observer, error))
        return false;
    const rq_portion portion = rq_team_portion(team, plan->file_count, planned_bytes, plan);
    struct recovery recovery = {journal, portion.first,
                                rq_progress_begin(observer, "checking", portion.weight)};
    if (!rq_parallel_for(portion.end - portion.first, recover_file, &recovery, error))
        return false;
    if (plan->corpus)
        keep_leading_layers(journal);
    return rq_journal_gather(journal, observer, error);
}

void rq_journal_close(rq_journal *journal) {
    rq_arena_free(&journal->arena);
}

bool rq_journal_has(const rq_journal *journal, size_t file) {
    return journal->files[file].seal;
}

size_t rq_journal_count(const rq_journal *journal) {
    size_t count = 0;
    for (size_t i = 0; journal->files && i < journal->plan->file_count; i++)
        count += rq_journal_has(journal, i);
    return count;
}

rq_listed_file rq_journal_listing(const rq_journal *journal, size_t file) {
    const struct rq_file_record *record = &journal->files[file];
    return (rq_listed_file){journal->plan->files[file].name, record->bytes, record->xxh3};
}

static bool write_record(const rq_journal *journal, size_t file, const char *path,
                         rq_error *error) {
    const struct rq_file_record *record = &journal->files[file];
    size_t size;
    const struct rq_tensor_record *tensors = tensors_of(journal, file, &size);
    const int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (fd < 0)
        return rq_fail_errno(error, path, "create");
    const bool ok = rq_write_at(fd, path, 0, sizeof *record, record, error) &&
                    rq_write_at(fd, path, sizeof *record, size, tensors, error);
    close(fd);
    return ok;
}

bool rq_journal_add(rq_journal *journal, size_t file, const rq_listed_file *listed,
                    rq_error *error) {
    const rq_planned_file *planned = &journal->plan->files[file];
    const size_t first = first_tensor(journal, file);
    for (size_t i = 0; i < planned->count; i++) {
        const rq_listed_tensor *tensor = &planned->tensors[i];
        struct rq_tensor_record *record = &journal->tensors[first + i];
        memcpy(record->xxh3, tensor->xxh3, sizeof record->xxh3);
        record->fingerprint = planned->origins[i].fingerprint;
        record->stats = tensor->stats;
        snprintf(record->encoding, sizeof record->encoding, "%.31s",
                 rq_encoding_label(tensor->encoding).text);
    }
    journal->files[file] = (struct rq_file_record){
        0, journal->stamp, rq_plan_fingerprint(journal->plan, first, planned->count), listed->bytes,
        listed->xxh3};
    journal->files[file].seal = seal_of(journal, file);

    rq_arena arena = {0};
    const char *path = record_path(journal, file, &arena, error);
    const bool ok = path && write_record(journal, file, path, error);
    rq_arena_free(&arena);
    return ok;
}
