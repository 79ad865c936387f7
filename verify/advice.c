#include "verify/advice.h"

#include <stdio.h>
#include <string.h>

#include "formats/fusion.h"
#include "formats/names.h"
#include "formats/packed/settings.h"
#include "verify/allocation.h"

enum { SAMPLED_ROWS = 32, BUDGET_ONE_IN = 10, PRICES = 80 };

/* A tensor, as rules name it. Its `layer` stands between the name's first `stem` bytes and its
 * `tail`, or is -1 where the tail is the whole name. */
struct item {
    const rq_curve *curve;
    long layer;
    int stem;
    const char *tail;
    bool taken; /* by a rule */
};

struct adviser {
    rq_allocation allocation;
    struct item *items; /* by projection, and then by layer */
    double price;       /* the KL that a byte must save */
};

/* One projection in every layer, or in those of a decade where it is worth its price. */
struct rule {
    struct item *first, *end;
    bool everywhere;
    size_t point;
    rq_trade sum;
};

struct rule_set {
    rq_trade sum;
    size_t count;
    rq_trade trades[RQ_MAX_ADVICE];
    rq_label texts[RQ_MAX_ADVICE];
};

/* It has no bytes unless it adds some and lowers the KL. */
static rq_trade upgrade_to(const rq_curve *curve, size_t point) {
    const rq_trade trade = rq_trade_between(curve, &curve->baseline, &curve->points[point]);
    return trade.bytes > 0 && trade.kl_saved > 0 ? trade : (rq_trade){0};
}

static rq_trade add_trades(rq_trade a, rq_trade b) {
    return (rq_trade){a.bytes + b.bytes, a.kl_saved + b.kl_saved};
}

static double net_gain(const struct adviser *adviser, rq_trade trade) {
    return trade.kl_saved - adviser->price * trade.bytes;
}

static bool covers(const struct adviser *adviser, const struct rule *rule,
                   const struct item *item) {
    return rule->everywhere ||
           (!item->taken && net_gain(adviser, upgrade_to(item->curve, rule->point)) > 0);
}

static void consider(const struct adviser *adviser, struct rule rule, struct rule *best) {
    for (const struct item *item = rule.first; item < rule.end; item++) {
        const rq_trade trade = upgrade_to(item->curve, rule.point);
        if (!covers(adviser, &rule, item))
            continue;
        if (item->taken || !trade.bytes)
            return;
        rule.sum = add_trades(rule.sum, trade);
    }
    if (net_gain(adviser, rule.sum) > net_gain(adviser, best->sum))
        *best = rule;
}

static int compare_projections(const struct item *a, const struct item *b) {
    const int order = a->stem != b->stem ? a->stem - b->stem : strcmp(a->tail, b->tail);
    return order ? order : strncmp(a->curve->tensor->name, b->curve->tensor->name, (size_t)a->stem);
}

/* The end of the items that share `first`'s projection and, unless `everywhere`, its decade. */
static struct item *run_end(const struct adviser *adviser, struct item *first, bool everywhere) {
    struct item *end = first;
    while (end < adviser->items + adviser->allocation.count && !compare_projections(end, first) &&
           (everywhere || end->layer / 10 == first->layer / 10))
        end++;
    return end;
}

static struct rule best_rule(const struct adviser *adviser) {
    const struct item *last = adviser->items + adviser->allocation.count;
    struct rule best = {0};
    for (int everywhere = 1; everywhere >= 0; everywhere--)
        for (struct item *first = adviser->items, *end; first < last; first = end) {
            end = run_end(adviser, first, everywhere);
            for (size_t point = 0; point < adviser->allocation.points; point++)
                consider(adviser, (struct rule){first, end, everywhere, .point = point}, &best);
        }
    return best;
}

/* Marks the rule's tensors as taken, and spells it. */
static rq_label take(const struct adviser *adviser, const struct rule *rule) {
    const struct item *first = rule->first;
    char digits[11] = "", layers[32] = "*";
    for (struct item *item = rule->first; item < rule->end; item++)
        if (covers(adviser, rule, item)) {
            item->taken = true;
            if (!rule->everywhere)
                digits[strlen(digits)] = (char)('0' + item->layer % 10);
        }
    const size_t count = strlen(digits);
    if (count > 2 && (size_t)(digits[count - 1] - digits[0]) == count - 1)
        memcpy(digits + 1, (char[]){'-', digits[count - 1], 0}, 3);
    if (count) /* a precision of 0 prints no digit for the first decade */
        snprintf(layers, sizeof layers, count > 1 ? "%.0d[%s]" : "%.0d%s", (int)first->layer / 10,
                 digits);
    rq_label text;
    snprintf(text.text, sizeof text.text, "%.*s%s%s=%.24s", first->stem, first->curve->tensor->name,
             first->layer < 0 ? "" : layers, first->tail,
             rq_encoding_label(first->curve->points[rule->point].encoding).text);
    return text;
}

