/* The steps of layers that have inputs of their own, or that end in a scale. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* A warp for each layer of a token. */
__global__ void mix_layer_inputs_kernel(layer_inputs inputs, const float *looked_up,
                                        const float *projected, const float *norm, float epsilon) {
    const int layer = flat_index() / warp_size, size = inputs.size;
    if (layer >= inputs.layers)
        return;
    const size_t start = blockIdx.y * padded(inputs.layers * size) + size_t(layer) * size;
    float squares = 0;
    for (int i = lane_index(); i < size; i += warp_size)
        squares += projected[start + i] * projected[start + i];
    squares = sum_lanes(squares);
    const float gain = inverse_rms<1>(&squares, size, epsilon);
    for (int i = lane_index(); i < size; i += warp_size)
        inputs.of(int(blockIdx.y), layer)[i] =
            (projected[start + i] * gain * norm[i] + looked_up[start + i]) * float(M_SQRT1_2);
}

void mix_layer_inputs(gpu &gpu, layer_inputs inputs, const float *looked_up, const float *projected,
                      const float *norm, float epsilon, int count) {
    launch(gpu, "mix_layer_inputs", mix_layer_inputs_kernel,
           token_rows_shape(count, size_t(inputs.layers) * warp_size), inputs, looked_up, projected,
           norm, epsilon);
}

__global__ void gate_layer_input_kernel(layer_inputs inputs, int layer, activation_terms activation,
                                        const float *gates, destination out) {
    const int i = flat_index();
    const size_t at = blockIdx.y * padded(inputs.size) + i;
    if (i < inputs.size)
        put(out, at, activated(activation, gates[at]) * inputs.of(int(blockIdx.y), layer)[i]);
}

void gate_layer_input(gpu &gpu, layer_inputs inputs, int layer, activation_terms activation,
                      const float *gates, int count, destination out) {
    launch(gpu, "gate_layer_input", gate_layer_input_kernel, token_rows_shape(count, inputs.size),
           inputs, layer, activation, gates, out);
}

__global__ void scale_rows_kernel(float *rows, const float *scale, int octets) {
    if (flat_index() >= octets)
        return;
    float *at = rows + size_t(flat_index()) * octet;
    floats x = read_octet(at);
    x.multiply(*scale);
    write_octet(at, x);
}

void scale_rows(gpu &gpu, float *rows, const float *scale, int count, int cols) {
    const int octets = count * ceil_div(cols, octet);
    launch(gpu, "scale_rows", scale_rows_kernel, flat_shape(octets), rows, scale, octets);
}

} // namespace rq
