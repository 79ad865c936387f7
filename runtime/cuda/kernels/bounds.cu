/* Bounds on a layer's queries, keys and values, from its weights.
 *
 * A normed vector of n elements is at most √n long. So by Cauchy-Schwarz, its product with a row is
 * at most √n times the length of that row, once the row has taken on the norm's weights. A
 * LayerNorm's bias adds its own product with the row. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* Floats that are not negative order as their bits do. */
RQ_DEVICE void raise_bound(float *bound, float value) {
    atomicMax(reinterpret_cast<uint32_t *>(bound), __float_as_uint(fabsf(value)));
}

/* A warp for each row of decoded weights. */
__global__ void bound_product_kernel(const float *weights, const float *bias, int rows, int cols,
                                     rq_norm norm, float gain, float *bound) {
    const int row = flat_index() / warp_size;
    if (row >= rows)
        return;
    float squares = 0, shift = 0;
    for (int col = lane_index() * octet; col < cols; col += warp_size * octet) {
        floats values = load_octet(weights + row * padded(cols), col, cols).first(cols - col);
        if (norm.bias)
            shift += values.dot(load_octet(norm.bias, col, cols).first(cols - col));
        values.multiply(load_octet(norm.weight, col, cols));
        squares += values.first(cols - col).sum_of_squares();
    }
    const float reach = sqrtf(sum_lanes(squares)) * sqrtf(float(cols));
    shift = sum_lanes(shift) + (bias ? bias[row] : 0);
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
                 const matvec_job::product (&projections)[3], float rope_gain, float *scratch,
                 int scratch_rows) {
    const auto bound = [&](const matvec_job::product &projection, const float *head_norm,
                           float gain, float *result) {
        if (head_norm)
            return launch(gpu, "bounds", bound_normed_kernel, flat_shape(job.head_dim), head_norm,
                          job.head_dim, gain, result);
        const matrix &weights = projection.weights;
        for (int first = 0; first < weights.rows; first += scratch_rows) {
            const int rows = int(rq_min(scratch_rows, weights.rows - first));
            decode_rows(gpu, "bounds", weights, first, rows, scratch);
            launch(gpu, "bounds", bound_product_kernel, flat_shape(size_t(rows) * warp_size),
                   scratch, projection.bias ? projection.bias + first : nullptr, rows, weights.cols,
                   norm, gain, result);
        }
    };
    /* Rope may turn all of a pair's length into one element. */
    const float turned = float(M_SQRT2) * fmaxf(fabsf(rope_gain), 1);
    gpu.clear(job.bounds, sizeof *job.bounds);
    bound(projections[0], job.query_norm, turned, &job.bounds->query);
    bound(projections[1], job.key_norm, turned, &job.bounds->key);
    bound(projections[2], nullptr, 1, &job.bounds->value);
}

} // namespace rq
