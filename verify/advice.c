#include "verify/advice.h"

#include <stdio.h>
#include <string.h>

#include "base/parallel.h"
#include "formats/names.h"
#include "verify/trial.h"

static const char *const choices[] = {"int4", "int4:g32", "int5", "int6", "int8", "bf16", "f16"};

enum { CHOICES = RQ_COUNT(choices), SAMPLED_ROWS = 32, BUDGET_ONE_IN = 10, PRICES = 80 };

struct offer {
    double kl_saved;
    uint64_t bytes; /* that it adds; 0 where there is no offer */
};

struct item {
    const rq_tensor_error *entry;
    const char *projection; /* its name after the layer's number, or its whole name */
    long layer;
    struct offer offers[CHOICES];
    bool taken;
};

struct market {
    const rq_report *report;
    struct item *items; /* by projection, and then by layer */
    size_t count;
    rq_encoding encodings[CHOICES];
    double price; /* the KL that a byte must save */
};

/* One projection in every layer, or in those of a decade where it is worth its price. */
struct rule {
    struct item *first, *end;
    bool everywhere;
    size_t choice;
    struct offer sum;
};

/* Σ (w − ŵ)² over Σ w². */
static bool try_encoding(const rq_trial_rows *sample, rq_encoding encoding, double *noise,
                         rq_error *error) {
    rq_stats stats;
    if (!rq_trial_encode(sample, encoding, RQ_SEARCH, &stats, error))
        return false;
    *noise = stats.noise / stats.signal;
    return true;
}

/* A tensor's KL is taken to fall as its squared error does. */
static bool make_offers(void *context, size_t index, rq_error *error) {
    const struct market *market = context;
    struct item *item = &market->items[index];
    const rq_tensor_error *entry = item->entry;
    const rq_tensor *original = entry->original;
    /* Only tensors of the forward pass have a share, so a rule holds no name that a file chose. */
    if (!(entry->kl_share > 0) || !isfinite(entry->stats.noise))
        return true;
    rq_arena arena = {0};
    rq_trial_rows sample;
    bool ok = rq_trial_read(&sample, original, SAMPLED_ROWS, &arena, error);

    /* Calibration raises the weights' error to lower the outputs', so compare like with like. */
    double now = entry->stats.noise / entry->stats.signal, then;
    const rq_encoding current = entry->tensor->encoding;
    if (ok && current.codec != &rq_plain && rq_encoding_is_writable(current))
        ok = try_encoding(&sample, current, &now, error);
    const uint64_t held = rq_tensor_bytes(entry->tensor);
    const double kl = entry->kl_share * market->report->model->kl_mean.value;
    for (size_t i = 0; ok && i < CHOICES; i++) {
        const uint64_t bytes = rq_encoded_bytes(market->encodings[i], &original->shape);
        if (bytes > held && (ok = try_encoding(&sample, market->encodings[i], &then, error)) &&
            then < now)
            item->offers[i] = (struct offer){kl * (1 - then / now), bytes - held};
    }
    rq_arena_free(&arena);
    return ok;
}

static double profit(const struct market *market, struct offer offer) {
    return offer.kl_saved - market->price * (double)offer.bytes;
}

static bool covers(const struct market *market, const struct rule *rule, const struct item *item) {
    return rule->everywhere || (!item->taken && profit(market, item->offers[rule->choice]) > 0);
}

static void consider(const struct market *market, struct rule rule, struct rule *best) {
    for (const struct item *item = rule.first; item < rule.end; item++) {
        const struct offer *offer = &item->offers[rule.choice];
        if (!covers(market, &rule, item))
            continue;
        if (item->taken || !offer->bytes)
            return;
        rule.sum.kl_saved += offer->kl_saved;
        rule.sum.bytes += offer->bytes;
    }
    if (profit(market, rule.sum) > profit(market, best->sum))
        *best = rule;
}

/* The end of the items that share `first`'s projection and, unless `everywhere`, its decade. */
static struct item *run_end(const struct market *market, struct item *first, bool everywhere) {
    struct item *end = first;
    while (end < market->items + market->count && strcmp(end->projection, first->projection) == 0 &&
           (everywhere || end->layer / 10 == first->layer / 10))
        end++;
    return end;
}

static struct rule best_rule(const struct market *market) {
    struct rule best = {0};
    for (int everywhere = 1; everywhere >= 0; everywhere--)
        for (struct item *first = market->items, *end; first < market->items + market->count;
             first = end) {
            end = run_end(market, first, everywhere);
            for (size_t choice = 0; choice < CHOICES; choice++)
                consider(market, (struct rule){first, end, everywhere, .choice = choice}, &best);
        }
    return best;
}

