/* Finding "org/name" in the local Hugging Face cache. Nothing is downloaded. */
#pragma once

#include "base/arena.h"

/* A path that exists, or that is no repository's name, comes back as it is. */
const char *rq_locate_source(const char *path, rq_arena *arena, rq_error *error);
