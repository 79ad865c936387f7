/* Hugging Face's names, for the targets that transformers loads. */
#pragma once

#include "convert/export/plan.h"

/* Chooses how an item is stored, and adds it. */
typedef bool rq_item_adder(rq_export_plan *plan, rq_item *item, void *context, rq_error *error);

/* Hands over each tensor under its stored name, and in its stored layout. With `single_experts`,
 * each routed expert comes on its own, however it was stored. */
bool rq_export_add_stored(rq_export_plan *plan, bool single_experts, rq_item_adder *add_tensor,
                          void *context, rq_error *error);
