/* Sampling, by one block for each row. Weights are summed as integers, so the order of additions
 * cannot change the token that a seed gives. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* A weight is at most 1, so its bits are three digits, and a thread has one digit's bucket. */
constexpr int digit_bits = 10, sample_threads = 1 << digit_bits;
constexpr int sample_warps = sample_threads / warp_size;

using amount = unsigned long long;

struct sample_memory {
    amount warp_results[sample_warps];
    uint32_t low[sample_threads], high[sample_threads]; /* 64-bit atomics would be a retry loop */
    uint32_t digit;
    amount target;
};

/* The logits, after the repetition penalty. */
struct scores {
    const float *logits;
    int vocabulary;
    const uint32_t *seen;
    float penalty;

    RQ_DEVICE floats octet_at(int id) const {
        floats x = read_octet(logits + id);
        if (const uint32_t bits = seen ? seen[id / 32] >> id % 32 & 0xFF : 0)
#pragma unroll
            for (int i = 0; i < octet; i++)
                if (bits >> i & 1)
                    x.at[i] = x.at[i] < 0 ? x.at[i] * penalty : x.at[i] / penalty;
        return x;
    }
};

/* The softmax weight of each token, before division by the total. */
struct weigher : scores {
    float peak, gain, least;

    /* Calls `visit(id, weight)` for the tokens that are still in, in every `stride`th octet. */
    template <class Visitor>
    RQ_DEVICE void each(int begin, int end, int stride, Visitor visit) const {
        for (int id = begin; id < min(end, vocabulary); id += stride * octet) {
            const floats x = octet_at(id);
#pragma unroll
            for (int i = 0; i < octet; i++) {
                const float weight = fast_exp2((x.at[i] - peak) * gain);
                if (id + i < vocabulary && weight > 0 && weight >= least)
                    visit(id + i, weight);
            }
        }
    }
};

/* Rounded up, so that a token that is still in has a share. 2^23 of these fit 63 bits. */
RQ_DEVICE amount mass(float weight) {
    return amount(ceilf(weight * 0x1p40f));
}

struct running_sum {
    amount before, total;
};

RQ_DEVICE running_sum sum_threads(amount mine) {
    auto &shared = *shared_memory<sample_memory>();
    amount before = 0;
#pragma unroll
    for (int mask = 1; mask < warp_size; mask *= 2) {
        const amount other = shuffle_xor(mine, mask);
        before += lane_index() & mask ? other : 0;
        mine += other;
    }
    if (lane_index() == 0)
        shared.warp_results[warp_index()] = mine;
    __syncthreads();
    amount total = 0;
#pragma unroll 4
    for (int warp = 0; warp < sample_warps; warp++) {
        before += warp < warp_index() ? shared.warp_results[warp] : 0;
        total += shared.warp_results[warp];
    }
    return {before, total};
}

struct winner {
    int id; /* -1 where a score is NaN, or the largest is not finite */
    float score;
};

RQ_DEVICE winner first_largest(const scores &all) {
    auto &shared = *shared_memory<sample_memory>();
    const int vocabulary = all.vocabulary;
    float peak = -INFINITY;
    int best = -1;
    bool any_nan = false;
#pragma unroll 2
    for (int id = int(threadIdx.x) * octet; id < vocabulary; id += sample_threads * octet) {
        const floats x = all.octet_at(id);
#pragma unroll
        for (int i = 0; i < octet; i++)
            if (id + i < vocabulary) {
                any_nan |= x.at[i] != x.at[i];
                if (x.at[i] > peak)
                    peak = x.at[i], best = id + i;
            }
    }
    /* A key orders by logit, then by the opposite of the id. */
    const amount key = amount(ordered_bits(peak)) << 32 | ~uint32_t(best);
    const amount invalid = amount(0xFFFFFFFF) << 32;
    const amount warp_key = max_lanes(any_nan || peak == INFINITY ? invalid : key);
    if (lane_index() == 0)
        shared.warp_results[warp_index()] = warp_key;
    __syncthreads();
    const amount block_key = max_lanes(shared.warp_results[lane_index()]);
    __syncthreads();
    return {int(~uint32_t(block_key)), from_ordered_bits(uint32_t(block_key >> 32))};
}

