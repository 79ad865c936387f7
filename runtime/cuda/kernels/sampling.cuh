/* The steps of sampling that one block takes. Weights are summed as integers, so the token that a
 * seed gives depends neither on the order of additions nor on how blocks share the work. */
#pragma once

#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* A weight is at most 1, so its bits are three digits, and a thread has one digit's bucket. */
constexpr int digit_bits = 10, sample_threads = 1 << digit_bits, top_digit_shift = 2 * digit_bits;
constexpr int sample_warps = sample_threads / warp_size;

using amount = unsigned long long;

/* The thread at which a sum over the threads reaches a target, and what it then still lacked. */
struct crossing {
    uint32_t thread;
    amount lacking;
};

struct running_sum {
    amount before, total;
};

struct sample_memory {
    amount warp_results[sample_warps];
    running_sum warp_sums[sample_warps];
    uint32_t low[sample_threads], high[sample_threads]; /* 64-bit atomics would be a retry loop */
    crossing crossed;
    unsigned earlier_blocks;
};

RQ_DEVICE running_sum sum_up_lanes(amount mine) {
    running_sum sum = {0, mine};
#pragma unroll
    for (int mask = 1; mask < warp_size; mask *= 2) {
        const amount other = shuffle_xor(sum.total, mask);
        sum.before += lane_index() & mask ? other : 0;
        sum.total += other;
    }
    return sum;
}

RQ_DEVICE running_sum sum_up_threads(amount mine) {
    auto &shared = *shared_memory<sample_memory>();
    const running_sum lanes = sum_up_lanes(mine);
    if (lane_index() == 0)
        shared.warp_results[warp_index()] = lanes.total;
    __syncthreads();
    if (warp_index() == 0)
        shared.warp_sums[lane_index()] = sum_up_lanes(shared.warp_results[lane_index()]);
    __syncthreads();
    const running_sum warps = shared.warp_sums[warp_index()];
    return {warps.before + lanes.before, warps.total};
}

/* `aim(total)` gives the target, from 1 to the total. */
template <class Aim> RQ_DEVICE crossing find_crossing(amount mine, Aim aim) {
    auto &shared = *shared_memory<sample_memory>();
    const running_sum sum = sum_up_threads(mine);
    if (const amount target = aim(sum.total); sum.before < target && target <= sum.before + mine)
        shared.crossed = {threadIdx.x, target - sum.before};
    __syncthreads();
    return shared.crossed;
}

/* Returns what `fill(add)` puts in this thread's bucket, by calls of `add(thread, amount)`. */
template <class Fill> RQ_DEVICE amount fill_buckets(Fill fill) {
    auto &shared = *shared_memory<sample_memory>();
    shared.low[threadIdx.x] = shared.high[threadIdx.x] = 0;
    __syncthreads();
    fill([&](uint32_t thread, amount added) {
        const amount sum = added + atomicAdd(&shared.low[thread], uint32_t(added));
        if (sum >> 32)
            atomicAdd(&shared.high[thread], uint32_t(sum >> 32));
    });
    __syncthreads();
    return amount(shared.high[threadIdx.x]) << 32 | shared.low[threadIdx.x];
}

/* The octets that one thread takes. */
struct id_range {
    int begin, end, step;
};

/* The block's threads take turns. */
RQ_DEVICE id_range share_of(int begin, int end) {
    return {begin + int(threadIdx.x) * octet, end, sample_threads * octet};
}

/* A logit and its id in bits that order by the first, and then by the opposite of the second. */
struct ranked {
    amount bits;

    /* -1 where a logit is NaN, or the largest is not finite. */
    RQ_DEVICE int id() const {
        return int(~uint32_t(bits));
    }

    RQ_DEVICE float logit() const {
        return from_ordered_bits(uint32_t(bits >> 32));
    }
};

/* A row of logits, and how to choose from it. */
struct sampled_row : choice {
    const float *logits;
    int vocabulary;
    int32_t *next;

    RQ_DEVICE sampled_row(const sampling_job &job, int row)
        : choice(job.choices[row]), logits(job.logits + row * padded(job.vocabulary)),
          vocabulary(job.vocabulary), next(job.next + row) {}

    /* After the repetition penalty. */
    RQ_DEVICE floats octet_at(int id) const {
        const float penalty = sampling.repetition_penalty;
        floats x = load_octet(logits, id, vocabulary);
        if (const uint32_t bits =
                sampling.seen && penalty > 0 ? sampling.seen[id / 32] >> id % 32 & 0xFF : 0)
#pragma unroll
            for (int i = 0; i < octet; i++)
                if (bits >> i & 1)
                    x.at[i] = x.at[i] < 0 ? x.at[i] * penalty : x.at[i] / penalty;
        return x;
    }

