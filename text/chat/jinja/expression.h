/* The grammar of Jinja's expressions. */
#pragma once

#include "text/chat/jinja/parser.h"

/* Each reads an expression, and returns its value. The second stops at an `if`. */
rq_value rq_read_expression(rq_parser *in);
rq_value rq_read_unconditional(rq_parser *in);

rq_value rq_read_variable(rq_parser *in, const char *name);
