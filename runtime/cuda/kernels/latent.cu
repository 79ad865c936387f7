/* Taking latent attention's heads into the space of its cache, and out again. */
#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

/* A warp for each query of a token, and one for its key. */
__global__ void arrange_latent_kernel(latent_job job) {
    const int head = flat_index() / warp_size, dim = job.rope_dim + job.rank;
    const size_t token = blockIdx.y;
    if (head < job.heads) {
        const int query_dim = job.plain_dim + job.rope_dim;
        const float *from = job.plain_heads + token * padded(job.heads * query_dim);
        float *to = job.queries + token * padded(job.heads * dim);
        for (int i = lane_index(); i < job.rope_dim; i += warp_size)
            to[head * dim + i] = from[head * query_dim + job.plain_dim + i];
    } else if (head == job.heads) {
        const float *projected = job.projected + token * padded(dim);
        float squares = 0;
        for (int i = lane_index(); i < job.rank; i += warp_size)
            squares += projected[i] * projected[i];
        squares = sum_lanes(squares);
        const float gain = inverse_rms<1>(&squares, job.rank, RQ_LATENT_EPSILON);
        for (int i = lane_index(); i < dim; i += warp_size)
            job.keys[token * padded(dim) + (i + job.rope_dim) % dim] =
                i < job.rank ? projected[i] * gain * job.norm[i] : projected[i];
    }
}

void arrange_latent(gpu &gpu, const latent_job &job, int count) {
    launch(gpu, "arrange_latent", arrange_latent_kernel,
           token_rows_shape(count, size_t(job.heads + 1) * warp_size), job);
}

/* A thread for each row of weights and each token. */
template <class Chunk>
__global__ void multiply_heads_kernel(matrix weights, int heads, const float *inputs,
                                      head_span from, destination out, head_span to) {
    const int row = flat_index(), head_rows = weights.rows / heads, head = row / head_rows;
    if (row >= weights.rows)
        return;
    inputs += from.start(int(blockIdx.y), heads, head);
    const matrix_row stored = row_of(weights, row);
    float sum = 0;
#pragma unroll 1
    for (int col = 0; col < weights.cols; col += Chunk::size) {
        Chunk chunk;
        chunk.load(stored, col / Chunk::size);
#pragma unroll
        for (int first = 0; first < Chunk::size; first += octet) {
            const floats values = decode_octet(chunk, first);
#pragma unroll
            for (int i = 0; i < octet; i++)
                if (col + first + i < weights.cols)
                    sum += values.at[i] * inputs[col + first + i];
        }
    }
    put(out, to.start(int(blockIdx.y), heads, head) + row % head_rows, sum);
}

void multiply_heads(gpu &gpu, const matrix &weights, int heads, int count, const float *inputs,
                    head_span from, destination out, head_span to) {
    with_encoding_if<false>(weights, [&](auto chunk) {
        launch(gpu, "multiply_heads", multiply_heads_kernel<decltype(chunk)>,
               token_rows_shape(count, weights.rows), weights, heads, inputs, from, out, to);
    });
}

} // namespace rq
