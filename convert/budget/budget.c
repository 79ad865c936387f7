#include "convert/budget/budget.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "convert/budget/sensitivity.h"
#include "formats/names.h"
#include "quant/carry.h"
#include "verify/trial.h"

enum { SAMPLED_ROWS = 64 };

/* A matrix's options are five integer encodings in three groups each, and then `keep`. */
enum { GROUPS = 3, KEEP = 5 * GROUPS, OPTIONS };

/* A matrix whose encoding is open. */
struct item {
    const rq_tensor *tensor;
    uint64_t bytes[OPTIONS];
    double noise[OPTIONS], probe_noise; /* relative to its values */
    double sensitivity;
    size_t choice;
};

struct choices {
    struct item *items;
    size_t count;
    rq_method method;
    struct step *tournament; /* of upgrades: item i's best is at count + i, and the winner at 1 */
};

static rq_encoding encoding_of(const struct item *item, size_t option) {
    static const rq_codec *const codecs[] = {&rq_int3, &rq_int4, &rq_int5, &rq_int6, &rq_int8};
    return option == KEEP ? rq_kept_encoding(item->tensor)
                          : (rq_encoding){codecs[option / GROUPS], 128U >> option % GROUPS};
}

static bool sample_noise(struct item *item, rq_method method, rq_arena *arena, rq_error *error) {
    rq_trial_rows sample;
    if (!rq_trial_read(&sample, item->tensor, SAMPLED_ROWS, arena, error))
        return false;
    if (!isfinite(rq_peak(sample.values, sample.rows * sample.cols, rq_isa_best())))
        return true; /* converting it will say where */
    for (size_t option = 0; option < KEEP; option++) {
        const rq_encoding encoding = encoding_of(item, option);
        rq_stats stats;
        if (!rq_trial_encode(&sample, encoding, method, &stats, error))
            return false;
        const bool exact = stats.noise == 0 || rq_carries(item->tensor->encoding, encoding);
        item->noise[option] = exact ? 0 : fmin(stats.noise / stats.signal, 1);
        if (rq_encoding_equal(encoding, RQ_PROBE_ENCODING))
            item->probe_noise = item->noise[option];
    }
    return true;
}

static bool sample_item(void *context, size_t index, rq_error *error) {
    const struct choices *choices = context;
    rq_arena arena = {0};
    const bool ok = sample_noise(&choices->items[index], choices->method, &arena, error);
    rq_arena_free(&arena);
    return ok;
}

/* What the text cannot measure keeps its prior, brought to the scale of what it can. */
static bool weigh_items(const struct choices *choices, const rq_checkpoint *source,
                        const rq_corpus *corpus, const rq_observer *observer, rq_arena *arena,
                        rq_error *error) {
    size_t layers = 0;
    for (size_t i = 0; i < source->tensor_count; i++)
        layers = rq_max(layers, (size_t)(rq_layer_of(source->tensors[i].name, true) + 1));
    rq_sensitivity *probes = rq_arena_alloc(arena, choices->count, sizeof *probes, error);
    for (size_t i = 0; probes && i < choices->count; i++)
        probes[i] = (rq_sensitivity){choices->items[i].tensor, NAN};
    if (!probes || (corpus && !rq_measure_sensitivities(probes, choices->count, source, corpus,
                                                        observer, error)))
        return false;

    double measured = 0, guessed = 0;
    for (size_t i = 0; i < choices->count; i++) {
        struct item *item = &choices->items[i];
        item->sensitivity = rq_prior_sensitivity(item->tensor, source, layers);
        probes[i].kl /= item->probe_noise;
        if (isnormal(probes[i].kl) && probes[i].kl > 0) {
            measured += probes[i].kl;
            guessed += item->sensitivity;
        }
    }
    for (size_t i = 0; measured && i < choices->count; i++)
        choices->items[i].sensitivity = isnormal(probes[i].kl) && probes[i].kl > 0
                                            ? probes[i].kl
                                            : choices->items[i].sensitivity * measured / guessed;
    return true;
}

