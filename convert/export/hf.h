/* Hugging Face's names, for the targets that transformers loads. */
#pragma once

#include "convert/export/shipment.h"

/* Chooses how an item is stored, and ships it. */
typedef bool rq_hf_shipper(rq_shipment *shipment, rq_item *item, void *context, rq_error *error);

/* Hands over each tensor under its stored name, and in its stored layout. With `single_experts`,
 * each routed expert comes on its own, however it was stored. */
bool rq_ship_stored(rq_shipment *shipment, bool single_experts, rq_hf_shipper *ship, void *context,
                    rq_error *error);
