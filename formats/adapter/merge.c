#include "formats/adapter/merge.h"

#include <string.h>

#include "formats/adapter/merging.h"

bool rq_require_parameter(rq_merging *work, rq_parameter *parameter, const char *name,
                          const rq_tensor *user, rq_arena *arena, rq_error *error) {
    if (!rq_find_parameter(parameter, work->base, name, arena, error))
        return false;
    if (parameter->count)
        return true;
    const char *task = rq_json_string(work->adapter.settings.json, "task_type");
    if (task && (rq_ends_with(task, "_CLS") || strcmp(task, "QUESTION_ANS") == 0))
        return rq_fail(error,
                       "%s: it holds %s, and %s has no %s; the adapter is for the task %s, so give "
                       "a base that was saved with that task's head",
                       rq_tensor_path(user), user->name, work->base->path, name, task);
    return rq_fail(error, "%s: it holds %s, and %s has no %s; is that its base?",
                   rq_tensor_path(user), user->name, work->base->path, name);
}

static bool check_all_used(const rq_merging *work, rq_error *error) {
    const rq_checkpoint *folder = &work->adapter.folder;
    for (size_t i = 0; i < folder->tensor_count; i++)
        if (!work->used[i])
            return rq_fail(error, "%s: it holds %s, which merging has no use for", folder->path,
                           folder->tensors[i].name);
    return true;
}

/* The model is named after both, unless they share a folder. */
static bool record_adapter(const rq_merging *work, rq_error *error) {
    rq_checkpoint *base = work->base;
    const rq_checkpoint *folder = &work->adapter.folder;
    const char *file = rq_adapter_file(folder->path, &base->arena, error);
    if (strcmp(base->name, folder->name) != 0)
        base->name = rq_arena_printf(&base->arena, error, "%s+%s", base->name, folder->name);
    return file && base->name && rq_names_add(&base->adapters, &base->arena, file, error);
}

static bool merge(rq_merging *work, const char *path, rq_error *error) {
    if (!rq_adapter_read(&work->adapter, path, &work->base->arena, error))
        return false;
    work->used =
        rq_arena_alloc(&work->arena, work->adapter.folder.tensor_count, sizeof(bool), error);
    if (!work->used || !rq_separate_head(work, error))
        return false;
    if (!rq_take_saved_tensors(work, error) || !rq_add_lora_updates(work, error) ||
        !check_all_used(work, error))
        return false;
    work->base->stored_count = 0; /* under a stored name, a tensor would read as it was */
    return rq_settle_head(work, error) && rq_overlay_side_files(work, error) &&
           record_adapter(work, error);
}

bool rq_merge_adapter(rq_checkpoint *base, const char *path, rq_error *error) {
    rq_merging work = {.base = base};
    const bool ok = merge(&work, path, error);
    rq_adapter_close(&work.adapter);
    rq_arena_free(&work.arena);
    return ok;
}
