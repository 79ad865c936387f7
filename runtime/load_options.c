#include "runtime/load_options.h"

#include "base/arith.h"
#include "formats/hub_cache.h"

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
        {"tokenizer", "DIR", "take the tokenizer and chat template from here",
         .text = &choices->tokenizer},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

bool rq_choose_text_files(const rq_load_choices *choices, const rq_checkpoint *checkpoint,
                          rq_arena *arena, rq_side_source *files, rq_error *error) {
    *files = choices->tokenizer
                 ? (rq_side_source){.path = rq_locate_source(choices->tokenizer, arena, error)}
                 : rq_checkpoint_sides(checkpoint);
    return files->path;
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
