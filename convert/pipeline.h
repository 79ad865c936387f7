/* Streams one planned file: all threads read, encode, measure and write its bands. */
#pragma once

#include "convert/plan.h"
#include "formats/directory/writer.h"

/* Fills in the tensors' hashes and statistics. A tensor whose values its encoding cannot hold is
 * kept instead, with a warning, unless there is a budget. Returns the writer of the complete file,
 * not yet synced. */
rq_writer *rq_convert_file(const rq_planned_file *file, const char *path, const rq_recipe *recipe,
                           rq_progress *progress, rq_error *error);
