#include "runtime/cuda/linear.h"

#include <algorithm>

namespace rq {

/* GELU's (1 + tanh(y)) / 2 is sigmoid(2y). */
activation_terms activation_of(const rq_device &device) {
    const rq_architecture &a = *device.architecture;
    if (a.swiglu_limit != 0)
        return {a.swiglu_alpha, 0, a.swiglu_limit};
    switch (a.activation) {
    case RQ_GELU_TANH:
        return {2 * RQ_GELU_SLOPE, 2 * RQ_GELU_SLOPE * RQ_GELU_CUBIC};
    case RQ_SILU:
        break;
    }
    return {1, 0};
}

void project_token(rq_device &device, const char *name, const float *input, rq_norm norm,
                   matvec_job::ending end, std::initializer_list<projection> projections,
                   fan_out experts) {
    const rq_architecture &a = *device.architecture;
    matvec_job job = {input, norm.weight, a.norm_epsilon, end,
                      0,     {},          experts,        activation_of(device)};
    if (norm.bias) {
        normalize(device.gpu, input, norm, a.norm_epsilon, 1, int(a.hidden),
                  {device.work.normed, nullptr});
        job.input = device.work.normed;
        job.norm = nullptr;
    }
    const auto launch_products = [&] {
        matvec(device.gpu, name, job);
        job.count = 0;
    };
    for (const projection *first = projections.begin(); first != projections.end(); first++) {
        const auto is_like_first = [&](const projection &other) {
            return other.linear.weight &&
                   other.linear.weight->encoding == first->linear.weight->encoding;
        };
        if (!first->linear.weight || std::any_of(projections.begin(), first, is_like_first))
            continue;
        for (const projection *each = first; each != projections.end(); each++) {
            if (!is_like_first(*each))
                continue;
            if (job.count == RQ_COUNT(job.products))
                launch_products();
            job.products[job.count++] = {*each->linear.weight, each->linear.bias, each->output};
        }
        launch_products();
    }
}

bool begin_block(rq_device &device, rq_norm norm, std::initializer_list<projection> readers) {
    const rq_architecture &a = *device.architecture;
    if (device.ended)
        return false;
    normalize(device.gpu, device.work.stream, norm, a.norm_epsilon, token_count(device),
              int(a.hidden), inputs_at(device, device.work.narrow));
    rq_projection shown = {};
    const void **reader = shown.readers;
    for (const projection &each : readers)
        if (each.linear.weight)
            *reader++ = each.linear.weight;
    return show_normed(device, shown);
}

bool project_stream(rq_device &device, const char *name, rq_norm norm,
                    std::initializer_list<projection> projections) {
    if (!device.batch) {
        project_token(device, name, device.work.stream, norm, matvec_job::store, projections);
        return true;
    }
    if (!begin_block(device, norm, projections))
        return false;
    for (const auto &[linear, output] : projections)
        if (linear.weight)
            project_batch(device, device.work.narrow, linear, output);
    return true;
}

void expand_token(rq_device &device, const char *name, rq_norm norm, rq_linear gate, rq_linear up,
                  fan_out experts) {
    const activations &work = device.work;
    const auto expand = [&](matvec_job::ending end, std::initializer_list<projection> projections) {
        project_token(device, name, work.stream, norm, end, projections, experts);
    };
    if (!gate.weight) {
        expand(matvec_job::activate, {{up, work.inner}});
    } else if (gate.weight->encoding == up.weight->encoding) {
        expand(matvec_job::gated_pair, {{gate, work.inner}, {up, work.inner}});
    } else {
        expand(matvec_job::store, {{gate, work.inner}});
        expand(matvec_job::gate, {{up, work.inner}});
    }
}

void expand_batch(rq_device &device, const rq_feed_forward &weights) {
    const activations &work = device.work;
    const bool gated = weights.gate.weight;
    if (gated)
        project_batch(device, work.narrow, weights.gate, work.gate);
    project_batch(device, work.narrow, weights.up, work.up);
    activate(device.gpu, activation_of(device), gated ? work.gate : nullptr, work.up,
             token_count(device), weights.up.weight->rows, inputs_at(device, work.gate));
}

bool project_inputs(rq_device &device, const char *name, const bf16 *narrow, projection next,
                    bool adds) {
    if (!device.batch)
        project_token(device, name, device.work.inner, {},
                      adds ? matvec_job::add : matvec_job::store, {next});
    else if (show_last(device, *next.linear.weight, adds))
        project_batch(device, narrow, next.linear, next.output, adds);
    return !device.ended;
}

void end_block(rq_device &device, const char *name, const bf16 *narrow, rq_linear last,
               rq_norm post_norm) {
    const activations &work = device.work;
    const bool adds = !post_norm.weight;
    float *results = adds ? work.stream : work.unnormed;
    if (project_inputs(device, name, narrow, {last, results}, adds) && !adds)
        add_normed(device.gpu, results, post_norm, device.architecture->norm_epsilon,
                   token_count(device), last.weight->rows, work.stream);
}

} // namespace rq
