#include "formats/gguf/contents.h"

bool rq_is_plain_gguf(const rq_checkpoint *checkpoint) {
    return strcmp(checkpoint->format, "gguf") == 0 && !checkpoint->adapters.count;
}

/* A view remembers where its source starts. */
static bool comes_from(const rq_tensor *logical, const rq_tensor *stored) {
    return logical->parts[0].offset == stored->parts[0].offset &&
           !rq_shape_count(&logical->shape) == !rq_shape_count(&stored->shape) &&
           strcmp(rq_tensor_path(logical), rq_tensor_path(stored)) == 0;
}

static bool find_logical(const rq_gguf_model *model, rq_gguf_stored *stored, rq_arena *arena,
                         rq_error *error) {
    const rq_checkpoint *checkpoint = model->checkpoint;
    rq_gguf_found found;
    if (!rq_gguf_find_tensors(model, stored->tensor->name, &found, arena, error))
        return false;
    for (size_t i = 0; i < found.count; i++)
        if (comes_from(found.tensors[i], stored->tensor))
            stored->logical[stored->count++] = found.tensors[i];
    /* Opening may have given it a prefix. */
    for (size_t i = 0; !stored->count && i < checkpoint->tensor_count; i++)
        if (comes_from(&checkpoint->tensors[i], stored->tensor))
            stored->logical[stored->count++] = &checkpoint->tensors[i];
    return true;
}

static void mark_scaled(const rq_gguf_contents *contents, const char *scale) {
    const size_t stem = strlen(scale) - strlen("scale");
    for (rq_gguf_stored *stored = contents->tensors; stored < contents->tensors + contents->count;
         stored++)
        if (strncmp(stored->tensor->name, scale, stem) == 0 &&
            strcmp(stored->tensor->name + stem, "weight") == 0)
            stored->is_scaled = true;
}

bool rq_gguf_list_contents(rq_gguf_contents *contents, const rq_checkpoint *checkpoint,
                           rq_arena *arena, rq_error *error) {
    rq_gguf_shards shards;
    if (!rq_gguf_open_shards(&shards, checkpoint->path, arena, error))
        return false;
    size_t total = 0;
    for (size_t i = 0; i < shards.count; i++)
        total += shards.headers[i]->tensor_count;
    *contents =
        (rq_gguf_contents){checkpoint->generated.state,
                           .tensors = rq_arena_alloc(arena, total, sizeof(rq_gguf_stored), error)};
    if (!contents->tensors)
        return false;
    for (size_t i = 0; i < shards.count; i++)
        for (size_t j = 0; j < shards.headers[i]->tensor_count; j++)
            contents->tensors[contents->count++].tensor = &shards.headers[i]->tensors[j];

    for (rq_gguf_stored *stored = contents->tensors; stored < contents->tensors + total; stored++) {
        if (!find_logical(contents->model, stored, arena, error))
            return false;
        if (!stored->count && rq_ends_with(stored->tensor->name, ".scale"))
            mark_scaled(contents, stored->tensor->name);
    }
    return true;
}
