/* Whether a converted directory still holds the bytes that its manifest lists. */
#pragma once

#include "base/observer.h"
#include "verify/report.h"

/* Hashes every file and every tensor's parts in one pass. It needs nothing but the manifest to be
 * readable. Any other kind of checkpoint has no hashes, and leaves the report as it is. */
bool rq_verify_files(rq_report *report, const char *path, const rq_observer *observer,
                     rq_error *error);

/* The same for a checkpoint that is an input: damage is then an error. */
bool rq_require_intact(const rq_team *team, const char *path, const rq_observer *observer,
                       rq_error *error);
