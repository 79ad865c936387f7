/* A conversation at a terminal. */
#pragma once

#include "runtime/text/chat.h"
#include "tools/answer.h"
#include "tools/cli.h"

/* Whether the model has a template that can be rendered. `system` may be NULL. */
bool cli_chat_check(const rq_side_source *files, const rq_tokenizer *tokenizer, const char *system,
                    rq_error *error);

/* Answers each line of standard input, until it ends. `request` has all but the prompt. */
bool cli_chat(cli *tool, rq_model *model, const rq_side_source *files,
              const rq_tokenizer *tokenizer, const char *system, const rq_request *request,
              rq_error *error);