/* The largest weight such that those no smaller number `count`, or where that is zero, hold `share`
 * of the total. Weights order as their bits do, so it is found a digit at a time. */
RQ_DEVICE float threshold(const weigher &weights, uint32_t count, float share) {
    auto &shared = *shared_memory<sample_memory>();
    const uint32_t digit = sample_threads - 1 - threadIdx.x; /* the first thread has the largest */
    uint32_t found = 0;
    amount target = 0;
#pragma unroll 1
    for (int shift = 2 * digit_bits; shift >= 0; shift -= digit_bits) {
        shared.low[digit] = shared.high[digit] = 0;
        __syncthreads();
        weights.each(int(threadIdx.x) * octet, weights.vocabulary, sample_threads,
                     [&](int, float w) {
                         const uint32_t prefix = __float_as_uint(w) >> shift,
                                        bucket = prefix % sample_threads;
                         if (prefix >> digit_bits != found)
                             return;
                         const amount added = count ? 1 : mass(w);
                         const amount sum = added + atomicAdd(&shared.low[bucket], uint32_t(added));
                         if (sum >> 32)
                             atomicAdd(&shared.high[bucket], uint32_t(sum >> 32));
                     });
        __syncthreads();

        const amount mine = amount(shared.high[digit]) << 32 | shared.low[digit];
        const running_sum sum = sum_threads(mine);
        if (!target) {
            target = count ? count : amount(ceil(double(share) * double(sum.total)));
            target = min(max(target, amount{1}), sum.total);
        }
        if (sum.before < target && target <= sum.before + mine)
            shared.digit = digit, shared.target = target - sum.before;
        __syncthreads();
        found = found << digit_bits | shared.digit;
        target = shared.target;
    }
    return __uint_as_float(found);
}

/* Each thread weighs a run of ids, and the one in whose run the draw falls walks it again. */
RQ_DEVICE void pick(const weigher &weights, float draw, int32_t *next) {
    const int run = ceil_div(weights.vocabulary, sample_threads * octet) * octet;
    const int begin = int(threadIdx.x) * run;
    amount mine = 0;
    weights.each(begin, begin + run, 1, [&](int, float weight) { mine += mass(weight); });
    const running_sum sum = sum_threads(mine);
    const amount point = min(amount(double(draw) * double(sum.total)), sum.total - 1);
    if (point < sum.before || point >= sum.before + mine)
        return;
    amount passed = sum.before;
    weights.each(begin, begin + run, 1, [&](int id, float weight) {
        if (passed <= point)
            *next = id;
        passed += mass(weight);
    });
}

__global__ __launch_bounds__(sample_threads,
                             1) void sample_kernel(const float *logits, int vocabulary,
                                                   const choice *choices, int32_t *next) {
    logits += blockIdx.x * padded(vocabulary);
    next += blockIdx.x;
    const rq_sampling sampling = choices[blockIdx.x].sampling;
    const float penalty = sampling.repetition_penalty;
    const scores all = {logits, vocabulary, penalty > 0 ? sampling.seen : nullptr, penalty};
    const winner best = first_largest(all);
    if (best.id < 0 || sampling.temperature <= 0) {
        if (threadIdx.x == 0)
            *next = best.id;
        return;
    }
    const float gain = fminf(fmaxf(float(M_LOG2E) / sampling.temperature, FLT_MIN), FLT_MAX);
    weigher weights = {all, best.score, gain, 0};
    if (sampling.top_k)
        weights.least = threshold(weights, sampling.top_k, 0);
    if (sampling.top_p < 1)
        weights.least = threshold(weights, 0, sampling.top_p);
    weights.least = fmaxf(weights.least, sampling.min_p);
    pick(weights, choices[blockIdx.x].draw, next);
}

void sample(gpu &gpu, const float *logits, int count, int vocabulary, const choice *choices,
            int32_t *next) {
    launch(gpu, "sample", sample_kernel, {dim3(count), sample_threads, sizeof(sample_memory)},
           logits, vocabulary, choices, next);
}

} // namespace rq