    RQ_DEVICE ranked first_largest(id_range ids) const {
        auto &shared = *shared_memory<sample_memory>();
        float peak = -INFINITY;
        int best = -1;
        bool any_nan = false;
#pragma unroll 2
        for (int id = ids.begin; id < min(ids.end, vocabulary); id += ids.step) {
            const floats x = octet_at(id);
#pragma unroll
            for (int i = 0; i < octet; i++)
                if (id + i < vocabulary) {
                    any_nan |= x.at[i] != x.at[i];
                    if (x.at[i] > peak)
                        peak = x.at[i], best = id + i;
                }
        }
        const amount bits = amount(ordered_bits(peak)) << 32 | ~uint32_t(best);
        const amount invalid = amount(0xFFFFFFFF) << 32;
        const amount warp_bits = max_lanes(any_nan || peak == INFINITY ? invalid : bits);
        if (lane_index() == 0)
            shared.warp_results[warp_index()] = warp_bits;
        __syncthreads();
        const ranked winner = {max_lanes(shared.warp_results[lane_index()])};
        __syncthreads();
        return winner;
    }

    /* Whether the best is also the answer. */
    RQ_DEVICE bool settled_by(ranked best) const {
        return best.id() < 0 || sampling.temperature <= 0;
    }

    RQ_DEVICE amount drawn_from(amount total) const {
        return min(amount(double(draw) * double(total)) + 1, total);
    }
};

/* Rounded up, so that a token that is still in has a share. 2^23 of these fit 63 bits. */
RQ_DEVICE amount mass(float weight) {
    return amount(ceilf(weight * 0x1p40f));
}

/* The softmax weights of some tokens, before division by the total. */
struct token_weights {
    const sampled_row &row;
    id_range ids;
    float peak, gain, least = 0;

    RQ_DEVICE token_weights(const sampled_row &of, id_range range, ranked best)
        : row(of), ids(range), peak(best.logit()),
          gain(fminf(fmaxf(float(M_LOG2E) / of.sampling.temperature, FLT_MIN), FLT_MAX)) {}

    /* Calls `visit(id, weight)` for the tokens that are still in. */
    template <class Visitor> RQ_DEVICE void each(Visitor visit) const {
#pragma unroll 1
        for (int id = ids.begin; id < min(ids.end, row.vocabulary); id += ids.step) {
            const floats x = row.octet_at(id);
#pragma unroll
            for (int i = 0; i < octet; i++) {
                const float weight = fast_exp2((x.at[i] - peak) * gain);
                if (id + i < row.vocabulary && weight > 0 && weight >= least)
                    visit(id + i, weight);
            }
        }
    }

    /* Writes the token at which the masses reach a target. The threads' ids must be in order. */
    template <class Aim> RQ_DEVICE void pick(Aim aim) const {
        amount mine = 0, passed = 0;
        each([&](int, float weight) { mine += mass(weight); });
        if (const crossing at = find_crossing(mine, aim); at.thread == threadIdx.x)
            each([&](int id, float weight) {
                if (passed < at.lacking)
                    *row.next = id;
                passed += mass(weight);
            });
    }
};

/* The largest weight such that those no smaller number `count`, or where that is zero, hold `share`
 * of the total. Weights order as their bits do, so it is found a digit at a time. */
struct threshold {
    uint32_t count;
    float share;
    int shift = top_digit_shift;
    uint32_t found = 0;
    amount target = 0;

    /* Of the weights that start with the digits found. The first thread has the largest digit. */
    template <class Weights> RQ_DEVICE amount tally(const Weights &weights) const {
        return fill_buckets([&](auto add) {
            weights.each([&](int, float weight) {
                if (const uint32_t prefix = __float_as_uint(weight) >> shift;
                    prefix >> digit_bits == found)
                    add(~prefix % sample_threads, count ? 1 : mass(weight));
            });
        });
    }

    RQ_DEVICE void find_digit(amount tallied) {
        const crossing at = find_crossing(tallied, [&](amount total) {
            if (target)
                return target;
            const amount wanted = count ? count : amount(ceil(double(share) * double(total)));
            return min(max(wanted, amount{1}), total);
        });
        found = found << digit_bits | ~at.thread % sample_threads;
        target = at.lacking;
        shift -= digit_bits;
    }

    template <class Weights> RQ_DEVICE float finish(const Weights &weights) {
#pragma unroll 1
        while (shift >= 0)
            find_digit(tally(weights));
        return __uint_as_float(found);
    }
};

/* All that follows the search for the best, in up to seven passes over the row. */
RQ_DEVICE void sample_in_one_block(const sampled_row &row, ranked best) {
    token_weights weights(row, share_of(0, row.vocabulary), best);
    if (row.sampling.top_k)
        weights.least = threshold{row.sampling.top_k, 0}.finish(weights);
    if (row.sampling.top_p < 1)
        weights.least = threshold{0, row.sampling.top_p}.finish(weights);
    weights.least = fmaxf(weights.least, row.sampling.min_p);
    const int run = ceil_div(row.vocabulary, sample_threads * octet) * octet;
    weights.ids = {int(threadIdx.x) * run, int(threadIdx.x + 1) * run, octet};
    weights.pick([&](amount total) { return row.drawn_from(total); });
}

} // namespace rq
