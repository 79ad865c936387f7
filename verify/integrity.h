/* Whether a converted model still holds the bytes that its manifest or its record lists. */
#pragma once

#include "base/observer.h"
#include "runtime/engine.h"
#include "verify/report.h"

/* Hashes every file and every tensor's parts in one pass. It needs nothing but the manifest to be
 * readable. A checkpoint that has no hashes leaves the report as it is. */
bool rq_verify_files(rq_report *report, const char *path, const rq_observer *observer,
                     rq_error *error);

/* After that: the first failure that no edit explains, or NULL. */
const rq_failure *rq_first_damage(const rq_report *report);

/* The same check for a checkpoint that is an input. Damage is then an error, and what may be an
 * edit is a warning. */
bool rq_require_intact(const rq_team *team, const char *path, const rq_observer *observer,
                       rq_error *error);

/* Before an engine loads. A directory's tensors are checked as they are read, but a GGUF's hashes
 * are of the tensors as it stores them, so they take a pass of their own. */
bool rq_require_intact_ggufs(const rq_engine *engine, const rq_observer *observer, rq_error *error);
