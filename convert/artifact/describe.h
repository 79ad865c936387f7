/* The manifest that a plan leads to. */
#pragma once

#include "convert/plan.h"
#include "formats/side_files/carried_plan.h"

/* Lists the side files, and copies them into `directory` unless that is NULL. The list has room
 * for the plan's files after them. The fingerprint is left to the caller. */
bool rq_describe_plan(rq_manifest *manifest, const rq_plan *plan, const rq_carried *carried,
                      const char *directory, const rq_observer *observer, rq_arena *arena,
                      rq_error *error);
