/* The tensors that lost most, for a summary. */
#pragma once

#include "quant/encoding.h"
#include "quant/stats.h"

enum { CLI_RANKED = 5 };

/* Starts zeroed. */
typedef struct cli_ranking {
    struct cli_ranked {
        const char *name;
        rq_encoding encoding;
        double sqnr_db;
    } worst[CLI_RANKED + 1];
    size_t count;
} cli_ranking;

/* An exact tensor is passed over. */
void cli_rank(cli_ranking *ranking, const char *name, rq_encoding encoding, const rq_stats *stats);
void cli_print_ranking(const cli_ranking *ranking);
