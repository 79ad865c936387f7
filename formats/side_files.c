#include "formats/side_files.h"

#include <string.h>

#include "base/file.h"
#include "base/text.h"

static const char *separator(const rq_side_source *source) {
    return source->generate ? ", as " : rq_ends_with(source->path, "/") ? "" : "/";
}

bool rq_fail_in_side_file(const rq_side_source *source, const char *name, rq_error *error) {
    return rq_fail_in(error, "%s%s%s", source->path, separator(source), name);
}

bool rq_side_read(const rq_side_source *source, const char *name, size_t limit, rq_arena *arena,
                  rq_side_file *file, rq_error *error) {
    *file = (rq_side_file){
        .path = rq_arena_printf(arena, error, "%s%s%s", source->path, separator(source), name)};
    if (!file->path)
        return false;
    if (!source->generate)
        return !rq_exists(file->path) ||
               (file->data = rq_read_whole(arena, file->path, limit, &file->size, error));
    if (!source->generate(source->state, name, arena, file, error))
        return false;
    if (file->data && !file->size)
        file->size = strlen(file->data);
    return true;
}

bool rq_side_json(const rq_side_source *source, const char *name, bool required, cJSON **json,
                  rq_error *error) {
    *json = NULL;
    rq_arena scratch = {0};
    rq_side_file file;
    bool ok = rq_side_read(source, name, RQ_MAX_JSON_BYTES, &scratch, &file, error);
    if (ok && file.data)
        ok = (*json = rq_json_parse(file.data, file.size, file.path, error));
    else if (ok && required)
        ok = rq_fail(error, "%s: %s", file.path,
                     file.why_absent ? file.why_absent : "there is no such file");
    rq_arena_free(&scratch);
    return ok;
}
