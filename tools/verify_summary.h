/* What requant-verify prints for people, worst first. */
#pragma once

#include "verify/report.h"

/* One model gets all its findings, and several a table. `device` ran the kernels. */
void cli_print_summary(const rq_candidate *candidates, size_t count, const char *device,
                       bool quiet);
