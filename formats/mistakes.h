/* Words for a file of weights that is something else, or only the start of one. */
#pragma once

#include "base/file.h"

/* Names what people have in place of weights, from a file's first bytes. */
const char *rq_mistaken_for(const char *start, const char *otherwise);

/* Refuses a file that ends before `needed`, which is its whole size if `exact`. The caller puts the
 * file's path before the message. */
bool rq_require_bytes(const rq_file *file, uint64_t needed, bool exact, rq_error *error);
