/* A conversation at a terminal. */
#pragma once

#include "runtime/engine.h"
#include "tools/answer.h"
#include "tools/cli.h"
#include "tools/line_editor.h"

typedef struct cli_chat {
    cli *tool;
    cli_editor *editor;
    const rq_engine *engine;
    rq_sequence *sequence;
    rq_conversation *conversation; /* what it starts with is what /reset goes back to */
    rq_request request;            /* all but the prompt */
} cli_chat;

/* Answers each line that is typed, until the input ends. */
bool cli_chat_run(cli_chat *chat, rq_error *error);
