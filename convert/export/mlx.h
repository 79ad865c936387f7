/* What the parts of the MLX export share. */
#pragma once

#include "convert/export/config.h"
#include "runtime/architecture.h"

/* mlx_settings.c: spells out the settings that mlx-lm requires, reads under other keys, or gives
 * other defaults than transformers. */
bool rq_mlx_add_settings(rq_config_edit *edit, const rq_shipment *shipment,
                         const rq_architecture *architecture, rq_error *error);
