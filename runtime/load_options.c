#include "runtime/load_options.h"

#include <string.h>

#include "base/arith.h"
#include "formats/hf/hub_cache.h"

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

/* A directory needs no weights. */
static bool find_text_files(rq_supplements *supplements, const char *path, rq_arena *arena,
                            rq_error *error) {
    if (!(path = rq_locate_source(path, arena, error)))
        return false;
    const char *directory = strcmp(rq_path_name(path), TOKENIZER_FILE) == 0
                                ? rq_path_parent(arena, path, error)
                                : rq_arena_strdup(arena, path, error);
    const char *file = directory ? rq_path_join(arena, directory, TOKENIZER_FILE, error) : NULL;
    if (!file)
        return false;
    if (rq_exists(file))
        supplements->text_files = (rq_side_source){.path = directory};
    else if ((supplements->tokenizer = rq_checkpoint_open(path, error)))
        supplements->text_files = rq_checkpoint_sides(supplements->tokenizer);
    else
        return rq_fail_in(error,
                          "--tokenizer takes a checkpoint, or a directory with a " TOKENIZER_FILE);
    return true;
}

bool rq_supplements_open(rq_supplements *supplements, const rq_load_choices *choices,
                         const rq_checkpoint *checkpoint, rq_arena *arena, rq_error *error) {
    supplements->text_files = rq_checkpoint_sides(checkpoint);
    if (choices->experts && !(supplements->experts = rq_checkpoint_open(choices->experts, error)))
        return false;
    return !choices->tokenizer || find_text_files(supplements, choices->tokenizer, arena, error);
}

void rq_supplements_close(rq_supplements *supplements) {
    rq_checkpoint_close(supplements->experts);
    rq_checkpoint_close(supplements->tokenizer);
}

bool rq_load_as_chosen(rq_model *model, const rq_load_choices *choices,
                       const rq_supplements *supplements, const char *device,
                       const rq_observer *observer, rq_error *error) {
    rq_checkpoint_warn(model->checkpoint, observer);
    if (supplements->experts)
        rq_checkpoint_warn(supplements->experts, observer);
    model->memory = choices->ram;
    model->vram = choices->vram;
    const rq_backend *backend = rq_backend_choose(device, observer, error);
    return backend && rq_model_load(model, backend, observer, error);
}
