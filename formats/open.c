/* Tells which format a path holds, hands it to that reader, and merges adapters into the result. */
#include "formats/adapter/adapter.h"
#include "formats/adapter/merge.h"
#include "formats/directory/directory.h"
#include "formats/drama/drama.h"
#include "formats/experts.h"
#include "formats/gguf/gguf.h"
#include "formats/hf/hf.h"
#include "formats/hf/hub_cache.h"
#include "formats/normalize.h"
#include "formats/unary/directory.h"

/* An adapter's base may be another adapter's folder. */
enum { MAX_BASES = 8 };

static bool read_foreign(rq_checkpoint *checkpoint, rq_error *error) {
    bool is_gguf;
    if (!rq_gguf_recognize(checkpoint->path, &is_gguf, error))
        return false;
    if (is_gguf)
        return rq_gguf_read(checkpoint, error);
    /* A reader that knows the source names its format. */
    static bool (*const readers[])(rq_checkpoint *, rq_error *) = {
        rq_drama_read, rq_unary_directory_read, rq_hf_read};
    for (size_t i = 0; !checkpoint->format && i < RQ_COUNT(readers); i++)
        if (!readers[i](checkpoint, error))
            return false;
    return rq_stack_experts(checkpoint, error);
}

static bool read_model(rq_checkpoint *checkpoint, const char *path, int depth, rq_error *error);

/* A merged tensor has no hashes to check as it is read, so a converted base's are checked now. */
static bool read_adapter(rq_checkpoint *checkpoint, const char *path, const char *base, int depth,
                         rq_error *error) {
    if (depth == MAX_BASES)
        return rq_fail(error,
                       "%s: an adapter that is its own base, or one of more than %d in a row", path,
                       MAX_BASES);
    if (!read_model(checkpoint, base, depth + 1, error))
        return false;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (!rq_check_tensor(&checkpoint->tensors[i], error))
            return false;
    return rq_merge_adapter(checkpoint, path, error);
}

static bool read_model(rq_checkpoint *checkpoint, const char *path, int depth, rq_error *error) {
    rq_arena *arena = &checkpoint->arena;
    const char *converted, *base;
    path = checkpoint->path = rq_locate_source(path, arena, error);
    if (!path || !rq_directory_locate(path, arena, &converted, error))
        return false;
    if (converted)
        return rq_directory_read(checkpoint, converted, error) &&
               rq_checkpoint_normalize(checkpoint, error);

    if (!rq_adapter_find_base(path, &base, arena, error))
        return false;
    if (base)
        return read_adapter(checkpoint, path, base, depth, error);

    bool has_adapter;
    if (!read_foreign(checkpoint, error) || !rq_checkpoint_normalize(checkpoint, error) ||
        !rq_adapter_lies_beside(checkpoint, &has_adapter, error))
        return false;
    return !has_adapter || rq_merge_adapter(checkpoint, checkpoint->directory, error);
}

rq_checkpoint *rq_checkpoint_open(const char *path, rq_error *error) {
    rq_arena arena = {0};
    rq_checkpoint *checkpoint = rq_arena_alloc(&arena, 1, sizeof *checkpoint, error);
    if (!checkpoint)
        return NULL;
    checkpoint->arena = arena;
    if (read_model(checkpoint, path, 0, error))
        return checkpoint;
    rq_checkpoint_close(checkpoint);
    return NULL;
}
