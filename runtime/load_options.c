#include "runtime/load_options.h"

#include <string.h>

#include "base/arith.h"
#include "formats/hub_cache.h"

#define TOKENIZER_FILE "tokenizer.json"

void rq_load_options(rq_options *table, rq_load_choices *choices) {
    const rq_option options[] = {
        {"context", "N", "default: the model's limit, at most 8192", .count = &choices->context,
         .min = 1},
        {"experts-from", "SRC", "take the routed experts from another checkpoint of this model",
         .text = &choices->experts},
        {"ram", "SIZE", "on the CPU, read experts on demand past this; default: most free memory",
         .size = &choices->ram},
        {"vram", "SIZE", "on a GPU, keep experts on the host past this; default: most free memory",
         .size = &choices->vram},
        {"tokenizer", "SRC", "take the tokenizer and chat template from a directory or checkpoint",
         .text = &choices->tokenizer},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

/* A checkpoint with no tensors, which takes over the arena. */
static rq_checkpoint *as_directory(const char *path, rq_arena *arena, rq_error *error) {
    rq_checkpoint *source = rq_arena_alloc(arena, 1, sizeof *source, error);
    if (!source || !(path = rq_arena_strdup(arena, path, error)))
        return NULL;
    *source = (rq_checkpoint){.arena = *arena, .path = path, .directory = path};
    *arena = (rq_arena){0};
    return source;
}

static rq_checkpoint *open_located(const char *path, rq_arena *arena, rq_error *error) {
    if (strcmp(rq_path_name(path), TOKENIZER_FILE) == 0 &&
        !(path = rq_path_parent(arena, path, error)))
        return NULL;
    const char *file = rq_path_join(arena, path, TOKENIZER_FILE, error);
    if (!file)
        return NULL;
    return rq_exists(file) ? as_directory(path, arena, error) : rq_checkpoint_open(path, error);
}

rq_checkpoint *rq_open_text_source(const char *path, rq_error *error) {
    rq_arena arena = {0};
    path = rq_locate_source(path, &arena, error);
    rq_checkpoint *source = path ? open_located(path, &arena, error) : NULL;
    rq_arena_free(&arena);
    if (!source)
        rq_fail_in(error, "--tokenizer takes a checkpoint, or a directory with a " TOKENIZER_FILE);
    return source;
}

bool rq_load_as_chosen(rq_model *model, const rq_load_choices *choices,
                       const rq_checkpoint *experts, const char *device,
                       const rq_observer *observer, rq_error *error) {
    if (experts && !rq_model_take_experts(model, experts, error))
        return false;
    model->memory = choices->ram;
    model->vram = choices->vram;
    const rq_backend *backend = rq_backend_choose(device, observer, error);
    return backend && rq_model_load(model, backend, observer, error);
}
