/* Python's operators on values. */
#pragma once

#include "text/chat/jinja/value.h"

bool rq_values_equal(rq_jinja *run, rq_value a, rq_value b);
/* Any that evaluates both its sides, as a template spells it: "+", "<=", "not in". */
rq_value rq_value_operate(rq_jinja *run, rq_value left, const char *symbol, rq_value right);

#define RQ_EMPTY_DICTIONARY ((rq_value){.kind = RQ_VALUE_DICTIONARY})

/* NULL where it has no such key. */
rq_value *rq_dictionary_find(rq_jinja *run, rq_value dictionary, rq_value key);
/* For one that has grown from empty through this function alone. */
void rq_dictionary_set(rq_jinja *run, rq_value *dictionary, rq_value key, rq_value value);
rq_list rq_dictionary_pairs(rq_jinja *run, rq_value dictionary);

/* container[key] and container.name. Each falls back on the other, and then is undefined. */
rq_value rq_value_item(rq_jinja *run, rq_value container, rq_value key);
rq_value rq_value_attribute(rq_jinja *run, rq_value container, const char *name);
/* container[start:stop:step], where a bound that is left out is none. */
rq_value rq_value_slice(rq_jinja *run, rq_value container, const rq_value bounds[3]);
