/* What the parts of the MLX export share. */
#pragma once

#include "convert/export/config.h"
#include "model/architecture.h"
#include "model/families/others/traits.h"

#define RQ_MLX_WINDOW                                                                       \
    "this family's sliding_window (to accept other results past it, set it to null in the " \
    "source's config.json and convert again)"

/* mlx_settings.c: spells out the settings that mlx-lm requires, reads under other keys, or gives
 * other defaults than transformers, for RQ_MLX_AS_RUN. Refuses what mlx-lm would ignore. */
bool rq_mlx_add_settings(rq_config_edit *edit, const rq_export_plan *plan,
                         const rq_mlx_family *family, const rq_architecture *architecture,
                         rq_error *error);

/* mlx_stored.c: the same for RQ_MLX_AS_STORED. */
bool rq_mlx_adapt_settings(rq_config_edit *edit, const rq_export_plan *plan,
                           const rq_mlx_family *family, rq_error *error);

/* Sets a key that is absent or null. */
void rq_mlx_default(rq_config_edit *edit, cJSON *object, const char *key, double value);
