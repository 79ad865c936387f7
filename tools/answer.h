/* A model's answer, shown as it comes. */
#pragma once

#include <stdio.h>

#include "runtime/generate.h"

typedef struct cli_answer {
    const rq_tokenizer *tokenizer; /* without one, the ids are shown */
    bool starts_text;              /* rather than continuing the prompt's */
    bool is_silent;
    FILE *logits; /* NULL, or where the prompt's go */

    rq_reply reply;
    char *text; /* valid UTF-8, for the caller to free even after a failure */

    FILE *stream; /* grows `text` */
    size_t size, shown;
} cli_answer;

/* Takes over the request's context, and its callbacks for tokens and logits. */
bool cli_answer_generate(cli_answer *answer, rq_model *model, rq_request request, rq_arena *arena,
                         rq_error *error);
