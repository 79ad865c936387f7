/* Finding "org/name" in the local Hugging Face cache. Nothing is downloaded. */
#pragma once

#include "base/arena.h"

/* A path that exists, or that is no repository's name, comes back as it is. */
const char *rq_locate_source(const char *path, rq_arena *arena, rq_error *error);
/* The same for a branch, a tag or a commit of a model in the cache. NULL stands for the usual. */
const char *rq_locate_revision(const char *path, const char *revision, rq_arena *arena,
                               rq_error *error);
