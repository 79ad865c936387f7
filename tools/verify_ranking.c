#include "tools/verify_ranking.h"

#include <string.h>

#include "tools/terminal.h"

static rq_label difference_label(const rq_place *place) {
    const rq_interval difference = rq_place_difference(place - 1, place);
    rq_label label;
    if (isnan(difference.low))
        snprintf(label.text, sizeof label.text, "+%.2g (no interval)", difference.value);
    else
        snprintf(label.text, sizeof label.text, "+%.2g (%.2g to %.2g)", difference.value,
                 difference.low, difference.high);
    return label;
}

/* The places above that it can't be told from, and its flags. */
static void write_notes(char *notes, size_t size, const rq_ranking *ranking, size_t index) {
    const rq_place *place = &ranking->places[index];
    *notes = 0;
    for (size_t i = 0; i < index; i++) {
        const size_t used = strlen(notes);
        if (!rq_tells_apart(rq_place_difference(&ranking->places[i], place)))
            snprintf(notes + used, size - used, "%s#%zu", used ? ", " : "  can't be told from ",
                     i + 1);
    }
    const rq_label flags = rq_place_flags(place);
    const size_t used = strlen(notes);
    if (*flags.text)
        snprintf(notes + used, size - used, "  FLAGGED: %s", flags.text);
}

void cli_print_places(const rq_ranking *ranking) {
    const rq_model_error *found = ranking->places->found;
    size_t width = strlen("model");
    for (size_t i = 0; i < ranking->count; i++)
        width = rq_max(width, strlen(ranking->places[i].candidate->path));
    cli_line(stdout, "ranking on %s, by %s%zu window%s:", ranking->text,
             found->replies_only ? "the assistant's turns in " : "", found->window_count,
             found->window_count == 1 ? "" : "s");
    cli_line(stdout, "     %-*s  %-9s  %s", (int)width, "model", "mean KL",
             "more than the one above (95% interval)");
    for (size_t i = 0; i < ranking->count; i++) {
        const rq_place *place = &ranking->places[i];
        char notes[512];
        write_notes(notes, sizeof notes, ranking, i);
        cli_line(stdout, "%3zu  %-*s  %-9.3g  %s%s", i + 1, (int)width, place->candidate->path,
                 place->found->kl_mean.value, i ? difference_label(place).text : "-", notes);
    }
    if (found->window_count < RQ_FEW_WINDOWS)
        cli_line(stdout, "     so few windows tell little; take %zu tokens or more",
                 RQ_FEW_WINDOWS * found->context);
}
