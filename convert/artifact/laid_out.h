/* An artifact whose files an export has laid out. laid_out.c fills them, and gguf.c or folder.c
 * moves them in. */
#pragma once

#include "convert/artifact/artifact.h"
#include "convert/export/files.h"

typedef struct rq_laid_out {
    rq_artifact artifact;
    rq_export_plan *plan;
    rq_export_files files;
    rq_packing_room *rooms; /* by thread */
    size_t threads;
} rq_laid_out;

/* The members of a kind. */
bool rq_laid_out_open(rq_artifact *artifact, rq_error *error);
bool rq_laid_out_enter(rq_artifact *artifact, rq_error *error);
void rq_laid_out_close(rq_artifact *artifact);
bool rq_laid_out_holds(const rq_artifact *artifact, size_t file, const rq_listed_file *listed,
                       bool *valid, rq_error *error);
bool rq_laid_out_read_back(const rq_artifact *artifact, const rq_journal *journal, size_t files,
                           rq_checkpoint *written, rq_error *error);
bool rq_laid_out_write(rq_artifact *artifact, rq_journal *journal, rq_pipeline *pipeline,
                       size_t file, const rq_quantized *encoded, rq_error *error);
bool rq_laid_out_sync(rq_artifact *artifact, rq_error *error);

/* Those that are the same for every layout. */
#define RQ_LAID_OUT_MEMBERS                                                              \
    sizeof(rq_laid_out), .enter = rq_laid_out_enter, .close = rq_laid_out_close,         \
                         .holds = rq_laid_out_holds, .read_back = rq_laid_out_read_back, \
                         .write = rq_laid_out_write, .sync = rq_laid_out_sync

/* Once all the plan's tensors are written: writes the items that the target adds, and gives the
 * outcomes their errors. Returns the hash of each item's first piece. */
const uint64_t *rq_laid_out_complete(rq_laid_out *self, rq_error *error);

/* Gives each of the plan's tensors the error of its item's outcome. */
void rq_laid_out_share_errors(const rq_laid_out *self);
