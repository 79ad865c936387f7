#include "runtime/backend.h"

#include <string.h>

const rq_backend *rq_backend_choose(const char *name, rq_error *why, rq_error *error) {
    static const char no_cuda[] = "this build has no CUDA back end";
    if (strcmp(name, "reference") == 0)
        return &rq_reference_backend;
    if (strcmp(name, "cuda") == 0) {
        rq_fail(error, no_cuda);
        return NULL;
    }
    if (strcmp(name, "auto") == 0)
        rq_fail(why, no_cuda);
    return &rq_cpu_backend;
}
