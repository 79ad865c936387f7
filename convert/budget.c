#include "convert/budget.h"

#include <inttypes.h>
#include <math.h>

#include "convert/evidence/weighted.h"
#include "verify/sensitivity.h"

/* The rows of each tensor that are tried in each candidate. GGUF's encoders search far longer than
 * ours, so there only a conversion that is slow anyway can afford many. */
enum { SAMPLED_ROWS = 64, FEW_SAMPLED_ROWS = 8 };

struct spender {
    rq_recipe *recipe;
    const rq_corpus *corpus;
    const rq_imatrix *imatrix;
    const rq_observer *observer;
    rq_arena *arena;

    bool renames; /* the preset, after the size that it comes to */
    rq_mix_survey survey;

    rq_plan plan; /* whose open tensors take the encodings of each trial */
    rq_allocation allocation;
    rq_listed_tensor **planned; /* by the source's tensors */
    rq_encoding *types;         /* likewise */
};

static size_t index_of(const struct spender *spender, const rq_tensor *tensor) {
    return (size_t)(tensor - spender->plan.source->tensors);
}

/* Where no group fits, the layout says what is wrong. */
static bool must_have_codes(const rq_plan *plan, size_t index) {
    const rq_held *held = plan->recipe->target.held;
    return held && held[index].needs_codes && plan->choices[index].width % RQ_MIN_GROUP == 0;
}

static bool list_open(struct spender *spender, rq_format format, rq_error *error) {
    const rq_plan *plan = &spender->plan;
    const size_t count = plan->source->tensor_count;
    rq_curve **curves = rq_arena_alloc(spender->arena, count, sizeof(rq_curve *), error);
    spender->planned = rq_arena_alloc(spender->arena, count, sizeof(rq_listed_tensor *), error);
    spender->types = rq_arena_alloc(spender->arena, count, sizeof(rq_encoding), error);
    if (!curves || !spender->planned || !spender->types ||
        !rq_allocation_begin(&spender->allocation, format, RQ_FOR_BUDGETS, count, spender->arena,
                             error))
        return false;
    for (size_t i = 0; i < plan->tensor_count; i++)
        spender->planned[plan->origins[i].index] = &plan->tensors[i];
    for (size_t i = 0; i < count; i++) {
        const rq_choice *choice = &plan->choices[i];
        if (!choice->is_stored || !choice->is_open)
            continue;
        const rq_tensor *tensor = &plan->source->tensors[i];
        const bool weighs_inputs =
            spender->corpus && format == RQ_GGUF_FORMAT && rq_is_head(&spender->survey, tensor);
        curves[i] = rq_allocation_add(&spender->allocation, tensor, choice->width, choice->kept,
                                      weighs_inputs);
        if (must_have_codes(plan, i))
            curves[i]->points[spender->allocation.candidates.count].noise = INFINITY;
        if (spender->corpus)
            curves[i]->baseline.encoding = RQ_PROBE_ENCODING;
        if (choice->leader != curves[i]->tensor)
            curves[i]->follows = curves[index_of(spender, choice->leader)];
    }
    return true;
}

static bool measure(const struct spender *spender, bool bare, uint64_t *bytes, rq_error *error) {
    const rq_target *target = &spender->recipe->target;
    *bytes = rq_plan_bytes(&spender->plan);
    return !target->measure || target->measure(target->context, &spender->plan, bare, bytes, error);
}

/* Rules count as llama-quantize's --tensor-type does: they change the size. */
static bool measure_mix(struct spender *spender, uint64_t *bytes, rq_error *error) {
    for (size_t i = 0; i < spender->allocation.count; i++) {
        const rq_tensor *tensor = spender->allocation.curves[i].tensor;
        spender->planned[index_of(spender, tensor)]->encoding =
            rq_mix_type(spender->recipe->mix, &spender->survey, tensor);
    }
    return measure(spender, true, bytes, error);
}

static void rename_preset(struct spender *spender) {
    for (size_t i = 0; i < spender->plan.source->tensor_count; i++)
        if (spender->planned[i])
            spender->types[i] = spender->planned[i]->encoding;
    spender->recipe->mix = rq_nearest_mix(&spender->survey, spender->types);
    spender->recipe->preset = spender->recipe->mix->name;
}