/* Each item takes the option with the least error plus `price` for each byte. */
static uint64_t choose_at(const struct choices *choices, double price) {
    uint64_t total = 0;
    for (struct item *item = choices->items; item < choices->items + choices->count; item++) {
        double least = INFINITY;
        for (size_t option = 0; option < OPTIONS; option++) {
            const double cost =
                item->sensitivity * item->noise[option] + price * (double)item->bytes[option];
            if (cost < least) {
                least = cost;
                item->choice = option;
            }
        }
        total += item->bytes[item->choice];
    }
    return total;
}

struct step {
    struct item *item;
    size_t option;
    double bytes, gain;
};

/* Steps are numbered through the items' options. */
static struct step step_at(const struct choices *choices, size_t index) {
    struct item *item = &choices->items[index / OPTIONS];
    const size_t option = index % OPTIONS;
    return (struct step){item, option,
                         (double)item->bytes[option] - (double)item->bytes[item->choice],
                         item->sensitivity * (item->noise[item->choice] - item->noise[option])};
}

static void take(struct step step, uint64_t *left) {
    *left += step.item->bytes[step.item->choice] - step.item->bytes[step.option];
    step.item->choice = step.option;
}

static struct step better(struct step a, struct step b) {
    return b.gain / b.bytes > a.gain / a.bytes ? b : a;
}

/* Enters the item's step that buys most for each byte, among those that fit. */
static void enter(const struct choices *choices, size_t item, uint64_t left) {
    struct step *nodes = choices->tournament, best = {.bytes = 1};
    for (size_t option = 0; option < OPTIONS; option++) {
        const struct step step = step_at(choices, item * OPTIONS + option);
        if (step.bytes > 0 && step.bytes <= (double)left)
            best = better(best, step);
    }
    nodes[choices->count + item] = best;
    for (size_t node = (choices->count + item) / 2; node; node /= 2)
        nodes[node] = better(nodes[2 * node], nodes[2 * node + 1]);
}

/* Takes the best step again and again. One that has ceased to fit gives way to its item's next. */
static void upgrade(const struct choices *choices, uint64_t *left) {
    for (size_t node = 0; node < 2 * choices->count; node++)
        choices->tournament[node] = (struct step){.bytes = 1};
    for (size_t item = 0; item < choices->count; item++)
        enter(choices, item, *left);
    while (choices->count && choices->tournament[1].item) {
        const struct step best = choices->tournament[1];
        if (best.bytes <= (double)*left)
            take(best, left);
        enter(choices, (size_t)(best.item - choices->items), *left);
    }
}

/* Pays for a step that is too large with a step down elsewhere, where the two together gain or
 * leave no more than `slack`. Each such step is larger than the slack, so there are few. */
static bool exchange_one(const struct choices *choices, uint64_t *left, uint64_t slack) {
    struct step best_up = {.gain = -INFINITY}, best_down = {0};
    for (size_t i = 0; i < choices->count * OPTIONS; i++) {
        const struct step up = step_at(choices, i);
        for (size_t j = 0; up.gain > 0 && j < choices->count * OPTIONS; j++) {
            const struct step down = step_at(choices, j);
            const double bytes = up.bytes + down.bytes, gain = up.gain + down.gain;
            if (down.item != up.item && bytes > 0 && bytes <= (double)*left &&
                (gain > 0 || bytes >= (double)(*left - slack)) &&
                gain > best_up.gain + best_down.gain) {
                best_up = up;
                best_down = down;
            }
        }
    }
    if (best_up.item) {
        take(best_down, left);
        take(best_up, left);
    }
    return best_up.item;
}

