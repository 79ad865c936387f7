/* How a user asks for a model to be loaded, as requant-run and rq_runner_open both take it. */
#pragma once

#include "base/options.h"
#include "runtime/model.h"

typedef struct rq_load_choices {
    const char *experts, *tokenizer;
    uint64_t context, ram, vram;
} rq_load_choices;

/* Adds the options that set them. */
void rq_load_options(rq_options *table, rq_load_choices *choices);

/* Where the tokenizer and the chat template are. */
bool rq_choose_text_files(const rq_load_choices *choices, const rq_checkpoint *checkpoint,
                          rq_arena *arena, rq_side_source *files, rq_error *error);

/* `experts` is the checkpoint that the choices name, or NULL. It must outlive the model. */
bool rq_load_as_chosen(rq_model *model, const rq_load_choices *choices,
                       const rq_checkpoint *experts, const char *device,
                       const rq_observer *observer, rq_error *error);
