/* All that a tool prints for people. A checkpoint's text never reaches a terminal as a command:
 * control characters and broken UTF-8 come out as \xNN. */
#pragma once

#include <stdio.h>

#include "base/observer.h"
#include "base/pace.h"
#include "base/warnings.h"

/* One line, with its newline added. */
RQ_PRINTF(2) void cli_line(FILE *stream, const char *format, ...);

/* A space, and then the word as a shell takes it. It is not yet safe for a terminal. */
void cli_put_argument(FILE *out, const char *word);

/* Running text, whose tabs and newlines stay. Unless it is the `last`, the start of a character
 * at its end is held back. Returns how many bytes were taken. */
size_t cli_text(const char *text, size_t size, bool last);

/* Progress and warnings on standard error. */
typedef struct cli_meter {
    const char *tool;
    bool quiet; /* warnings only */
    rq_warnings warnings;
    double started, shown;
    rq_pace pace;
    bool drawn; /* a terminal's line awaits erasing */
} cli_meter;

rq_observer cli_observer(cli_meter *meter);
void cli_meter_clear(cli_meter *meter);
