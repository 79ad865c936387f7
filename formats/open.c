/* Tells which format a path holds, and hands it to that reader. */
#include "formats/directory.h"
#include "formats/drama.h"
#include "formats/experts.h"
#include "formats/gguf/gguf.h"
#include "formats/hf.h"
#include "formats/hub_cache.h"
#include "formats/normalize.h"
#include "formats/unary_directory.h"

static bool read_any_format(rq_checkpoint *checkpoint, const char *path, rq_error *error) {
    const char *converted;
    path = checkpoint->path = rq_locate_source(path, &checkpoint->arena, error);
    if (!checkpoint->path || !rq_directory_locate(path, &checkpoint->arena, &converted, error))
        return false;
    if (converted)
        return rq_directory_read(checkpoint, converted, error);
    bool is_gguf;
    if (!rq_gguf_recognize(path, &is_gguf, error))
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

rq_checkpoint *rq_checkpoint_open(const char *path, rq_error *error) {
    rq_arena arena = {0};
    rq_checkpoint *checkpoint = rq_arena_alloc(&arena, 1, sizeof *checkpoint, error);
    if (!checkpoint)
        return NULL;
    checkpoint->arena = arena;
    if (read_any_format(checkpoint, path, error) && rq_checkpoint_normalize(checkpoint, error))
        return checkpoint;
    rq_checkpoint_close(checkpoint);
    return NULL;
}
