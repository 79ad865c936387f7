/* What the parts of the MLX export share. */
#pragma once

#include "convert/export/config.h"
#include "model/architecture.h"

#define RQ_MLX_WINDOW                                                                       \
    "this family's sliding_window (to accept other results past it, set it to null in the " \
    "source's config.json and convert again)"

/* mlx_settings.c: spells out the settings that mlx-lm requires, reads under other keys, or gives
 * other defaults than transformers, for a family that runs. Refuses what mlx-lm would ignore. */
bool rq_mlx_add_settings(rq_config_edit *edit, const rq_shipment *shipment,
                         const rq_architecture *architecture, rq_error *error);

/* mlx_families.c: the same for any other family, which it refuses unless mlx-lm is known to run it.
 */
bool rq_mlx_adapt_family(rq_config_edit *edit, const rq_shipment *shipment, rq_error *error);

/* Sets a key that is absent or null. */
void rq_mlx_default(rq_config_edit *edit, cJSON *object, const char *key, double value);
