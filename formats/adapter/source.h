/* Opening a source with adapters. rq_checkpoint_open, in requant.h, merges only its own. */
#pragma once

#include "formats/checkpoint.h"

/* Merges each adapter in turn, after any that `path` itself is or holds. An adapter's file is
 * refused as `path`. */
rq_checkpoint *rq_source_open(const char *path, const rq_names *adapters, rq_error *error);
