/* What requant-verify prints for people, worst first. */
#pragma once

#include "verify/job.h"

/* One model gets all its findings, and several a table. */
void cli_print_summary(const rq_verify_job *job, bool quiet);
