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

/* The checkpoints that the choices name, beside the model's own. Starts zeroed. */
typedef struct rq_supplements {
    rq_checkpoint *experts, *tokenizer; /* each may be NULL */
    rq_side_source text_files;          /* where the tokenizer and the chat template are */
} rq_supplements;

/* Close them even after a failure, and after the model that uses them. */
bool rq_supplements_open(rq_supplements *supplements, const rq_load_choices *choices,
                         const rq_checkpoint *checkpoint, rq_arena *arena, rq_error *error);
void rq_supplements_close(rq_supplements *supplements);

bool rq_load_as_chosen(rq_model *model, const rq_load_choices *choices,
                       const rq_supplements *supplements, const char *device,
                       const rq_observer *observer, rq_error *error);
