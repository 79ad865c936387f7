#include "convert/describe.h"

#include "base/hash.h"
#include "runtime/corpus.h"

enum { MAX_SIDE_FILE_BYTES = 1 << 30 };

/* Lists the file, unless the source turns out to have none. */
static bool add_side_file(rq_manifest *manifest, const rq_checkpoint *source, const char *name,
                          const char *directory, const rq_observer *observer, rq_error *error) {
    const rq_side_source sides = rq_checkpoint_sides(source);
    rq_arena arena = {0};
    rq_side_file file;
    bool ok = rq_side_read(&sides, name, MAX_SIDE_FILE_BYTES, &arena, &file, error);
    if (ok && file.data)
        manifest->files[manifest->file_count++] =
            (rq_listed_file){name, file.size, XXH3_64bits(file.data, file.size)};
    else if (ok && file.why_absent)
        rq_warn(observer, "%s is left out: %s", name, file.why_absent);
    if (ok && file.data && directory) {
        const char *path = rq_path_join(&arena, directory, name, error);
        ok = path && rq_write_new(path, file.data, file.size, error);
    }
    rq_arena_free(&arena);
    return ok;
}

bool rq_describe_plan(rq_manifest *manifest, const rq_plan *plan, const char *directory,
                      const rq_observer *observer, rq_arena *arena, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_names *sides = &source->side_files;
    *manifest = (rq_manifest){
        .compressed = plan->recipe->compress,
        .source_format = source->format,
        .source_name = source->name,
        .preset = plan->recipe->preset,
        .method = plan->recipe->method_name,
        .calibration_tokens = plan->corpus ? plan->corpus->tokens.count : 0,
        .calibration_window = plan->corpus ? plan->corpus->window : 0,
        .calibration_xxh3 = plan->corpus ? plan->corpus->xxh3 : 0,
        .rules = plan->recipe->rule_texts.names,
        .rule_count = plan->recipe->rule_texts.count,
        .files =
            rq_arena_alloc(arena, sides->count + plan->file_count, sizeof(rq_listed_file), error),
        .tensors = plan->tensors,
        .tensor_count = plan->tensor_count,
    };
    bool ok = manifest->files;
    for (size_t i = 0; ok && i < sides->count; i++)
        ok = add_side_file(manifest, source, sides->names[i], directory, observer, error);
    return ok;
}
