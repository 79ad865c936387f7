/* Values as text, as Python writes them. */
#pragma once

#include "text/chat/jinja/value.h"

/* A string, as {{ value }} prints it. */
rq_value rq_value_print(rq_jinja *run, rq_value value);
/* The same as markup, with HTML's characters escaped unless it is markup already. */
rq_value rq_value_escape(rq_jinja *run, rq_value value);
void rq_write_repr(rq_jinja *run, rq_buffer *out, rq_value value);

/* The settings of json.dumps. */
typedef struct rq_json_style {
    rq_string item_separator, key_separator;
    rq_string indent; /* with NULL data, all is on one line */
    bool is_ascii, sorts_keys;
} rq_json_style;

void rq_write_json(rq_jinja *run, rq_buffer *out, rq_value value, const rq_json_style *style);

/* form % arguments */
rq_value rq_format_percent(rq_jinja *run, rq_string form, rq_value arguments);
/* form.format(*arguments, **keywords) */
rq_value rq_format_braces(rq_jinja *run, rq_string form, rq_list arguments, rq_value keywords);
