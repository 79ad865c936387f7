/* Joins the other processes that mpirun started. */
#pragma once

#include "tools/mpi/plugin.h"

/* Starts zeroed, and stays so in a lone process. */
typedef struct cli_ranks {
    const cli_mpi *mpi;
    rq_team team;
} cli_ranks;

bool cli_ranks_join(cli_ranks *ranks, rq_error *error);

/* Waits for the others. A rank that has failed exits without this, and mpirun ends the rest. */
void cli_ranks_leave(const cli_ranks *ranks);

static inline const rq_team *cli_team(const cli_ranks *ranks) {
    return ranks->mpi ? &ranks->team : NULL;
}
