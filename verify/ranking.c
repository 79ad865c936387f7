#include "verify/ranking.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "verify/agreement.h"
#include "verify/verdict.h"

/* Two files of one preset differ by less, and then the closer is the better buy. */
static const double same_size = 1.01;

static double kl_of(const rq_place *place) {
    return place->found->kl_mean.value;
}

static uint64_t bytes_of(const rq_place *place) {
    return rq_checkpoint_bytes(place->candidate->checkpoint);
}

static int by_kl(const void *left, const void *right) {
    const rq_place *a = left, *b = right;
    const int order = rq_largest_first(kl_of(b), kl_of(a));
    return order ? order : (a->candidate > b->candidate) - (a->candidate < b->candidate);
}

static bool is_on_frontier(const rq_ranking *ranking, const rq_place *place) {
    const uint64_t bytes = bytes_of(place);
    for (const rq_place *other = ranking->places; other < ranking->places + ranking->count; other++)
        if (kl_of(other) < kl_of(place) ? bytes_of(other) <= bytes
                                        : kl_of(other) == kl_of(place) && bytes_of(other) < bytes)
            return false;
    return true;
}

/* A `text` past the last stands for each model's worst. */
static bool rank(rq_ranking *ranking, const rq_candidate *candidates, size_t count, size_t text,
                 rq_arena *arena, rq_error *error) {
    if (!(ranking->places = rq_arena_alloc(arena, count, sizeof(rq_place), error)))
        return false;
    for (const rq_candidate *each = candidates; each < candidates + count; each++) {
        const rq_report *report = &each->report;
        const rq_model_error *found =
            text < report->text_count ? &report->texts[text] : report->model;
        if (found && !rq_has_agreement(found) && isfinite(found->kl_mean.value))
            ranking->places[ranking->count++] = (rq_place){each, .found = found};
    }
    qsort(ranking->places, ranking->count, sizeof(rq_place), by_kl);
    for (size_t i = 0; i < ranking->count; i++)
        ranking->places[i].on_frontier = is_on_frontier(ranking, &ranking->places[i]);
    return true;
}

static bool will_do(const rq_selection *selection, const rq_place *place, bool may_have_failed) {
    return kl_of(place) <= selection->kl_limit &&
           (may_have_failed || !place->candidate->report.failure_count);
}

static const rq_place *smallest_that_will_do(const rq_selection *selection, bool may_have_failed) {
    const rq_place *first = selection->overall.places, *end = first + selection->overall.count;
    double least = INFINITY;
    for (const rq_place *place = first; place < end; place++)
        if (will_do(selection, place, may_have_failed))
            least = fmin(least, (double)bytes_of(place));
    for (const rq_place *place = first; place < end; place++)
        if (will_do(selection, place, may_have_failed) &&
            (double)bytes_of(place) <= least * same_size)
            return place;
    return NULL;
}

/* `goal` is what a model that will do does. */
static const char *advise(rq_selection *selection, const char *goal, rq_arena *arena,
                          rq_error *error) {
    const bool is_alone = selection->overall.count == 1;
    const rq_place *sound = smallest_that_will_do(selection, false);
    const rq_place *any = smallest_that_will_do(selection, true);
    if (sound) {
        selection->chosen = sound->candidate;
        const char *reason = is_alone       ? "it"
                             : sound == any ? "it is the smallest that"
                                            : "it is the smallest that passes every check and";
        return rq_arena_printf(arena, error, "Use %s (%s): %s %s.", sound->candidate->path,
                               rq_size_label(bytes_of(sound)).text, reason, goal);
    }
    if (any)
        return rq_arena_printf(arena, error,
                               "%s %s%s, but it failed a check (%s), so put that right before you "
                               "use it.",
                               any->candidate->path, is_alone ? "" : "is the smallest that ", goal,
                               rq_failed_checks(&any->candidate->report).text);
    const char *nearest = selection->overall.places->candidate->path;
    if (is_alone)
        return rq_arena_printf(arena, error,
                               "Try more bits, or calibration, for a model that %s: %s does not.",
                               goal, nearest);
    return rq_arena_printf(arena, error,
                           "Try more bits, or calibration: none of these %s, though %s comes "
                           "nearest.",
                           goal, nearest);
}

