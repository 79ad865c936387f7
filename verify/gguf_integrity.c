#include "verify/gguf_integrity.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "verify/gguf_changes.h"

static rq_failure failure_in(const char *check, const rq_file *file) {
    return (rq_failure){check, .file = rq_path_name(file->path)};
}

static bool are_zeros(const rq_file *file, uint64_t start, uint64_t end, bool *zeros,
                      rq_error *error) {
    static const char none[4096];
    char bytes[sizeof none];
    *zeros = true;
    for (end = rq_min(end, file->size); *zeros && start < end; start += sizeof bytes) {
        const size_t size = rq_min(end - start, sizeof bytes);
        if (!rq_file_read(file, start, size, bytes, error))
            return false;
        *zeros = memcmp(bytes, none, size) == 0;
    }
    return true;
}

/* The reader has seen to it that nothing but padding lies between the tensors. */
static bool check_padding(rq_report *report, const rq_gguf_header *header, rq_error *error) {
    const rq_file *file = &header->file;
    uint64_t padded = 0;
    for (size_t i = 0; i <= header->tensor_count; i++) {
        const rq_tensor *tensor = i ? &header->tensors[i - 1] : NULL;
        const uint64_t end = tensor ? tensor->parts[0].offset + rq_gguf_data_bytes(tensor)
                                    : rq_gguf_table_end(header);
        padded = rq_round_up(end, rq_gguf_alignment(header));
        rq_failure failure = failure_in("hash", file);
        failure.tensor = tensor ? tensor->name : NULL;
        bool zeros;
        if (!are_zeros(file, end, padded, &zeros, error))
            return false;
        if (!zeros && !rq_report_failure(report, failure, error,
                                         "%s: damaged: the padding after %s is not zeros",
                                         file->path, tensor ? tensor->name : "its header"))
            return false;
    }
    const rq_failure failure = {"size", rq_path_name(file->path), .measured = true,
                                .value = (double)file->size, .limit = (double)padded};
    return file->size == padded ||
           rq_report_failure(report, failure, error,
                             "%s: it has %" PRIu64 " bytes, and should have %" PRIu64, file->path,
                             file->size, padded);
}

/* No program writes the other shards again and leaves the first as it was. */
static bool check_shards(rq_report *report, const rq_gguf_digests *recorded,
                         const rq_gguf_digests *found, rq_error *error) {
    rq_gguf_header *const *headers = report->record.shards.headers;
    if (recorded->headers[0] != found->headers[0])
        return true;
    for (size_t i = 1; i < rq_min(recorded->shard_count, found->shard_count); i++)
        if (recorded->headers[i] != found->headers[i] &&
            !rq_report_failure(report, failure_in("hash", &headers[i]->file), error,
                               "%s: its header is damaged, or it was not written with %s",
                               headers[i]->file.path, rq_path_name(headers[0]->file.path)))
            return false;
    return true;
}

static bool check_hashes(rq_report *report, const rq_gguf_digests *recorded,
                         const rq_observer *observer, rq_error *error) {
    const rq_gguf_shards *shards = &report->record.shards;
    rq_arena *arena = &report->arena;
    rq_gguf_digests found;
    if (!rq_gguf_digest_headers(&found, shards, arena, error))
        return false;
    const uint64_t *hashes = rq_gguf_hash_tensors(shards, report->team, observer, arena, error);
    if (!hashes)
        return false;
    for (size_t i = 0; i < found.tensors.count; i++)
        found.tensors.items[i].content = hashes[i];

    for (size_t i = 0; i < shards->count; i++)
        if (!check_padding(report, shards->headers[i], error))
            return false;
    if (!check_shards(report, recorded, &found, error) ||
        !rq_judge_changes(report, recorded, &found, error))
        return false;
    report->file_count = report->changes ? 0 : shards->count;
    return true;
}

/* Looks for the record in a file whose header cannot be followed to it. */
static bool holds_mark(const char *path) {
    enum { OVERLAP = sizeof RQ_GGUF_DIGESTS_MARK - 1, FURTHEST = 64 << 20 };
    char bytes[32 << 10];
    rq_file file;
    rq_error ignored;
    bool found = false, ok = rq_file_stat(&file, path, &ignored);
    for (size_t at = 0; ok && !found && at < rq_min(file.size, FURTHEST);
         at += sizeof bytes - OVERLAP) {
        const size_t size = rq_min(file.size - at, sizeof bytes);
        ok = rq_file_read(&file, at, size, bytes, &ignored);
        found = ok && memmem(bytes, size, RQ_GGUF_DIGESTS_MARK, OVERLAP);
    }
    return found;
}

/* That fails a check if the model is one of ours. Any other is left to its reader to refuse. */
static bool judge_unreadable(rq_report *report, const char *path, const rq_error *cause,
                             rq_error *error) {
    report->record = (rq_gguf_record){0};
    char *first = rq_arena_strdup(&report->arena, path, error);
    if (!first)
        return false;
    if (rq_names_a_shard(rq_path_name(first)))
        sprintf(first + strlen(first) - strlen("00001-of-00002.gguf"), "00001%s",
                path + strlen(path) - strlen("-of-00002.gguf"));
    return !holds_mark(first) || rq_report_failure(report, (rq_failure){.check = "unreadable"},
                                                   error, "%s", cause->message);
}

bool rq_verify_gguf(rq_report *report, const char *path, const rq_observer *observer,
                    rq_error *error) {
    rq_error cause;
    errno = 0;
    if (!rq_gguf_read_record(&report->record, path, &report->arena, &cause))
        return errno == ENOMEM ? rq_fail_memory(error)
                               : judge_unreadable(report, path, &cause, error);

    const rq_gguf_header *first = report->record.shards.headers[0];
    rq_gguf_digests recorded;
    if (!rq_gguf_read_digests(&recorded, first, &report->arena, error))
        return false;
    if (recorded.is_damaged)
        return rq_report_failure(report, failure_in("hash", &first->file), error,
                                 "%s: the key " RQ_GGUF_DIGESTS_KEY " is damaged",
                                 first->file.path);
    return !recorded.words || check_hashes(report, &recorded, observer, error);
}
