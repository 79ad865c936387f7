/* What a conversion writes: our own directory, or files that an export has laid out. All else, from
 * the pipeline to the journal and the team, is the same for both. The unit of work is one of the
 * plan's files. In a layout that is no file on the disk, only a run of tensors. */
#pragma once

#include "convert/convert.h"
#include "convert/journal.h"
#include "convert/pipeline.h"
#include "formats/output/staging.h"

typedef struct rq_artifact rq_artifact;

typedef struct rq_artifact_kind {
    size_t size; /* of a struct that starts with an rq_artifact */
    /* These may be NULL. The second comes once the hidden folder is known, and the third always. */
    bool (*open)(rq_artifact *artifact, rq_error *error);
    bool (*enter)(rq_artifact *artifact, rq_error *error);
    void (*close)(rq_artifact *artifact);

    /* These three are the leader's. The first refuses the destination, or finds whether it
     * `was_finished`. The second readies the hidden folder, and the third moves the result in. */
    bool (*check_destination)(rq_artifact *artifact, rq_error *error);
    bool (*prepare)(rq_artifact *artifact, const rq_journal *journal, rq_error *error);
    bool (*land)(rq_artifact *artifact, const rq_journal *journal, rq_error *error);

    /* Whether the hidden folder still has what the journal lists. It runs on any thread. */
    bool (*holds)(const rq_artifact *artifact, size_t file, const rq_listed_file *listed,
                  bool *valid, rq_error *error);
    /* Adds to an empty checkpoint the quantized tensors of the first files, as the source has them
     * named and ordered. */
    bool (*read_back)(const rq_artifact *artifact, const rq_journal *journal, size_t files,
                      rq_checkpoint *written, rq_error *error);
    /* Converts a file, and adds it to the journal. `encoded` is NULL, or has some tensors in
     * memory. */
    bool (*write)(rq_artifact *artifact, rq_journal *journal, rq_pipeline *pipeline, size_t file,
                  const rq_quantized *encoded, rq_error *error);
    /* After this member's last. */
    bool (*sync)(rq_artifact *artifact, rq_error *error);
} rq_artifact_kind;

struct rq_artifact {
    const rq_artifact_kind *kind;
    const rq_plan *plan;
    rq_conversion *conversion;
    const rq_team *team;
    const rq_observer *observer;
    rq_arena arena;
    rq_staging staging;
    const char *folder; /* the hidden one, for all members */

    /* `open` may set these. */
    const rq_feed *feeds; /* by the plan's tensors, unless each is read as the source has it */
    uint64_t key;         /* of what else decides the bytes, and their places */
};

extern const rq_artifact_kind rq_directory_artifact, rq_gguf_artifact, rq_folder_artifact;
