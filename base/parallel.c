#include "base/parallel.h"

#include <stdatomic.h>

bool rq_parallel_for(size_t count, rq_task *task, void *context, rq_error *error) {
    atomic_size_t failed = count;
#pragma omp parallel for schedule(monotonic : dynamic) if (count > 1)
    for (size_t i = 0; i < count; i++) {
        rq_error own;
        if (i > atomic_load(&failed) || task(context, i, &own))
            continue;
#pragma omp critical(rq_parallel_for)
        if (i < atomic_load(&failed)) {
            atomic_store(&failed, i);
            *error = own;
        }
    }
    return atomic_load(&failed) == count;
}
