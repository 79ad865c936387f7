/* Writes an export plan's files, band by band on all threads. */
#pragma once

#include "convert/export/plan.h"

/* Syncs each file, and adds the errors to the outcomes. */
bool rq_write_export(const rq_export_plan *plan, const char *directory, rq_error *error);