static bool try_choices(struct spender *spender, uint64_t *bytes, rq_error *error) {
    for (size_t i = 0; i < spender->allocation.count; i++) {
        const rq_curve *curve = &spender->allocation.curves[i];
        spender->planned[index_of(spender, curve->tensor)]->encoding =
            curve->points[curve->choice].encoding;
    }
    if (spender->renames)
        rename_preset(spender);
    return measure(spender, false, bytes, error);
}

static bool try_smallest(struct spender *spender, uint64_t *bytes, rq_error *error) {
    rq_choose_smallest(&spender->allocation);
    return try_choices(spender, bytes, error);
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

static bool study_curves(struct spender *spender, rq_error *error) {
    const rq_corpus *corpus = spender->corpus;
    const rq_allocation *allocation = &spender->allocation;
    const rq_checkpoint *source = spender->plan.source;
    const size_t rows =
        allocation->format == RQ_GGUF_FORMAT && !corpus ? FEW_SAMPLED_ROWS : SAMPLED_ROWS;
    if (!weigh_curves(allocation, spender->imatrix, spender->arena, error) ||
        !rq_estimate_noise(allocation, rows, spender->recipe->method, error))
        return false;
    rq_guess_sensitivities(allocation, source);
    if (corpus && !rq_measure_sensitivities(allocation, source, corpus, spender->observer, error))
        return false;
    rq_join_followers(allocation);
    return true;
}

/* A file's header and padding depend a little on the choices, so a trial that is over is repeated
 * with that much less. `*bytes` starts as the size with the smallest choices, which fits. */
static bool fill(struct spender *spender, uint64_t budget, uint64_t *bytes, rq_error *error) {
    const rq_allocation *allocation = &spender->allocation;
    const uint64_t fewest = rq_choose_smallest(allocation);
    uint64_t spare = budget - *bytes;
    for (;;) {
        if (!rq_allocate(allocation, fewest + spare, error) || !try_choices(spender, bytes, error))
            return false;
        if (*bytes <= budget)
            return true;
        const uint64_t spent = rq_chosen_bytes(allocation) - fewest, excess = *bytes - budget;
        if (excess > spent)
            break;
        spare = spent - excess;
    }
    return try_smallest(spender, bytes, error);
}

static bool refuse(const struct spender *spender, uint64_t budget, uint64_t smallest,
                   rq_error *error) {
    const double bits = 8 * (double)smallest / (double)rq_plan_parameters(&spender->plan);
    return rq_fail_usage(error,
                         "a budget of %" PRIu64 " bytes cannot be met: the smallest is %" PRIu64
                         " bytes, or %.2f bits a weight",
                         budget, smallest, ceil(100 * bits) / 100);
}

static bool can_rise(const rq_curve *curve, size_t points, rq_encoding ceiling) {
    for (const rq_point *point = curve->points; point < curve->points + points; point++)
        if (isfinite(point->noise) && point->bytes > curve->points[curve->choice].bytes &&
            rq_encoding_bits(point->encoding) <= rq_encoding_bits(ceiling))
            return true;
    return false;
}

/* Heads differ so much that only a text tells which can bear fewer bits: GPT-2's KL is several
 * times higher with Q5_K than with Q6_K. So without one, the head's types below the mix's are
 * struck out, as far as the budget pays. `*bytes` stays the size with the smallest choices. */
static bool hold_head(struct spender *spender, uint64_t budget, uint64_t *bytes, rq_error *error) {
    const rq_allocation *allocation = &spender->allocation;
    if (spender->corpus || allocation->format != RQ_GGUF_FORMAT)
        return true;
    for (rq_curve *head = allocation->curves; head < allocation->curves + allocation->count;
         head++) {
        if (head->follows || !rq_is_head(&spender->survey, head->tensor))
            continue;
        const rq_encoding wish = rq_mix_wish(spender->recipe->mix, &spender->survey, head->tensor);
        while (wish.codec && can_rise(head, allocation->points, wish)) {
            rq_point *const lowest = &head->points[head->choice], struck = *lowest;
            lowest->noise = INFINITY;
            if (!try_smallest(spender, bytes, error))
                return false;
            if (*bytes > budget) {
                *lowest = struck;
                return try_smallest(spender, bytes, error);
            }
        }
    }
    return true;
}

static void strike_candidate(const rq_allocation *allocation, size_t candidate) {
    for (size_t i = 0; i < allocation->count; i++)
        allocation->curves[i].points[candidate].noise = INFINITY;
}

/* A trellis has no quick method. */
static void strike_trellises(const rq_allocation *allocation) {
    for (size_t i = 0; i < allocation->candidates.count; i++)
        if (rq_encoding_is_rotated(allocation->candidates.encodings[i]))
            strike_candidate(allocation, i);
}

static bool spend_size(struct spender *spender, uint64_t budget, rq_error *error) {
    uint64_t size;
    if (spender->recipe->method == RQ_RTN)
        strike_trellises(&spender->allocation);
    if (!try_smallest(spender, &size, error))
        return false;
    if (size > budget)
        return refuse(spender, budget, size, error);
    if (!hold_head(spender, budget, &size, error) || !study_curves(spender, error) ||
        !fill(spender, budget, &size, error))
        return false;
    if (budget - size > budget / 100)
        rq_warn(spender->observer,
                "%s of the budget is left: no step that fits would lower the error",
                rq_size_label(budget - size).text);
    return true;
}

/* A preset stands for a speed as well as a size. */
static void strike_slow_types(const struct spender *spender) {
    const rq_allocation *allocation = &spender->allocation;
    for (size_t type = 0; type < allocation->candidates.count; type++)
        if (rq_mix_is_slowed_by(spender->recipe->mix, allocation->candidates.encodings[type]))
            strike_candidate(allocation, type);
}

static bool spend_preset(struct spender *spender, rq_error *error) {
    uint64_t budget, size, bare_size;
    if (!spender->allocation.count) /* as with a saved recipe */
        return try_choices(spender, &size, error);
    strike_slow_types(spender);
    if (!measure_mix(spender, &budget, error) || !try_smallest(spender, &size, error) ||
        !measure(spender, true, &bare_size, error))
        return false;
    if (bare_size > budget) {
        refuse(spender, budget, size, error);
        return rq_fail_in(error, "--preset %s", spender->recipe->preset);
    }
    if (!hold_head(spender, budget, &size, error))
        return false;
    /* Where the matrices have too little to give up, the record alone goes over. */
    return study_curves(spender, error) && fill(spender, rq_max(budget, size), &size, error);
}

static bool pin_choices(const struct spender *spender, rq_error *error) {
    const rq_allocation *allocation = &spender->allocation;
    rq_recipe *recipe = spender->recipe;
    rq_names *rules = recipe->target.held ? &recipe->chosen : &recipe->rule_texts;
    for (size_t i = 0; i < allocation->count; i++) {
        const rq_curve *curve = &allocation->curves[i];
        const rq_label label = curve->choice < allocation->candidates.count
                                   ? rq_encoding_label(curve->points[curve->choice].encoding)
                                   : (rq_label){"keep"};
        if (!rq_recipe_pin(rules, curve->tensor->name, label.text, spender->arena, error))
            return false;
    }
    recipe->bounded = true;
    return rq_recipe_parse(recipe, spender->arena, error);
}

bool rq_spend_budget(rq_recipe *recipe, const rq_checkpoint *source, uint64_t bytes, double bits,
                     const rq_corpus *corpus, const rq_imatrix *imatrix,
                     const rq_observer *observer, rq_arena *arena, rq_error *error) {
    const bool has_size = bytes || bits;
    if (!has_size && !rq_recipe_has_budget(recipe))
        return true;
    const rq_format format = has_size ? recipe->target.format : RQ_GGUF_FORMAT;
    struct spender spender = {recipe, corpus, imatrix, observer, .arena = arena};
    if (!rq_plan_make(&spender.plan, source, recipe, NULL, arena, error) ||
        (format == RQ_GGUF_FORMAT &&
         !rq_mix_survey_make(&spender.survey, source, recipe->target.held, arena, error)) ||
        !list_open(&spender, format, error))
        return false;
    if (format == RQ_GGUF_FORMAT) {
        recipe->is_fitted |= has_size;
        spender.renames = has_size || (recipe->has_default_preset && !spender.allocation.count);
    }
    if (bits)
        bytes = (uint64_t)(bits * (double)rq_plan_parameters(&spender.plan) / 8);
    const bool spent =
        has_size ? spend_size(&spender, bytes, error) : spend_preset(&spender, error);
    return spent && pin_choices(&spender, error);
}