static struct rule_set choose_rules(const struct adviser *adviser) {
    struct rule_set set = {0};
    for (size_t i = 0; i < adviser->allocation.count; i++)
        adviser->items[i].taken = false;
    for (struct rule rule; set.count < RQ_MAX_ADVICE && (rule = best_rule(adviser)).first;) {
        set.sum = add_trades(set.sum, rule.sum);
        set.trades[set.count] = rule.sum;
        set.texts[set.count++] = take(adviser, &rule);
    }
    return set;
}

/* With so few rules, a lower price need not give more bytes. So it falls in steps from that of the
 * best upgrade, and the best set within the budget stays. */
static struct rule_set best_rules(struct adviser *adviser, uint64_t budget) {
    const rq_allocation *allocation = &adviser->allocation;
    for (size_t i = 0; i < allocation->count; i++)
        for (size_t point = 0; point < allocation->points; point++) {
            const rq_trade trade = upgrade_to(&allocation->curves[i], point);
            if (trade.bytes)
                adviser->price = fmax(adviser->price, trade.kl_saved / trade.bytes);
        }
    struct rule_set best = {0};
    for (int i = 0; i < PRICES; i++) {
        adviser->price *= 0.9;
        const struct rule_set set = choose_rules(adviser);
        if (!best.count ||
            (set.sum.bytes <= (double)budget && set.sum.kl_saved > best.sum.kl_saved))
            best = set;
    }
    return best;
}

static struct item item_of(const rq_curve *curve) {
    const char *name = curve->tensor->name;
    const long layer = rq_layer_of(name, true);
    char number[32];
    snprintf(number, sizeof number, ".%ld.", layer);
    const char *at = layer < 0 ? NULL : strstr(name, number);
    if (!at)
        return (struct item){curve, -1, .tail = name};
    return (struct item){curve, layer, (int)(at - name) + 1, .tail = at + strlen(number) - 1};
}

/* Each curve starts from the tensor as the model has it. Exact ones are listed too, with no
 * sensitivity, so that no rule for every layer lowers one. */
static void add_curve(struct adviser *adviser, const rq_tensor_error *entry, double kl_share,
                      double kl) {
    const rq_tensor *original = entry->original;
    const rq_encoding current = entry->tensor->encoding;
    const size_t index = adviser->allocation.count;
    rq_curve *curve = rq_allocation_add(&adviser->allocation, original, rq_tensor_cols(original),
                                        (rq_encoding){0}, false);
    adviser->items[index] = item_of(curve);

    curve->baseline = (rq_point){.bytes = rq_tensor_bytes(entry->tensor),
                                 .noise = entry->stats.noise / entry->stats.signal};
    /* Calibration raises the weights' error to lower the outputs', so compare like with like. */
    if (current.codec != &rq_plain && rq_encoding_is_writable(current))
        curve->baseline.encoding = current;

    /* Only tensors of the forward pass have a share, so a rule holds no name that a file chose. */
    const bool matters = kl_share > 0 && isfinite(entry->stats.noise);
    curve->min_bytes = matters ? curve->baseline.bytes + 1 : UINT64_MAX;
    curve->sensitivity = matters ? kl_share * kl : 0;
}

static int by_projection(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    const int order = compare_projections(a, b);
    return order ? order : (a->layer > b->layer) - (a->layer < b->layer);
}

static bool are_joined(const rq_checkpoint *model, const rq_tensor *a, const rq_tensor *b) {
    if (rq_role_of(a) == RQ_EXPERT || rq_role_of(b) == RQ_EXPERT)
        return rq_role_of(a) == rq_role_of(b);
    const rq_tensor *own = rq_layer_of(a->name, true) == rq_layer_of(b->name, true)
                               ? rq_checkpoint_find_logical(model, a->name)
                               : NULL;
    const rq_fusion fusion = own ? rq_fusion_of(model, own) : (rq_fusion){.count = 0};
    for (size_t i = 0; i < fusion.count; i++)
        if (strcmp(model->tensors[fusion.members[i]].name, b->name) == 0)
            return true;
    return false;
}

