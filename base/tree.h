/* Folders with all that lies below them. Links to folders are never entered. */
#pragma once

#include "base/file.h"

/* Every entry below `path`, relative to it. A folder's name ends with a slash, and the list is
 * sorted, so each folder comes before what it holds. */
bool rq_list_tree(rq_names *list, rq_arena *arena, const char *path, rq_error *error);

/* Removes an entry of a directory: a file, a link or a whole folder. It may be absent. */
bool rq_remove_entry(rq_arena *arena, const char *directory, const char *name, rq_error *error);

/* Makes the folders that lead to `path`. */
bool rq_make_parents(const char *path, rq_error *error);

/* A directory itself, and not a link to one. */
bool rq_is_folder(const char *path);

/* Whether `path` is `folder` or lies below it. Both are resolved already. */
bool rq_path_is_within(const char *path, const char *folder);

/* Whether a path that came from a file stays below the directory that it is joined to. */
bool rq_is_inner_path(const char *path);
