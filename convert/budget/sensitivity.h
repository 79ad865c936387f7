/* How much a tensor's error matters: the KL divergence for each unit of its relative noise. */
#pragma once

#include "runtime/corpus.h"

/* The encoding whose effect is measured. Others' follows from their noise. */
#define RQ_PROBE_ENCODING ((rq_encoding){&rq_int4, 64})

typedef struct rq_sensitivity {
    const rq_tensor *tensor;
    double kl; /* when it alone is quantized; NaN where the text cannot tell */
} rq_sensitivity;

/* The tensors are the source's own, in its order. */
bool rq_measure_sensitivities(rq_sensitivity *probes, size_t count, const rq_checkpoint *source,
                              const rq_corpus *corpus, const rq_observer *observer,
                              rq_error *error);

/* A guess from the name alone, on a scale of its own. */
double rq_prior_sensitivity(const rq_tensor *tensor, const rq_checkpoint *source, size_t layers);
