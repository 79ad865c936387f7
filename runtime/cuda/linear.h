/* Linear layers, as the operations use them: fused for one token, and by cuBLAS for a batch. */
#pragma once

#include <initializer_list>

#include "runtime/cuda/device.h"

namespace rq {

inline int token_count(const rq_device &device) {
    return device.batch ? int(device.batch->count) : 1;
}

struct projection {
    rq_linear linear;
    float *output;
};

/* Neighbours in one encoding share a launch. */
void project_token(rq_device &device, const char *name, const float *input, const float *norm,
                   matvec_job::ending end, std::initializer_list<projection> projections,
                   fan_out experts = {});

template <class T>
void project_batch(rq_device &device, const bf16 *inputs, rq_linear linear, T *outputs,
                   bool adds = false) {
    device.gemm.multiply(device.gpu, *linear.weight, inputs, token_count(device), outputs, adds);
    if (linear.bias)
        add_bias(device.gpu, outputs, linear.bias, token_count(device), linear.weight->rows);
}

/* From the stream to `narrow`. */
void normalize_batch(rq_device &device, const float *norm);

/* Projects the stream's norm, which a batch also leaves in `narrow`. */
void project_stream(rq_device &device, const char *name, const float *norm,
                    std::initializer_list<projection> projections);

/* silu(gate x) * up x: from the stream's norm to `inner`, or from `narrow` to `gate`. */
void expand_token(rq_device &device, const char *name, const float *norm, rq_linear gate,
                  rq_linear up, fan_out experts = {});
void expand_batch(rq_device &device, const rq_feed_forward &weights);

} // namespace rq
