#include "formats/tensor_json.h"

#include <math.h>

#include "base/arith.h"

bool rq_shape_from_json(const cJSON *json, rq_shape *shape, rq_error *error) {
    if (!cJSON_IsArray(json))
        return rq_fail(error, "it has no shape");
    *shape = (rq_shape){0};
    uint64_t values = 1;
    for (const cJSON *item = json->child; item; item = item->next) {
        if (shape->rank == RQ_MAX_RANK)
            return rq_fail(error, "its rank is past the limit of %d", RQ_MAX_RANK);
        uint64_t *dim = &shape->dims[shape->rank++];
        if (!rq_json_uint(item, dim) || !rq_checked_mul(values, rq_max(*dim, 1), &values) ||
            values > RQ_MAX_VALUES)
            return rq_fail(error, "its shape is impossible");
    }
    return true;
}

void rq_shape_to_json(rq_json_builder *json, cJSON *parent, const rq_shape *shape) {
    cJSON *dims = rq_json_add_array(json, parent, "shape");
    for (int axis = 0; axis < shape->rank; axis++)
        rq_json_add_uint(json, dims, NULL, shape->dims[axis]);
}

void rq_stats_to_json(rq_json_builder *json, cJSON *parent, const rq_stats *stats) {
    rq_json_add_number(json, parent, "sqnr_db", rq_sqnr_db(stats));
    rq_json_add_number(json, parent, "max_abs_error", rq_max_abs_error(stats));
}

rq_stats rq_stats_from_json(const cJSON *sqnr_db, const cJSON *max_abs_error) {
    const double decibels = cJSON_GetNumberValue(sqnr_db);
    return (rq_stats){1, isnan(decibels) ? 0 : pow(10, -decibels / 10),
                      (float)cJSON_GetNumberValue(max_abs_error)};
}
