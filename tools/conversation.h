/* The options that say what a chat template is given. */
#pragma once

#include "base/options.h"
#include "text/chat/conversation.h"

typedef struct cli_conversation_choices {
    const char *system, *file, *tools;
    rq_names variables; /* each is NAME=VALUE */
} cli_conversation_choices;

void cli_conversation_options(rq_options *table, cli_conversation_choices *choices);

/* The name of one that is given, or NULL. */
const char *cli_conversation_option_given(const cli_conversation_choices *choices);

/* Fills an empty conversation. Free it even after a failure. */
bool cli_conversation_read(rq_conversation *conversation, const cli_conversation_choices *choices,
                           rq_arena *arena, rq_error *error);
