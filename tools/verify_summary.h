/* What requant-verify prints for people, worst first. */
#pragma once

#include "verify/report.h"

/* `model` is NULL where its files were too damaged to open. `device` ran the kernels. */
void cli_print_summary(const rq_report *report, const rq_checkpoint *model, const char *device,
                       bool quiet);