bool rq_select(rq_selection *selection, const rq_candidate *candidates, size_t count, double max_kl,
               rq_arena *arena, rq_error *error) {
    *selection = (rq_selection){candidates, .kl_limit = isnan(max_kl) ? RQ_CLOSE_KL : max_kl};
    if (!rank(&selection->overall, candidates, count, SIZE_MAX, arena, error))
        return false;
    if (!selection->overall.count)
        return true;
    const rq_report *measured = &selection->overall.places->candidate->report;
    const size_t texts = selection->ranking_count = measured->text_count;
    if (!(selection->rankings = rq_arena_alloc(arena, texts, sizeof(rq_ranking), error)))
        return false;
    for (size_t i = 0; i < texts; i++) {
        selection->rankings[i].text = measured->texts[i].path;
        if (!rank(&selection->rankings[i], candidates, count, i, arena, error))
            return false;
    }
    const char *where = texts > 1 ? "every text" : rq_path_name(measured->texts->path);
    const char *goal =
        isnan(max_kl)
            ? rq_arena_printf(arena, error, "stays close to the source on %s", where)
            : rq_arena_printf(arena, error, "stays within a KL of %g on %s", max_kl, where);
    return goal && (selection->advice = advise(selection, goal, arena, error));
}

rq_label rq_place_flags(const rq_place *place) {
    const rq_report *report = &place->candidate->report;
    rq_label flags = rq_failed_checks(report);
    const size_t used = strlen(flags.text);
    if (rq_names_contain(&report->seen_texts, place->found->path))
        snprintf(flags.text + used, sizeof flags.text - used, "%scalibrated on this text",
                 used ? ", " : "");
    return flags;
}

rq_interval rq_place_difference(const rq_place *closer, const rq_place *farther) {
    const rq_model_error *a = closer->found, *b = farther->found;
    bool is_paired = a->context == b->context && a->window_count == b->window_count;
    for (size_t i = 0; is_paired && i < a->window_count; i++)
        is_paired = a->windows[i].positions == b->windows[i].positions;
    rq_interval difference =
        rq_paired_interval(a->windows, b->windows, is_paired ? a->window_count : 0);
    difference.value = kl_of(farther) - kl_of(closer);
    return difference;
}

static size_t index_of(const rq_selection *selection, const rq_candidate *candidate) {
    return (size_t)(candidate - selection->candidates);
}

static void add_places(rq_json_builder *json, cJSON *list, const rq_selection *selection,
                       const rq_ranking *ranking) {
    for (const rq_place *place = ranking->places; place < ranking->places + ranking->count;
         place++) {
        cJSON *item = rq_json_add_object(json, list, NULL);
        rq_json_add_uint(json, item, "model", index_of(selection, place->candidate));
        rq_json_add_string(json, item, "path", place->candidate->path);
        rq_json_add_uint(json, item, "bytes", bytes_of(place));
        rq_json_add_number(json, item, "kl_mean", kl_of(place));
        rq_json_add_bool(json, item, "on_frontier", place->on_frontier);
        const rq_label flags = rq_place_flags(place);
        rq_json_add_string(json, item, "flagged", *flags.text ? flags.text : NULL);
    }
}

static void add_pair(rq_json_builder *json, cJSON *item, const rq_selection *selection,
                     const rq_place *closer, const rq_place *farther) {
    const rq_interval difference = rq_place_difference(closer, farther);
    rq_json_add_uint(json, item, "closer", index_of(selection, closer->candidate));
    rq_json_add_uint(json, item, "farther", index_of(selection, farther->candidate));
    rq_json_add_number(json, item, "difference", difference.value);
    rq_json_add_number(json, item, "low", difference.low);
    rq_json_add_number(json, item, "high", difference.high);
    rq_json_add_bool(json, item, "told_apart", rq_tells_apart(difference));
}

void rq_selection_to_json(rq_json_builder *json, cJSON *parent, const rq_selection *selection) {
    if (!selection->advice)
        return;
    cJSON *summary = rq_json_add_object(json, parent, "choice");
    rq_json_add_string(json, summary, "advice", selection->advice);
    rq_json_add_number(json, summary, "model",
                       selection->chosen ? (double)index_of(selection, selection->chosen) : NAN);
    rq_json_add_number(json, summary, "kl_limit", selection->kl_limit);
    add_places(json, rq_json_add_array(json, summary, "places"), selection, &selection->overall);

    cJSON *rankings = rq_json_add_array(json, parent, "rankings");
    for (size_t text = 0; text < selection->ranking_count; text++) {
        const rq_ranking *ranking = &selection->rankings[text];
        cJSON *item = rq_json_add_object(json, rankings, NULL);
        rq_json_add_string(json, item, "text", ranking->text);
        add_places(json, rq_json_add_array(json, item, "places"), selection, ranking);
        cJSON *pairs = rq_json_add_array(json, item, "pairs");
        for (size_t i = 0; i < ranking->count; i++)
            for (size_t j = i + 1; j < ranking->count; j++)
                add_pair(json, rq_json_add_object(json, pairs, NULL), selection,
                         &ranking->places[i], &ranking->places[j]);
    }
}
