/* How much a tensor's error matters: the KL divergence for each unit of its relative noise. */
#pragma once

#include "runtime/corpus.h"
#include "verify/allocation.h"

/* The encoding whose effect is measured. Others' follows from their noise. */
#define RQ_PROBE_ENCODING ((rq_encoding){&rq_int4, 64})

/* Gives each curve a sensitivity from its tensor's job in the model, on a scale of its own. */
void rq_guess_sensitivities(const rq_allocation *allocation, const rq_checkpoint *source);

/* Replaces those guesses where the text can tell. The curves' tensors are the source's own, in its
 * order, and their baseline is RQ_PROBE_ENCODING. */
bool rq_measure_sensitivities(const rq_allocation *allocation, const rq_checkpoint *source,
                              const rq_corpus *text, const rq_observer *observer, rq_error *error);
