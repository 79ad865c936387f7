/* Gathers the items' pieces in safetensors files, as Hugging Face names and indexes them. */
#pragma once

#include "convert/export/shipment.h"

/* `framework` is what each file's metadata calls its format: "pt" or "mlx". */
bool rq_ship_shards(rq_shipment *shipment, const char *framework, rq_error *error);
