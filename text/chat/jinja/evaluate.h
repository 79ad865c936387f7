/* Runs a template's tree. */
#pragma once

#include "text/chat/jinja/syntax.h"

/* What the statements print, with variables of their own inside `outer`. */
rq_value rq_jinja_run_block(rq_jinja *run, rq_scope *outer, const rq_node *body);
