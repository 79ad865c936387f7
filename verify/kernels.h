/* Holds a back end's kernels to reference dequantization, on a model's own matrices. */
#pragma once

#include "formats/checkpoint.h"
#include "runtime/backend.h"
#include "verify/report.h"

/* Only one matrix is loaded at a time, so the model may be larger than the device. */
bool rq_verify_kernels(rq_report *report, const rq_checkpoint *model, const rq_backend *backend,
                       const rq_observer *observer, rq_error *error);
