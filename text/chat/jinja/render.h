/* The part of Jinja that chat templates use for plain turns, set up as transformers sets it up.
 *
 * A template is run rather than recognised, so one that differs from a known one in a detail gives
 * its own text or an error. Branches that are not taken, like those for tools, may hold anything.
 */
#pragma once

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/parser.h"

/* The text, which lives on `heap`. All input is valid UTF-8. An error starts with the line. */
const char *rq_jinja_render(const char *source, rq_binding *variables, rq_heap *heap,
                            rq_error *error);

/* What the macro prints, or a refusal. */
rq_value rq_jinja_call_macro(const rq_parser *caller, const rq_invocation *call);
