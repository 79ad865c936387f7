#include "tools/ranking.h"

#include "base/arith.h"
#include "tools/terminal.h"

void cli_rank(cli_ranking *ranking, const char *name, rq_encoding encoding, const rq_stats *stats) {
    if (stats->noise == 0)
        return;
    const struct cli_ranked entry = {name, encoding, rq_sqnr_db(stats)};
    size_t place = ranking->count;
    for (; place && ranking->worst[place - 1].sqnr_db > entry.sqnr_db; place--)
        ranking->worst[place] = ranking->worst[place - 1];
    ranking->worst[place] = entry;
    ranking->count = rq_min(ranking->count + 1, CLI_RANKED);
}

void cli_print_ranking(const cli_ranking *ranking) {
    if (ranking->count)
        cli_line(stdout, "lowest signal-to-noise ratios:");
    for (size_t i = 0; i < ranking->count; i++)
        cli_line(stdout, "  %6.2f dB  %-10s %s", ranking->worst[i].sqnr_db,
                 rq_encoding_label(ranking->worst[i].encoding).text, ranking->worst[i].name);
}
