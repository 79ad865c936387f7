/* Lines typed at a terminal. Its own editing would cut a line at 4 KB, so libedit does that. */
#pragma once

#include "base/error.h"

typedef struct cli_editor cli_editor;

/* Takes over the terminal of standard input until it is closed, so that what is typed ahead is
 * whole too. There is one at a time. */
cli_editor *cli_editor_open(rq_error *error);
/* Takes NULL. */
void cli_editor_close(cli_editor *editor);

/* Shows a prompt. `*line` is UTF-8, has no newline, lasts until the next call, and is NULL at the
 * end of the input. */
bool cli_editor_read(cli_editor *editor, const char **line, rq_error *error);
