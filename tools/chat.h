/* A conversation at a terminal. */
#pragma once

#include "text/chat/chat.h"
#include "tools/answer.h"
#include "tools/cli.h"
#include "tools/line_editor.h"

/* Whether the model has a template that can be rendered. `system` may be NULL. */
bool cli_chat_check(const rq_chat *format, const char *system, rq_error *error);

/* Answers each line that is typed, until the input ends. `request` has all but the prompt. */
bool cli_chat(cli *tool, cli_editor *editor, rq_model *model, const rq_chat *format,
              const rq_tokenizer *tokenizer, const char *system, const rq_request *request,
              rq_error *error);
