#include "convert/artifact/describe.h"

#include "convert/evidence/own_text.h"
#include "formats/gguf/imatrix.h"
#include "runtime/corpus.h"

/* Lists the file, unless the source turns out to have none. */
static bool add_side_file(rq_manifest *manifest, const rq_side_source *sides, const char *name,
                          const char *directory, const rq_observer *observer, rq_error *error) {
    rq_arena arena = {0};
    rq_side_file file;
    const char *path = directory ? rq_path_join(&arena, directory, name, error) : NULL;
    bool ok = (path || !directory) && rq_side_find(sides, name, &arena, &file, error);
    if (ok && rq_side_is_found(&file)) {
        rq_listed_file *listed = &manifest->files[manifest->file_count++];
        *listed = (rq_listed_file){name, .bytes = file.size};
        ok = rq_side_copy(&file, path, observer, &listed->xxh3, error);
    } else if (ok && file.why_absent) {
        rq_warn(observer, "%s is left out: %s", name, file.why_absent);
    }
    rq_arena_free(&arena);
    return ok;
}

bool rq_describe_plan(rq_manifest *manifest, const rq_plan *plan, const rq_carried *carried,
                      const char *directory, const rq_observer *observer, rq_arena *arena,
                      rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_names *sides = &carried->names;
    *manifest = (rq_manifest){
        .compressed = plan->recipe->compress,
        .source_format = source->format,
        .source_name = source->name,
        .preset = plan->recipe->preset,
        .method = plan->recipe->method_name,
        .calibration_tokens = plan->corpus ? plan->corpus->tokens.count : 0,
        .calibration_window = plan->corpus ? plan->corpus->window : 0,
        .calibration_xxh3 = plan->corpus ? plan->corpus->xxh3 : 0,
        .own_tokens = plan->own_text ? plan->own_text->tokens.count : 0,
        .imatrix_xxh3 = plan->imatrix ? plan->imatrix->xxh3 : 0,
        .rules = plan->recipe->rule_texts.names,
        .rule_count = plan->recipe->rule_texts.count,
        .files =
            rq_arena_alloc(arena, sides->count + plan->file_count, sizeof(rq_listed_file), error),
        .tensors = plan->tensors,
        .tensor_count = plan->tensor_count,
    };
    bool ok = manifest->files;
    for (size_t i = 0; ok && i < sides->count; i++)
        ok = add_side_file(manifest, &carried->source, sides->names[i], directory, observer, error);
    return ok;
}
