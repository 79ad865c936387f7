/* Processes that do one job on a shared file system. Each makes the same calls in the same order,
 * and one that fails must end the others. Wherever a team is asked for, NULL is a lone process. */
#pragma once

#include "base/error.h"

typedef struct rq_team {
    size_t rank, size;
    bool (*merge)(void *data, size_t size, rq_error *error);
} rq_team;

static inline bool rq_team_leads(const rq_team *team) {
    return !team || !team->rank;
}

/* Waits for all, and gives each the bitwise or of their data. So each member fills in its own
 * results and leaves zeros for the others'. */
static inline bool rq_team_merge(const rq_team *team, void *data, size_t size, rq_error *error) {
    return !team || team->merge(data, size, error);
}

typedef uint64_t rq_weigher(const void *context, size_t index);

/* This member's items: from `first` to before `end`, with about as much weight as any other's. */
typedef struct rq_portion {
    size_t first, end;
    uint64_t weight;
} rq_portion;

rq_portion rq_team_portion(const rq_team *team, size_t count, rq_weigher *weigh,
                           const void *context);
