/* MPI is a plug-in, so that the tools neither need its library nor spend time loading it. */
#pragma once

#include "base/team.h"

#define CLI_MPI_FILE "librequant-mpi.so"
#define CLI_MPI_SYMBOL "requant_mpi"

typedef struct cli_mpi {
    bool (*join)(rq_team *team, rq_error *error);
    void (*leave)(void);
} cli_mpi;