/* Finds the lowest price of a byte that fits, and then spends what that leaves. */
static void choose(const struct choices *choices, uint64_t budget) {
    double cheap = 1e-40, dear = 1e20;
    for (int step = 0; step < 60; step++) {
        const double price = sqrt(cheap * dear);
        *(choose_at(choices, price) <= budget ? &dear : &cheap) = price;
    }
    uint64_t left = budget - choose_at(choices, dear);
    const uint64_t slack = budget / 100;
    do
        upgrade(choices, &left);
    while (left > slack && exchange_one(choices, &left, slack));
}

static bool is_open(const rq_recipe *recipe, const rq_tensor *tensor) {
    return !rq_recipe_rule_for(recipe, tensor) && rq_role_of(tensor) < RQ_DELICATE &&
           rq_tensor_cols(tensor) <= RQ_MAX_COLS;
}

static int by_tensor(const void *left, const void *right) {
    const rq_tensor *a = ((const struct item *)left)->tensor,
                    *b = ((const struct item *)right)->tensor;
    return (a > b) - (a < b);
}

/* Returns the bytes of all the other tensors, and adds the items' fewest to `*smallest`. */
static uint64_t list_items(struct choices *choices, const rq_plan *plan, uint64_t *smallest) {
    uint64_t fixed = rq_plan_bytes(plan);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_tensor *tensor = plan->origins[i].tensor;
        if (!is_open(plan->recipe, tensor))
            continue;
        struct item *item = &choices->items[choices->count++];
        item->tensor = tensor;
        uint64_t fewest = UINT64_MAX;
        for (size_t option = 0; option < OPTIONS; option++) {
            item->bytes[option] = rq_encoded_bytes(encoding_of(item, option), &tensor->shape);
            fewest = rq_min(fewest, item->bytes[option]);
        }
        *smallest += fewest;
        fixed -= rq_encoded_bytes(plan->tensors[i].encoding, &tensor->shape);
    }
    qsort(choices->items, choices->count, sizeof(struct item), by_tensor);
    return fixed;
}

bool rq_spend_budget(rq_recipe *recipe, const rq_checkpoint *source, uint64_t bytes, double bits,
                     const rq_corpus *corpus, const rq_observer *observer, rq_arena *arena,
                     rq_error *error) {
    rq_plan plan;
    struct choices choices = {
        rq_arena_alloc(arena, source->tensor_count, sizeof(struct item), error), 0, recipe->method,
        rq_arena_alloc(arena, source->tensor_count, 2 * sizeof(struct step), error)};
    if (!choices.items || !choices.tournament ||
        !rq_plan_make(&plan, source, recipe, NULL, arena, error))
        return false;
    const double parameters = (double)rq_plan_parameters(&plan);
    const uint64_t budget = bytes ? bytes : (uint64_t)(bits * parameters / 8);
    uint64_t smallest = 0, spent = 0;
    const uint64_t fixed = list_items(&choices, &plan, &smallest);
    if (budget < fixed + smallest)
        return rq_fail_usage(error,
                             "a budget of %" PRIu64 " bytes cannot be met: the smallest is %" PRIu64
                             " bytes, or %.2f bits a weight",
                             budget, fixed + smallest,
                             ceil(800 * (double)(fixed + smallest) / parameters) / 100);
    if (!rq_parallel_for(choices.count, sample_item, &choices, error) ||
        !weigh_items(&choices, source, corpus, observer, arena, error))
        return false;
    choose(&choices, budget - fixed);

    for (const struct item *item = choices.items; item < choices.items + choices.count; item++) {
        const rq_label label = rq_encoding_label(encoding_of(item, item->choice));
        if (!rq_recipe_pin(recipe, item->tensor, item->choice == KEEP ? "keep" : label.text, arena,
                           error))
            return false;
        spent += item->bytes[item->choice];
    }
    if (fixed + spent < budget - budget / 100)
        rq_warn(observer, "%s of the budget is left: no step that fits would lower the error",
                rq_size_label(budget - fixed - spent).text);
    recipe->bounded = true;
    return rq_recipe_parse(recipe, arena, error);
}
