#include "tools/ranks.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/plugins.h"

/* Open MPI's launcher sets the first, and MPICH's the second. */
static long launched_ranks(void) {
    const char *count = getenv("OMPI_COMM_WORLD_SIZE");
    count = count ? count : getenv("PMI_SIZE");
    return count ? strtol(count, NULL, 10) : 1;
}

/* MPI's own plug-ins need its symbols, hence RTLD_GLOBAL. */
static const cli_mpi *load(const char *path, rq_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    const cli_mpi *mpi = library ? dlsym(library, CLI_MPI_SYMBOL) : NULL;
    if (!mpi)
        rq_fail(error,
                "started as one of several ranks, but this build has no MPI (%s); install "
                "libopenmpi-dev and build again",
                dlerror());
    return mpi;
}

bool cli_ranks_join(cli_ranks *ranks, rq_error *error) {
    const long launched = launched_ranks();
    if (launched < 2)
        return true;
    rq_arena arena = {0};
    const char *path = rq_path_of_plugin(&arena, CLI_MPI_FILE, error);
    const cli_mpi *mpi = path ? load(path, error) : NULL;
    rq_arena_free(&arena);
    if (!mpi || !mpi->join(&ranks->team, error))
        return false;
    ranks->mpi = mpi;
    return ranks->team.size == (size_t)launched ||
           rq_fail(error, "this mpirun belongs to another MPI than requant was built with");
}

void cli_ranks_leave(const cli_ranks *ranks) {
    if (ranks->mpi)
        ranks->mpi->leave();
}
