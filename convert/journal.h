/* Which of a plan's files are finished, and what the manifest or the record will say of them. It
 * passes that on to a later run, through a folder with one record a file, and to the other members
 * of a team.
 *
 * A record counts only if its file still has the hash that it gives. So records are never synced:
 * whatever a power cut spoils is converted again. */
#pragma once

#include "base/team.h"
#include "convert/plan.h"

typedef struct rq_journal {
    rq_arena arena;
    const struct rq_artifact *artifact;
    const rq_plan *plan;
    const rq_team *team;
    const char *folder; /* of the records */
    uint64_t stamp;
    uint64_t *keys; /* by file: a hash of all that decides it, but the source's values */
    struct rq_file_record *files; /* zeros unless it is finished */
    struct rq_tensor_record *tensors;
} rq_journal;

/* Reads the records that match the plan, the source and what the artifact holds, and gives their
 * results to the plan. Call rq_journal_close either way. */
bool rq_journal_open(rq_journal *journal, const struct rq_artifact *artifact, const char *folder,
                     rq_error *error);
void rq_journal_close(rq_journal *journal);

bool rq_journal_has(const rq_journal *journal, size_t file);
/* How many files are finished. */
size_t rq_journal_count(const rq_journal *journal);
/* The name, size and hash of one of them. */
rq_listed_file rq_journal_listing(const rq_journal *journal, size_t file);

/* Records a file whose results are in the plan. */
bool rq_journal_add(rq_journal *journal, size_t file, const rq_listed_file *listed,
                    rq_error *error);

/* Waits for the team, and gives the plan what the others have added. */
bool rq_journal_gather(rq_journal *journal, const rq_observer *observer, rq_error *error);
