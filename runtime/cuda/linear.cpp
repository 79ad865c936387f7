#include "runtime/cuda/linear.h"

namespace rq {

void project_token(rq_device &device, const char *name, const float *input, const float *norm,
                   matvec_job::ending end, std::initializer_list<projection> projections,
                   fan_out experts) {
    matvec_job job = {input, norm, device.architecture->norm_epsilon, end, 0, {}, experts};
    for (const auto &[linear, output] : projections) {
        if (job.count == RQ_COUNT(job.products) ||
            (job.count && linear.weight->encoding != job.products[0].weights.encoding)) {
            matvec(device.gpu, name, job);
            job.count = 0;
        }
        job.products[job.count++] = {*linear.weight, linear.bias, output};
    }
    matvec(device.gpu, name, job);
}

void normalize_batch(rq_device &device, const float *norm) {
    const rq_architecture &a = *device.architecture;
    normalize(device.gpu, device.work.stream, norm, a.norm_epsilon, token_count(device),
              int(a.hidden), device.work.narrow);
}

void project_stream(rq_device &device, const char *name, const float *norm,
                    std::initializer_list<projection> projections) {
    if (!device.batch)
        return project_token(device, name, device.work.stream, norm, matvec_job::store,
                             projections);
    normalize_batch(device, norm);
    for (const auto &[linear, output] : projections)
        project_batch(device, device.work.narrow, linear, output);
}

void expand_token(rq_device &device, const char *name, const float *norm, rq_linear gate,
                  rq_linear up, fan_out experts) {
    const activations &work = device.work;
    const auto expand = [&](matvec_job::ending end, std::initializer_list<projection> projections) {
        project_token(device, name, work.stream, norm, end, projections, experts);
    };
    if (gate.weight->encoding == up.weight->encoding) {
        expand(matvec_job::gated_pair, {{gate, work.inner}, {up, work.inner}});
    } else {
        expand(matvec_job::store, {{gate, work.inner}});
        expand(matvec_job::gate, {{up, work.inner}});
    }
}

void expand_batch(rq_device &device, const rq_feed_forward &weights) {
    const activations &work = device.work;
    project_batch(device, work.narrow, weights.gate, work.gate);
    project_batch(device, work.narrow, weights.up, work.up);
    apply_gate(device.gpu, work.gate, work.up, token_count(device), weights.gate.weight->rows);
}

} // namespace rq
