#include "requant.h"

const char *rq_version(void) {
    return RQ_VERSION;
}
