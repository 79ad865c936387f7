/* The files that a model's Python code may need, found by reading it as text. */
#pragma once

#include "base/name_list.h"

/* Adds each path at which "a.b" could have its code, or that of its packages. `folder` is empty or
 * ends with a slash. */
bool rq_module_paths(rq_names *paths, const char *folder, const char *module, size_t length,
                     rq_arena *arena, rq_error *error);

/* The same for all that the code in the file `name` imports relative to itself. */
bool rq_imported_paths(rq_names *paths, const char *name, const char *code, rq_arena *arena,
                       rq_error *error);

/* Adds what looks like a file's name at the end of a string, as in f"{folder}/vocab.txt". */
bool rq_quoted_names(rq_names *names, const char *code, rq_arena *arena, rq_error *error);
