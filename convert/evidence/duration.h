/* About how long this machine's processors will take, from a model's sizes alone. It is for a
 * person who decides whether to wait, and can be out by a factor of three. */
#pragma once

#include "runtime/model.h"

/* With so many sequences in a batch, and `bytes` of weights to read for each batch. */
double rq_writing_seconds(const rq_model *model, uint64_t bytes, size_t tokens, size_t batch);
double rq_calibration_seconds(const rq_model *model, size_t tokens);

/* "40 seconds", "12 minutes", "2.5 hours" */
rq_label rq_duration_label(double seconds);