/* In compressed-tensors a rule takes along all that must share an encoding. So the first of them
 * stands for the rest, with their bytes and their KL. Experts may need codes to be loaded. */
static void join_groups(const rq_allocation *allocation, const rq_checkpoint *model) {
    for (rq_curve *curve = allocation->curves; curve < allocation->curves + allocation->count;
         curve++) {
        for (size_t i = 0; rq_role_of(curve->tensor) == RQ_EXPERT && i < allocation->points; i++)
            if (curve->points[i].encoding.codec == &rq_plain)
                curve->points[i].noise = INFINITY;
        rq_curve *leader = allocation->curves;
        while (leader < curve && !are_joined(model, leader->tensor, curve->tensor))
            leader++;
        if (leader == curve)
            continue;
        curve->follows = leader;
        leader->baseline.bytes += curve->baseline.bytes;
    }
    for (rq_curve *leader = allocation->curves; leader < allocation->curves + allocation->count;
         leader++) {
        double kl = 0, sensitivity = 0;
        for (const rq_curve *curve = leader; curve < allocation->curves + allocation->count;
             curve++)
            if (curve == leader || curve->follows == leader) {
                kl += curve->sensitivity * curve->baseline.noise;
                sensitivity += curve->sensitivity;
            }
        if (sensitivity > 0 && !leader->follows)
            leader->baseline.noise = kl / sensitivity;
    }
    rq_join_followers(allocation);
}

static bool list_items(struct adviser *adviser, rq_report *report, rq_format format,
                       rq_error *error) {
    rq_allocation *allocation = &adviser->allocation;
    const size_t count = report->tensor_count;
    adviser->items = rq_arena_alloc(&report->arena, count, sizeof(struct item), error);
    if (!adviser->items ||
        !rq_allocation_begin(allocation, format, RQ_FOR_ADVICE, count, &report->arena, error))
        return false;
    for (const rq_tensor_error *entry = report->tensors; entry < report->tensors + count; entry++)
        /* A rule names the source's tensors, which may have only one of a tied pair. */
        if (rq_role_of(entry->original) != RQ_OTHER &&
            entry->tensor->module == entry->original->module)
            add_curve(adviser, entry, report->model->effects[entry - report->tensors].kl_share,
                      report->model->kl_mean.value);
    qsort(adviser->items, allocation->count, sizeof(struct item), by_projection);

    if (!rq_estimate_noise(allocation, SAMPLED_ROWS, RQ_SEARCH, error))
        return false;
    for (rq_curve *curve = allocation->curves; curve < allocation->curves + allocation->count;
         curve++)
        curve->sensitivity =
            curve->baseline.noise > 0 ? curve->sensitivity / curve->baseline.noise : 0;
    return true;
}

static int by_value(const void *left, const void *right) {
    const rq_advice *a = left, *b = right;
    return rq_largest_first(a->kl_saved / (double)a->added_bytes,
                            b->kl_saved / (double)b->added_bytes);
}

rq_format rq_advised_format(const rq_checkpoint *model) {
    if (strcmp(model->format, "gguf") == 0)
        return RQ_GGUF_FORMAT;
    if (strcmp(model->format, "mlx") == 0)
        return RQ_MLX_FORMAT;
    return rq_compressed_settings(model) ? RQ_COMPRESSED_FORMAT : RQ_DIRECTORY_FORMAT;
}

bool rq_advise(rq_report *report, const rq_checkpoint *model, rq_error *error) {
    rq_model_error *found = report->model;
    struct adviser adviser = {0};
    if (!(found->kl_mean.value > 0))
        return true;
    if (!list_items(&adviser, report, rq_advised_format(model), error))
        return false;
    if (adviser.allocation.format == RQ_COMPRESSED_FORMAT)
        join_groups(&adviser.allocation, model);
    uint64_t bytes = 0;
    for (size_t i = 0; i < report->tensor_count; i++)
        bytes += rq_tensor_bytes(report->tensors[i].tensor);

    const struct rule_set set = best_rules(&adviser, bytes / BUDGET_ONE_IN);
    for (size_t i = 0; i < set.count; i++) {
        const char *rule = rq_arena_strdup(&report->arena, set.texts[i].text, error);
        if (!rule)
            return false;
        found->advice[found->advice_count++] =
            (rq_advice){rule, (uint64_t)set.trades[i].bytes, set.trades[i].kl_saved};
    }
    qsort(found->advice, found->advice_count, sizeof(rq_advice), by_value);
    return true;
}
