/* Whether the shards that requant-convert wrote for vLLM or MLX still have the hashes in their
 * record. */
#pragma once

#include "verify/report.h"

/* Does nothing where there is no such record. Configs and tokenizers are the user's to edit. */
bool rq_verify_export(rq_report *report, const char *path, const rq_observer *observer,
                      rq_error *error);
