/* A model's answer, shown as it comes. */
#pragma once

#include <stdio.h>

#include "runtime/generate.h"

typedef struct cli_answer {
    const rq_tokenizer *tokenizer; /* without one, the ids are shown */
    bool starts_text;              /* rather than continuing the prompt's */
    bool is_silent;
    bool (*is_stopped)(void *answer); /* or NULL */

    rq_rates rates;
    char *text; /* valid UTF-8, for the caller to free even after a failure */

    FILE *stream; /* grows `text` */
    size_t size, shown;
} cli_answer;

bool cli_answer_generate(cli_answer *answer, rq_sequence *sequence, const rq_request *request,
                         rq_error *error);
