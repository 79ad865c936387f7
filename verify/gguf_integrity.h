/* Whether a GGUF still holds the bytes that its record lists. */
#pragma once

#include "base/observer.h"
#include "verify/report.h"

/* Every byte of every shard is under a hash, or must be zero. A file with no hashes leaves the
 * report as it is. */
bool rq_verify_gguf(rq_report *report, const char *path, const rq_observer *observer,
                    rq_error *error);
