/* Tool calls, read from a reply by the patterns of its syntax. */
#pragma once

#include "text/reply/literal.h"
#include "text/reply/syntax.h"

#define RQ_TOOL_NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

/* The calls that follow the form's opener, as a list of objects with a `name` and `arguments`. NULL
 * unless all are well formed. A text that the model ended itself needs no closer. `tools` are as in
 * OpenAI's API, and give the types of arguments that are written as plain text. */
cJSON *rq_take_calls(rq_cursor *cursor, const rq_call_form *form, const cJSON *tools,
                     bool is_whole);

/* The `function` of that name, or NULL. */
const cJSON *rq_find_tool(const cJSON *tools, const char *name);
