/* The gated delta net, in three kernels that serve one token and a batch alike.
 *
 * Only the second goes through the tokens in order. Each column of a head's state depends on no
 * other, so it stays in the registers of a few lanes for the whole batch. */
#include "runtime/cuda/kernels/heads.cuh"

namespace rq {

/* A warp convolves a run of this many tokens. Only the first run then needs the history, so the
 * lane that reads it can also replace it. */
constexpr int run_tokens = RQ_MAX_TAPS;

__host__ RQ_DEVICE int head_count(const delta_job &job) {
    return 2 * job.key_heads + job.value_heads;
}

RQ_DEVICE float *convolved_head(const delta_job &job, int token, int head) {
    return job.convolved +
           (size_t(token) * head_count(job) + head) * padded(max(job.key_dim, job.value_dim));
}

RQ_DEVICE const float *projected(const delta_job &job, int token, int channel) {
    return job.channels + token * padded(job.channel_count) + channel;
}

RQ_DEVICE float *remembered(const delta_job &job, int position, int channel) {
    return job.history + position % job.tap_count * job.channel_count + channel;
}

RQ_DEVICE float convolve(const delta_job &job, int start, int token, int channel) {
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < job.tap_count; tap++)
        if (const int t = token + tap + 1 - job.tap_count; start + t >= 0)
            sum += load_constant(job.taps + tap * job.channel_count + channel) *
                   load_fresh(t < 0 ? remembered(job, start + t, channel)
                                    : projected(job, t, channel));
    return silu(sum);
}

RQ_DEVICE float2 decay_and_strength(const delta_job &job, int token, int value_head) {
    const size_t at = token * padded(job.value_heads) + value_head;
    const float x = load_fresh(job.rates + at) + load_constant(job.step_bias + value_head);
    const float step = x > 20 ? x : log1pf(expf(x));
    return {expf(-expf(load_constant(job.log_rate + value_head)) * step),
            sigmoid(load_fresh(job.strengths + at))};
}

/* A warp for each head of each run. */
__global__ void convolve_kernel(const __grid_constant__ delta_job job, int count) {
    release_successor();
    await_predecessor();
    const int item = flat_index() / warp_size, head = item % head_count(job);
    const int first = item / head_count(job) * run_tokens, start = job.sites->position;
    const int value_head = head - 2 * job.key_heads,
              size = value_head < 0 ? job.key_dim : job.value_dim;
    const int channel =
        min(head, 2 * job.key_heads) * job.key_dim + max(value_head, 0) * job.value_dim;
    for (int token = first; token < min(first + run_tokens, count); token++) {
        float squares = 0;
        for (int i = lane_index(); i < int(padded(size)); i += warp_size) {
            const float x = i < size ? convolve(job, start, token, channel + i) : 0;
            convolved_head(job, token, head)[i] = x;
            squares += x * x;
        }
        const float unit =
            rsqrtf(sum_lanes(squares) + 1e-6f) * (head < job.key_heads ? rsqrtf(float(size)) : 1);
        if (lane_index() == 0)
            job.factors[token * head_count(job) + head] =
                value_head < 0 ? float2{unit, 0} : decay_and_strength(job, token, value_head);
    }
    if (first == 0)
        for (int token = max(count - job.tap_count, 0); token < count; token++)
            for (int i = lane_index(); i < size; i += warp_size)
                *remembered(job, start + token, channel + i) =
                    load_fresh(projected(job, token, channel + i));
}

/* What a lane needs of one token, for element `element` of a value head. */
struct delta_step {
    floats query, key;
    float query_unit, key_unit, value;
    float2 gates;

    RQ_DEVICE void load(const delta_job &job, int token, int key_head, int value_head, int element,
                        int col) {
        const int heads[] = {key_head, job.key_heads + key_head, 2 * job.key_heads + value_head};
        const float2 *factors = job.factors + token * head_count(job);
        query =
            col < job.key_dim ? read_octet(convolved_head(job, token, heads[0]) + col) : floats{};
        key = col < job.key_dim ? read_octet(convolved_head(job, token, heads[1]) + col) : floats{};
        value = load_fresh(convolved_head(job, token, heads[2]) + element);
        query_unit = factors[heads[0]].x;
        key_unit = factors[heads[1]].x;
        gates = factors[heads[2]];
    }
};

/* width / 8 lanes for each column of the state. Lanes past the last column repeat it. */
template <int width>
__global__ void recur_kernel(const __grid_constant__ delta_job job, int count) {
    constexpr int lanes = width / octet;
    release_successor();
    const int columns = job.value_heads * job.value_dim,
              column = min(flat_index() / lanes, columns - 1);
    const int col = flat_index() % lanes * octet, value_head = column / job.value_dim;
    const int key_head = value_head / (job.value_heads / job.key_heads),
              element = column % job.value_dim;
    const bool writes = flat_index() / lanes < columns && col < job.key_dim;
    float *stored = job.state + column * padded(job.key_dim);
    if (writes && job.prefetches)
        prefetch_sector(stored + col);
    await_predecessor();

    floats state = job.sites->position && writes ? load_octet(stored, col, job.key_dim) : floats{};
    delta_step next;
    next.load(job, 0, key_head, value_head, element, col);
#pragma unroll 1
    for (int token = 0; token < count; token++) {
        const delta_step step = next;
        next.load(job, min(token + 1, count - 1), key_head, value_head, element, col);
        const float decay = step.gates.x, strength = step.gates.y;
#pragma unroll
        for (float &value : state.at)
            value *= decay;
        const float recalled = sum_lanes<lanes>(state.dot(step.key)) * step.key_unit;
        state.add(step.key, step.key_unit * strength * (step.value - recalled));
        const float result = sum_lanes<lanes>(state.dot(step.query)) * step.query_unit;
        if (writes && col == 0)
            job.recalled[token * padded(columns) + column] = result;
    }
    if (writes)
        write_octet(stored + col, state);
}

/* A warp for each value head of each token. */
__global__ void gate_heads_kernel(const __grid_constant__ delta_job job, int count,
                                  destination out) {
    release_successor();
    await_predecessor();
    const int item = flat_index() / warp_size, token = item / job.value_heads;
    if (token >= count)
        return;
    const size_t at = token * padded(job.value_heads * job.value_dim) +
                      size_t(item % job.value_heads) * job.value_dim;
    float squares = 0;
#pragma unroll 4
    for (int i = lane_index(); i < job.value_dim; i += warp_size) {
        const float x = load_fresh(job.recalled + at + i);
        squares += x * x;
    }
    squares = sum_lanes(squares);
    const float gain = inverse_rms<1>(&squares, job.value_dim, job.epsilon);
#pragma unroll 4
    for (int i = lane_index(); i < job.value_dim; i += warp_size)
        put(out, at + i,
            load_fresh(job.recalled + at + i) * gain * load_constant(job.head_norm + i) *
                silu(load_fresh(job.gates + at + i)));
}

void delta_net(gpu &gpu, const delta_job &job, int count, destination out) {
    const auto shape = [&](size_t items, int lanes) { return step_shape(count, items * lanes); };
    launch(gpu, "convolve", convolve_kernel,
           shape(size_t(ceil_div(count, run_tokens)) * head_count(job), warp_size), job, count);
    with_width(job.key_dim, [&](auto width) {
        launch(gpu, "recur", recur_kernel<width>,
               shape(size_t(job.value_heads) * job.value_dim, width / octet), job, count);
    });
    launch(gpu, "gate_heads", gate_heads_kernel, shape(size_t(count) * job.value_heads, warp_size),
           job, count, out);
}

} // namespace rq
