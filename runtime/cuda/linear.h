/* Linear layers, as the operations use them: fused for one token, and by gemm for a batch. */
#pragma once

#include <initializer_list>

#include "runtime/cuda/device.h"

namespace rq {

inline int token_count(const rq_device &device) {
    return device.batch ? int(device.batch->count) : 1;
}

/* Where to leave the inputs of a product, which in a batch reads them from `narrow`. */
inline destination inputs_at(const rq_device &device, bf16 *narrow) {
    if (!device.batch)
        return {device.work.inner, nullptr};
    return {device.batch->watch ? device.watched.inputs : nullptr, narrow};
}

activation_terms activation_of(const rq_device &device);

/* One with no weights is left out. */
struct projection {
    rq_linear linear;
    float *output;
};

/* Those that one kernel serves share a launch. The norm may be empty. */
void project_token(rq_device &device, const char *name, const float *input, rq_norm norm,
                   matvec_job::ending end, std::initializer_list<projection> projections,
                   fan_out experts = {});

template <class T>
void project_batch(rq_device &device, const bf16 *inputs, rq_linear linear, T *outputs,
                   bool adds = false) {
    device.gemm.multiply(device.gpu, *linear.weight, inputs, token_count(device), outputs, adds);
    if (linear.bias)
        add_bias(device.gpu, outputs, linear.bias, token_count(device), linear.weight->rows);
}

/* Norms a batch's stream into `narrow`, and shows it as the inputs of these projections. This and
 * the next say whether the pass goes on. */
bool begin_block(rq_device &device, rq_norm norm, std::initializer_list<projection> readers);

/* Projects the stream's norm, which a batch also leaves in `narrow`. */
bool project_stream(rq_device &device, const char *name, rq_norm norm,
                    std::initializer_list<projection> projections);

/* The inputs of a feed-forward block's last projection: from the stream's norm to `inner`, or from
 * `narrow` to `gate`. */
void expand_token(rq_device &device, const char *name, rq_norm norm, rq_linear gate, rq_linear up,
                  fan_out experts = {});
void expand_batch(rq_device &device, const rq_feed_forward &weights);

/* Shows the inputs that inputs_at(narrow) took, projects them, and says whether the pass goes on.
 */
bool project_inputs(rq_device &device, const char *name, const bf16 *narrow, projection next,
                    bool adds = false);

/* The same, and adds the result to the stream, through a norm if that has weights. */
void end_block(rq_device &device, const char *name, const bf16 *narrow, rq_linear last,
               rq_norm post_norm);

} // namespace rq
