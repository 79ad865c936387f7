/* Carries out a plan: writes the converted model and moves it into place. */
#pragma once

#include "base/team.h"
#include "convert/layout.h"

typedef struct rq_conversion {
    const char *destination;
    bool force;
    const rq_team *team;
    const rq_layout *layout; /* NULL for our own directory */
    rq_export_plan files;    /* that layout, applied to the plan */

    /* The results, which only a team's leader gets. */
    bool was_finished;   /* the destination held this model already */
    size_t resumed;      /* of the plan's files, those that an earlier run had finished */
    uint64_t file_bytes; /* of all that the manifest lists, or the layout */
} rq_conversion;

/* Goes on from where an earlier run stopped. On failure the destination is as it was, unless only
 * the last sync or the clearing up failed, and finished files are kept for the next run. */
bool rq_convert_plan(const rq_plan *plan, rq_conversion *conversion, const rq_observer *observer,
                     rq_error *error);
