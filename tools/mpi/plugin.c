#include "tools/mpi/plugin.h"

#include <mpi.h>
#include <time.h>

#include "base/arith.h"

enum { PIECE_BYTES = 1 << 26, NAP_NANOSECONDS = 200000 };

/* MPI's own wait spins, on a core that a slower rank of the same machine could use. */
static int merge_piece(void *data, int size) {
    MPI_Request request;
    int status =
        MPI_Iallreduce(MPI_IN_PLACE, data, size, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD, &request);
    for (int done = 0; status == MPI_SUCCESS && !done;) {
        status = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        if (!done)
            nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
    return status; /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker): MPI_Test ends the request */
}

static bool merge(void *data, size_t size, rq_error *error) {
    for (size_t done = 0; done < size; done += PIECE_BYTES)
        if (merge_piece((char *)data + done, (int)rq_min(size - done, PIECE_BYTES)) != MPI_SUCCESS)
            return rq_fail(error, "MPI lost touch with the other ranks");
    return true;
}

static bool join(rq_team *team, rq_error *error) {
    int provided, rank, size;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided) != MPI_SUCCESS)
        return rq_fail(error, "MPI does not start");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    *team = (rq_team){(size_t)rank, (size_t)size, merge};
    return true;
}

static void leave(void) {
    MPI_Finalize();
}

const cli_mpi requant_mpi = {join, leave};
