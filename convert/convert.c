#include "convert/convert.h"

#include "base/hash.h"
#include "convert/calibration/calibrator.h"
#include "convert/pipeline.h"
#include "formats/destination.h"
#include "formats/staging.h"
#include "verify/integrity.h"

enum { MAX_SIDE_FILE_BYTES = 1 << 30 };

/* Lists the file, unless the source turns out to have none. */
static bool copy_side_file(const rq_checkpoint *source, const char *name, const char *directory,
                           rq_listed_file *files, size_t *count, const rq_observer *observer,
                           rq_error *error) {
    const rq_side_source sides = rq_checkpoint_sides(source);
    rq_arena arena = {0};
    rq_side_file file;
    const char *path = rq_path_join(&arena, directory, name, error);
    bool ok = path && rq_side_read(&sides, name, MAX_SIDE_FILE_BYTES, &arena, &file, error);
    if (ok && file.data) {
        files[(*count)++] = (rq_listed_file){name, file.size, XXH3_64bits(file.data, file.size)};
        ok = rq_write_new(path, file.data, file.size, error);
    } else if (ok && file.why_absent) {
        rq_warn(observer, "%s is left out: %s", name, file.why_absent);
    }
    rq_arena_free(&arena);
    return ok;
}

/* Each file is synced only after the next is written, by when the disk has caught up with it. */
static bool write_weights(const rq_plan *plan, const char *directory, rq_listed_file *listed,
                          const rq_observer *observer, rq_arena *arena, rq_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->file_count; i++)
        for (size_t j = 0; j < plan->files[i].count; j++)
            total += rq_tensor_bytes(plan->files[i].origins[j].tensor);
    rq_progress progress = rq_progress_begin(observer, "converting", total);

    rq_calibrator *calibrator = NULL;
    rq_writer *previous = NULL;
    bool ok =
        !plan->corpus || (calibrator = rq_calibrator_open(plan, plan->corpus, observer, error));
    for (size_t i = 0; ok && i < plan->file_count; i++) {
        const rq_planned_file *file = &plan->files[i];
        const char *path = rq_path_join(arena, directory, file->name, error);
        ok = path && (!calibrator || rq_calibrator_prepare(calibrator, file, error));
        rq_writer *writer = ok ? rq_convert_file(file, path, plan->recipe, &progress, error) : NULL;
        listed[i].name = file->name;
        ok = writer && rq_writer_finish(writer, &listed[i], error) &&
             (!previous || rq_writer_sync(previous, error));
        rq_writer_close(previous);
        previous = writer;
    }
    ok = ok && rq_writer_sync(previous, error);
    rq_writer_close(previous);
    rq_calibrator_close(calibrator);
    return ok;
}

static bool write_directory(const rq_plan *plan, const char *directory, const rq_observer *observer,
                            rq_arena *arena, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_names *sides = &source->side_files;
    rq_listed_file *files =
        rq_arena_alloc(arena, sides->count + plan->file_count, sizeof *files, error);
    const char *path = rq_path_join(arena, directory, RQ_MANIFEST_NAME, error);
    if (!files || !path)
        return false;
    size_t side_count = 0;
    for (size_t i = 0; i < sides->count; i++)
        if (!copy_side_file(source, sides->names[i], directory, files, &side_count, observer,
                            error))
            return false;
    rq_manifest manifest = {
        .compressed = plan->recipe->compress,
        .source_format = source->format,
        .source_name = source->name,
        .preset = plan->recipe->preset,
        .method = plan->corpus ? "calibrated" : plan->recipe->method_name,
        .calibration_tokens = plan->corpus ? plan->corpus->tokens.count : 0,
        .calibration_window = plan->corpus ? plan->corpus->window : 0,
        .calibration_xxh3 = plan->corpus ? plan->corpus->xxh3 : 0,
        .rules = plan->recipe->rule_texts.names,
        .rule_count = plan->recipe->rule_texts.count,
        .files = files,
        .file_count = side_count + plan->file_count,
        .tensors = plan->tensors,
        .tensor_count = plan->tensor_count,
    };
    return write_weights(plan, directory, files + side_count, observer, arena, error) &&
           rq_manifest_write(&manifest, path, error);
}

bool rq_convert(const rq_plan *plan, const char *destination, bool force,
                const rq_observer *observer, rq_error *error) {
    /* Damage in the source would otherwise come out under fresh hashes. */
    if (!rq_destination_check_apart(destination, plan->source, error) ||
        !rq_require_intact(plan->source->path, observer, error))
        return false;
    rq_staging staging;
    rq_arena arena = {0};
    const bool ok = rq_staging_begin(&staging, destination, force, rq_plan_bytes(plan), error) &&
                    write_directory(plan, staging.path, observer, &arena, error) &&
                    rq_staging_commit(&staging, observer, error);
    rq_staging_end(&staging);
    rq_arena_free(&arena);
    return ok;
}
