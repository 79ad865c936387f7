/* How the matrix-vector kernels share out a job. Its matrices are stacked, and a warp takes a row
 * from each half of the stack at once: for a gated pair, those are a gate row and its up row. */
#pragma once

#include "runtime/cuda/kernels/common.cuh"

namespace rq {

inline int stacked_rows(const matvec_job &job) {
    int rows = 0;
    for (int i = 0; i < job.count; i++)
        rows += job.products[i].weights.rows;
    return rows;
}

/* The block's expert in the stack. */
RQ_DEVICE int await_expert(const matvec_job &job) {
    if (!job.experts.routes || job.experts.fetched)
        return int(blockIdx.y);
    await_predecessor();
    return int(load_fresh(&job.experts.routes[blockIdx.y].expert));
}

struct stacked_row {
    const matvec_job::product *product;
    int row;
};

RQ_DEVICE stacked_row locate(const matvec_job &job, int row) {
    int index = 0;
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (index == i && row >= job.products[i].weights.rows) {
            row -= job.products[i].weights.rows;
            index++;
        }
    return {&job.products[index], row};
}

/* With an odd number of rows, the last pair repeats the last row, and drops its result. */
RQ_DEVICE stacked_row locate_in_pair(const matvec_job &job, int rows, int pair, int side) {
    return locate(job, min(pair + side * ceil_div(rows, 2), rows - 1));
}

RQ_DEVICE int next_pair(int pair, int turns = 1) {
    return pair + turns * int(chained_warps * gridDim.x);
}

/* Lanes below 16 have the first row's product, and the others the second's. Lanes that are 16
 * apart agree on the pair, and on whether they write it. */
RQ_DEVICE void finish_pair(const matvec_job &job, int rows, int pair, float value, bool writes) {
    const int side = lane_index() / 16;
    const stacked_row at = locate_in_pair(job, rows, pair, side);
    if (at.product->bias) {
        const rq_route *routes = job.experts.routes;
        const size_t expert = routes ? load_fresh(&routes[blockIdx.y].expert) : 0;
        value += load_constant(at.product->bias + expert * at.product->weights.rows + at.row);
    }
    float *output = at.product->output + blockIdx.y * padded(at.product->weights.rows) + at.row;
    if (job.end == matvec_job::gated_pair) {
        const float up = shuffle_xor(value, 16);
        if (writes && side == 0)
            *output = gated(job.activation, value, up);
    } else if (writes && pair + side * ceil_div(rows, 2) < rows) {
        if (job.end == matvec_job::add)
            atomicAdd(output, value); /* the only addition to it, but one that nobody waits for */
        else if (job.end == matvec_job::store)
            *output = value;
        else if (job.end == matvec_job::gate)
            *output = gated(job.activation, load_fresh(output), value);
        else
            *output = activated(job.activation, value);
    }
}

/* Experts divide the processors. Weights are loaded as constants, so a kernel must not overlap the
 * one that fetches them. */
inline launch_shape shape_for(const gpu &gpu, fan_out experts, size_t shared_bytes) {
    launch_shape shape = chained_shape(gpu, shared_bytes);
    shape.blocks = dim3(unsigned(rq_max(gpu.processors / experts.count, 1)), experts.count);
    shape.chained &= !experts.fetched;
    return shape;
}

} // namespace rq
