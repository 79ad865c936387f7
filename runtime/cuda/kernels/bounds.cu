/* Bounds on a layer's queries, keys and values, from its weights.
 *
 * A normed vector of n elements is at most √n long. So by Cauchy-Schwarz, its product with a row is
 * at most √n times the length of that row, once the row has taken on the norm's weights. A
 * LayerNorm's bias adds its own product with the row. */
#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

/* Floats that are not negative order as their bits do. */
RQ_DEVICE void raise_bound(float *bound, float value) {
    atomicMax(reinterpret_cast<uint32_t *>(bound), __float_as_uint(fabsf(value)));
}

/* A warp for each row. */
template <class Chunk>
__global__ void bound_product_kernel(const __grid_constant__ matvec_job::product product,
                                     rq_norm norm, float gain, float *bound) {
    const matrix &weights = product.weights;
    const int row = flat_index() / warp_size;
    if (row >= weights.rows)
        return;
    float squares = 0, shift = 0;
    for (int index = lane_index(); index * Chunk::size < weights.cols; index += warp_size) {
        Chunk chunk;
        chunk.load(row_of(weights, row), index);
#pragma unroll
        for (int first = 0; first < Chunk::size; first += octet) {
            const int col = index * Chunk::size + first;
            floats values = decode_octet(chunk, first).first(weights.cols - col);
            if (norm.bias)
                shift +=
                    values.dot(load_octet(norm.bias, col, weights.cols).first(weights.cols - col));
            values.multiply(load_octet(norm.weight, col, weights.cols));
            squares += values.first(weights.cols - col).sum_of_squares();
        }
    }
    const float reach = sqrtf(sum_lanes(squares)) * sqrtf(float(weights.cols));
    shift = sum_lanes(shift) + (product.bias ? product.bias[row] : 0);
    if (lane_index() == 0)
        raise_bound(bound, gain * (reach + fabsf(shift)));
}

/* A head with a norm of its own forgets how long its projection was. */
__global__ void bound_normed_kernel(const float *head_norm, int head_dim, float gain,
                                    float *bound) {
    if (flat_index() < head_dim)
        raise_bound(bound, gain * sqrtf(float(head_dim)) * head_norm[flat_index()]);
}

void bound_heads(gpu &gpu, const attention_job &job, rq_norm norm,
                 const matvec_job::product (&projections)[3], float rope_gain) {
    const auto bound = [&](const matvec_job::product &projection, const float *head_norm,
                           float gain, float *result) {
        if (head_norm)
            return launch(gpu, "bounds", bound_normed_kernel, flat_shape(job.head_dim), head_norm,
                          job.head_dim, gain, result);
        with_encoding(projection.weights, [&](auto chunk) {
            launch(gpu, "bounds", bound_product_kernel<decltype(chunk)>,
                   flat_shape(size_t(projection.weights.rows) * warp_size), projection, norm, gain,
                   result);
        });
    };
    /* Rope may turn all of a pair's length into one element. */
    const float turned = float(M_SQRT2) * fmaxf(fabsf(rope_gain), 1);
    gpu.clear(job.bounds, sizeof *job.bounds);
    bound(projections[0], job.query_norm, turned, &job.bounds->query);
    bound(projections[1], job.key_norm, turned, &job.bounds->key);
    bound(projections[2], nullptr, 1, &job.bounds->value);
}

} // namespace rq
