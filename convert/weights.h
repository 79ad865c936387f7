/* Writes this process's portion of the files that a journal lacks. */
#pragma once

#include "convert/journal.h"

/* Each is recorded as it is finished, and all are synced on return. `unsound` says whether it
 * failed for a value that is not finite. */
bool rq_write_weights(rq_journal *journal, const rq_observer *observer, bool *unsound,
                      rq_error *error);
