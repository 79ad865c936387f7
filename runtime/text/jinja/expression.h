/* The grammar of Jinja's expressions. */
#pragma once

#include "runtime/text/jinja/reader.h"

/* Each reads an expression, and returns its value. The second stops at an `if`. */
rq_value rq_read_expression(rq_reader *in);
rq_value rq_read_unconditional(rq_reader *in);

rq_value rq_read_variable(rq_reader *in, const char *name);
