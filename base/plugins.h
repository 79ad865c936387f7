#pragma once

#include "base/arena.h"

/* Where a plug-in would be: beside the shared library, or, for a program that holds the library
 * itself, in the lib directory beside its own. */
char *rq_path_of_plugin(rq_arena *arena, const char *name, rq_error *error);
