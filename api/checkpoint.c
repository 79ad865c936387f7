/* What the public API tells of a checkpoint beside its tensors. */
#include "api/call.h"
#include "formats/listing.h"

static void keep_warning(void *warnings, const char *message) {
    rq_warnings_add(warnings, message);
}

char *rq_checkpoint_describe(const rq_checkpoint *checkpoint, rq_error *error) {
    rq_arena arena = {0};
    rq_gguf_record record;
    if (!rq_gguf_record_of(&record, checkpoint, &arena, error)) {
        rq_arena_free(&arena);
        return NULL;
    }
    rq_json_builder json = rq_json_begin();
    rq_warnings warnings = rq_no_warnings();
    rq_checkpoint_warn(checkpoint, &(rq_observer){.warning = keep_warning, .context = &warnings});
    rq_checkpoint_to_json(&json, checkpoint, &record);
    rq_arena_free(&arena);
    rq_warnings_to_json(&warnings, &json);
    rq_warnings_free(&warnings);
    return rq_hand_over_json(&json, error);
}

bool rq_checkpoint_read_file(const rq_checkpoint *checkpoint, const char *name, char **data,
                             size_t *size, rq_error *error) {
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    rq_arena arena = {0};
    rq_side_file file = {0};
    *data = NULL;
    bool ok = !rq_names_contain(&checkpoint->side_files, name) ||
              rq_side_read(&sides, name, RQ_MAX_JSON_BYTES, &arena, &file, error);
    if (ok && file.data)
        ok = (*data = rq_hand_over(file.data, file.size, error));
    else if (ok && file.why_absent)
        ok = rq_fail(error, "%s: %s", file.path, file.why_absent);
    *size = file.size;
    rq_arena_free(&arena);
    return ok;
}
