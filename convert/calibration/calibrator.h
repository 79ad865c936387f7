/* Takes a text through the source and through the quantized model side by side, a layer at a time,
 * and quantizes each layer on what it is really given. */
#pragma once

#include "convert/calibration/quantized.h"
#include "convert/plan.h"
#include "runtime/corpus.h"

typedef struct rq_calibrator rq_calibrator;

/* Refuses a source that cannot run. The plan, which has the text, must outlive it. */
rq_calibrator *rq_calibrator_open(const rq_plan *plan, const rq_observer *observer,
                                  rq_error *error);
/* Takes NULL. */
void rq_calibrator_close(rq_calibrator *self);

/* Starts the progress of a conversion that goes on from `next`, and has `bytes` left to read. The
 * calibrator reports it, since its work takes nearly all of the time. */
void rq_calibrator_begin(rq_calibrator *self, const rq_planned_file *next, uint64_t bytes,
                         const rq_observer *observer);
bool rq_calibrator_end(rq_calibrator *self, rq_error *error);

/* Takes the text through the layers before `next`'s, which an earlier run has `written`. */
bool rq_calibrator_replay(rq_calibrator *self, const rq_checkpoint *written,
                          const rq_planned_file *next, rq_error *error);

/* Returns an entry for each of the file's tensors, which is zeros for one that does not run. They
 * last until another layer's file is prepared. The layers' files must come in order, and the
 * globals after them. `unsound` is set where it fails for a value that is not finite. */
const rq_quantized *rq_calibrator_prepare(rq_calibrator *self, const rq_planned_file *file,
                                          bool *unsound, rq_error *error);
