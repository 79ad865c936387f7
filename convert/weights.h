/* Writes this process's portion of the files that a journal lacks. */
#pragma once

#include "convert/artifact/artifact.h"

/* Each is recorded as it is finished, and all are synced on return. `unsound` says whether it
 * failed for a value that is not finite. */
bool rq_write_weights(rq_artifact *artifact, rq_journal *journal, bool *unsound, rq_error *error);
