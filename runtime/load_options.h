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

/* For the choice of a tokenizer: any checkpoint, or a directory with only a tokenizer's files. */
rq_checkpoint *rq_open_text_source(const char *path, rq_error *error);

/* `experts` is the checkpoint that the choices name, or NULL. It must outlive the model. */
bool rq_load_as_chosen(rq_model *model, const rq_load_choices *choices,
                       const rq_checkpoint *experts, const char *device,
                       const rq_observer *observer, rq_error *error);
