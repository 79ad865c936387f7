#include "verify/export_integrity.h"

#include <string.h>

#include "base/hash.h"
#include "formats/output/destination.h"

/* A shard that is gone, or that training has saved over, is for the reader to judge. */
static bool check_shard(rq_report *report, const char *directory, const char *name,
                        const char *digits, rq_error *error) {
    rq_failure failure = {.check = "hash", .file = rq_arena_strdup(&report->arena, name, error)};
    const char *path = failure.file ? rq_path_join(&report->arena, directory, name, error) : NULL;
    if (!path || !rq_is_exported_shard(path))
        return path;
    rq_file file;
    uint64_t hash;
    if (!rq_file_stat(&file, path, error) ||
        !rq_hash_extent(&file, 0, file.size, &hash, NULL, error))
        return false;
    report->file_count++;
    return strcmp(digits, rq_hash_label(hash).text) == 0 ||
           rq_report_failure(report, failure, error,
                             "%s: damaged: its hash is not the one in " RQ_EXPORT_RECORD, path);
}

bool rq_verify_export(rq_report *report, const char *path, const rq_observer *observer,
                      rq_error *error) {
    cJSON *record = NULL;
    if (!rq_is_directory(path))
        return true;
    bool ok = rq_json_load_optional(path, RQ_EXPORT_RECORD, &record, error);
    const cJSON *shard;
    cJSON_ArrayForEach(shard, rq_json_get(record, RQ_SHARD_MARK)) {
        const char *name = cJSON_GetStringValue(shard);
        const char *digits =
            name ? rq_json_string(rq_json_get(record, RQ_EXPORT_HASHES), name) : NULL;
        if (ok && digits && rq_is_plain_name(name))
            ok = rq_proceed(observer, error) && check_shard(report, path, name, digits, error);
    }
    /* Only a whole set of hashes vouches for the model. */
    if (report->file_count != (size_t)cJSON_GetArraySize(rq_json_get(record, RQ_SHARD_MARK)))
        report->file_count = 0;
    cJSON_Delete(record);
    return ok;
}
