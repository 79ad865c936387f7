/* A tensor's shape and error, as headers, manifests and the tools' results all spell them. */
#pragma once

#include "base/json.h"
#include "quant/dtype.h"
#include "quant/stats.h"

/* Refuses a shape of more than RQ_MAX_VALUES. */
bool rq_shape_from_json(const cJSON *json, rq_shape *shape, rq_error *error);
/* Adds `shape`. */
void rq_shape_to_json(rq_json_builder *json, cJSON *parent, const rq_shape *shape);

/* Adds `sqnr_db`, which is null where nothing was lost, and `max_abs_error`. */
void rq_stats_to_json(rq_json_builder *json, cJSON *parent, const rq_stats *stats);
/* Sums that give those two items again. */
rq_stats rq_stats_from_json(const cJSON *sqnr_db, const cJSON *max_abs_error);
