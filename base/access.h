/* Who may read and write what replaces a file or a folder: whoever could before. */
#pragma once

#include "base/file.h"

/* Refuses what we may not write, and what nobody but root may: that too is its owner's wish. */
bool rq_check_unprotected(const char *path, rq_error *error);

/* Whether we could give a new folder the owner and the group of this one. */
bool rq_can_match_owner(const char *folder);

/* Gives the open file or folder the owner, group, access lists and mode of `old`. Where the system
 * withholds the owner or the group, `strict` fails; otherwise the rest is kept, and the new group
 * gets no more than everybody has. */
bool rq_inherit_access(int fd, const char *old, bool strict, rq_error *error);

/* Closes an open folder to all others, while what is made in it gets the group and the access list
 * that it would get in `old`. Some file systems have one mode for all, so this cannot fail. */
void rq_make_private(int fd, const char *old);
