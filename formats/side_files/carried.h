/* Which files of a model's directory go with its weights: those that the model's own loader reads,
 * and its licence. Code among them is searched as text, and never run. */
#pragma once

#include "base/file.h"

typedef struct rq_file_choice {
    rq_names chosen; /* sorted paths below the directory */
    rq_names others; /* the rest of the folders that were looked in; a folder ends with a slash */
} rq_file_choice;

bool rq_is_licence(const char *name);

/* Hidden files are in neither list. */
bool rq_choose_carried(rq_file_choice *choice, const char *directory, rq_arena *arena,
                       rq_error *error);

/* Adds the chosen files to `names`, and sorts them. */
bool rq_list_carried(rq_names *names, const char *directory, rq_arena *arena, rq_error *error);
