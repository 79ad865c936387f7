/* Writes an export plan's items as they are, band by band on all threads. */
#pragma once

#include "convert/export/files.h"

/* Adds the errors to the outcomes. */
bool rq_stream_items(const rq_export_files *files, const rq_item *items, size_t count,
                     const rq_observer *observer, rq_error *error);

/* Creates the plan's files, streams all its items, and syncs them. */
bool rq_write_export(rq_export_files *files, const rq_export_plan *plan, const char *directory,
                     rq_error *error);
