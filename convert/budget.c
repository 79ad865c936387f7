#include "convert/budget.h"

#include <inttypes.h>
#include <math.h>

#include "convert/evidence/weighted.h"
#include "formats/names.h"
#include "verify/sensitivity.h"

enum { SAMPLED_ROWS = 64 };

static bool is_open(const rq_recipe *recipe, const rq_tensor *tensor) {
    return !rq_recipe_rule_for(recipe, tensor) && rq_role_of(tensor) < RQ_DELICATE &&
           rq_tensor_cols(tensor) <= RQ_MAX_COLS;
}

static int by_tensor(const void *left, const void *right) {
    const rq_tensor *a = ((const rq_curve *)left)->tensor, *b = ((const rq_curve *)right)->tensor;
    return (a > b) - (a < b);
}

/* Adds a curve for each matrix whose encoding is open, and returns the bytes of all the rest. */
static uint64_t list_open(rq_allocation *allocation, const rq_plan *plan) {
    uint64_t fixed = rq_plan_bytes(plan);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_tensor *tensor = plan->origins[i].tensor;
        if (!is_open(plan->recipe, tensor))
            continue;
        rq_curve *curve = rq_allocation_add(allocation, tensor, rq_kept_encoding(tensor));
        curve->baseline.encoding = RQ_PROBE_ENCODING;
        fixed -= rq_encoded_bytes(plan->tensors[i].encoding, &tensor->shape);
    }
    qsort(allocation->curves, allocation->count, sizeof(rq_curve), by_tensor);
    return fixed;
}

static uint64_t fewest_bytes(const rq_allocation *allocation) {
    uint64_t total = 0;
    for (size_t i = 0; i < allocation->count; i++) {
        uint64_t fewest = UINT64_MAX;
        const rq_point *points = allocation->curves[i].points;
        for (const rq_point *point = points; point < points + allocation->points; point++)
            fewest = isinf(point->noise) ? fewest : rq_min(fewest, point->bytes);
        total += fewest;
    }
    return total;
}

static bool weigh_curves(const rq_allocation *allocation, const rq_imatrix *imatrix,
                         rq_arena *arena, rq_error *error) {
    for (rq_curve *curve = allocation->curves; curve < allocation->curves + allocation->count;
         curve++) {
        const rq_imatrix_entry *entry = rq_imatrix_find(imatrix, curve->tensor);
        if (entry && !(curve->column_weights = rq_noise_weights(imatrix, entry, arena, error)))
            return false;
    }
    return true;
}

bool rq_spend_budget(rq_recipe *recipe, const rq_checkpoint *source, uint64_t bytes, double bits,
                     const rq_corpus *corpus, const rq_imatrix *imatrix,
                     const rq_observer *observer, rq_arena *arena, rq_error *error) {
    rq_plan plan;
    rq_allocation allocation;
    if (!rq_plan_make(&plan, source, recipe, NULL, arena, error) ||
        !rq_allocation_begin(&allocation, RQ_FOR_BUDGETS, plan.tensor_count, arena, error))
        return false;
    const double parameters = (double)rq_plan_parameters(&plan);
    const uint64_t budget = bytes ? bytes : (uint64_t)(bits * parameters / 8);
    const uint64_t fixed = list_open(&allocation, &plan);
    const uint64_t smallest = fixed + fewest_bytes(&allocation);
    if (budget < smallest)
        return rq_fail_usage(error,
                             "a budget of %" PRIu64 " bytes cannot be met: the smallest is %" PRIu64
                             " bytes, or %.2f bits a weight",
                             budget, smallest, ceil(800 * (double)smallest / parameters) / 100);

    if (!weigh_curves(&allocation, imatrix, arena, error) ||
        !rq_estimate_noise(&allocation, SAMPLED_ROWS, recipe->method, error))
        return false;
    rq_guess_sensitivities(&allocation, source);
    if (corpus && !rq_measure_sensitivities(&allocation, source, corpus, observer, error))
        return false;
    if (!rq_allocate(&allocation, budget - fixed, error))
        return false;

    uint64_t left = budget - fixed;
    for (size_t i = 0; i < allocation.count; i++) {
        const rq_curve *curve = &allocation.curves[i];
        const rq_label label = curve->choice < allocation.candidates.count
                                   ? rq_encoding_label(curve->points[curve->choice].encoding)
                                   : (rq_label){"keep"};
        if (!rq_recipe_pin(recipe, curve->tensor, label.text, arena, error))
            return false;
        left -= curve->points[curve->choice].bytes;
    }
    if (left > budget / 100)
        rq_warn(observer, "%s of the budget is left: no step that fits would lower the error",
                rq_size_label(left).text);
    recipe->bounded = true;
    return rq_recipe_parse(recipe, arena, error);
}