/* Marks the rule's tensors as taken, and spells it. */
static rq_label take(const struct market *market, const struct rule *rule) {
    char digits[11] = "", layers[32] = "*";
    for (struct item *item = rule->first; item < rule->end; item++)
        if (covers(market, rule, item)) {
            item->taken = true;
            if (!rule->everywhere)
                digits[strlen(digits)] = (char)('0' + item->layer % 10);
        }
    const long layer = rule->first->layer;
    const size_t count = strlen(digits);
    if (count > 2 && (size_t)(digits[count - 1] - digits[0]) == count - 1)
        memcpy(digits + 1, (char[]){'-', digits[count - 1], 0}, 3);
    if (count) /* a precision of 0 prints no digit for the first decade */
        snprintf(layers, sizeof layers, count > 1 ? "%.0d[%s]" : "%.0d%s", (int)layer / 10, digits);
    rq_label text;
    if (layer < 0)
        snprintf(text.text, sizeof text.text, "%s=%s", rule->first->projection,
                 choices[rule->choice]);
    else
        snprintf(text.text, sizeof text.text, RQ_LAYER_PREFIX "%s.%s=%s", layers,
                 rule->first->projection, choices[rule->choice]);
    return text;
}

struct basket {
    struct offer sum;
    size_t count;
    struct offer offers[RQ_MAX_ADVICE];
    rq_label rules[RQ_MAX_ADVICE];
};

static struct basket shop(const struct market *market) {
    struct basket basket = {0};
    for (size_t i = 0; i < market->count; i++)
        market->items[i].taken = false;
    for (struct rule rule; basket.count < RQ_MAX_ADVICE && (rule = best_rule(market)).first;) {
        basket.sum.kl_saved += rule.sum.kl_saved;
        basket.sum.bytes += rule.sum.bytes;
        basket.offers[basket.count] = rule.sum;
        basket.rules[basket.count++] = take(market, &rule);
    }
    return basket;
}

/* Lowers the price from that of the best offer, and keeps the best basket within the budget. */
static struct basket best_basket(struct market *market) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < market->report->tensor_count; i++)
        bytes += rq_tensor_bytes(market->report->tensors[i].tensor);
    for (size_t i = 0; i < market->count * CHOICES; i++) {
        const struct offer *offer = &market->items[i / CHOICES].offers[i % CHOICES];
        if (offer->bytes)
            market->price = fmax(market->price, offer->kl_saved / (double)offer->bytes);
    }
    struct basket best = {0};
    for (int step = 0; step < PRICES; step++) {
        market->price *= 0.9;
        const struct basket basket = shop(market);
        if (!best.count ||
            (basket.sum.bytes <= bytes / BUDGET_ONE_IN && basket.sum.kl_saved > best.sum.kl_saved))
            best = basket;
    }
    return best;
}

static int by_projection(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    const int order = strcmp(a->projection, b->projection);
    return order ? order : (a->layer > b->layer) - (a->layer < b->layer);
}

static int by_value(const void *left, const void *right) {
    const rq_advice *a = left, *b = right;
    return rq_largest_first(a->kl_saved / (double)a->added_bytes,
                            b->kl_saved / (double)b->added_bytes);
}

/* Exact tensors are listed too, with no offers, so that no rule for every layer lowers one. */
static bool list_items(struct market *market, rq_arena *arena, rq_error *error) {
    const rq_report *report = market->report;
    if (!(market->items = rq_arena_alloc(arena, report->tensor_count, sizeof(struct item), error)))
        return false;
    for (size_t i = 0; i < report->tensor_count; i++) {
        const rq_tensor_error *entry = &report->tensors[i];
        const char *name = entry->tensor->name;
        const long layer = rq_layer_of(name, false);
        /* A rule names the source's tensors, which may have only one of a tied pair. */
        if (rq_role_of(entry->original) != RQ_OTHER && strcmp(name, entry->original->name) == 0)
            market->items[market->count++] = (struct item){
                entry, layer < 0 ? name : strchr(name + strlen(RQ_LAYER_PREFIX), '.') + 1,
                .layer = layer};
    }
    qsort(market->items, market->count, sizeof(struct item), by_projection);
    return true;
}

bool rq_advise(rq_report *report, rq_error *error) {
    rq_model_error *found = report->model;
    struct market market = {.report = report};
    if (!(found->kl_mean.value > 0))
        return true;
    for (size_t i = 0; i < CHOICES; i++)
        if (!rq_encoding_parse(choices[i], &market.encodings[i], error))
            return false;
    if (!list_items(&market, &report->arena, error) ||
        !rq_parallel_for(market.count, make_offers, &market, error))
        return false;
    const struct basket basket = best_basket(&market);
    for (size_t i = 0; i < basket.count; i++) {
        const char *rule = rq_arena_strdup(&report->arena, basket.rules[i].text, error);
        if (!rule)
            return false;
        found->advice[found->advice_count++] =
            (rq_advice){rule, basket.offers[i].bytes, basket.offers[i].kl_saved};
    }
    qsort(found->advice, found->advice_count, sizeof(rq_advice), by_value);
    return true;
}
