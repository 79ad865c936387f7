/* Sampling, by one block for each row, or by one for each slice of a few long rows.
 *
 * Slices take three launches, in which a thread has eight logits. The first finds the best. The
 * second tallies the top digits of the weights, which shows in which bucket the threshold lies. The
 * third sums the weights that are surely in and lists the doubtful ones, so that its last block has
 * only that list and one slice to go through. */
#include "runtime/cuda/kernels/sampling.cuh"

namespace rq {

constexpr int slice_tokens = RQ_GPU_SLICE, max_listed = 8192;
static_assert(slice_tokens == sample_threads * octet, "a thread has an octet");
static_assert(RQ_GPU_MAX_VOCABULARY <= sample_threads * slice_tokens, "and later a slice");

struct alignas(8) listed_weight {
    float weight;
    uint32_t slice;
};

/* Where the blocks of one row meet. */
struct slice_meeting {
    amount bests[sample_threads], masses[sample_threads]; /* by slice */
    amount buckets[sample_threads];
    listed_weight list[max_listed];
    unsigned listed, arrivals; /* the first may pass the list's room */
};

static_assert(sizeof(slice_meeting) == RQ_GPU_SLICE_MEETING_BYTES);

__global__ __launch_bounds__(sample_threads, 1) void sample_kernel(sampling_job job) {
    const sampled_row row(job, int(blockIdx.x));
    const ranked best = row.first_largest(share_of(0, row.vocabulary));
    if (!row.settled_by(best))
        sample_in_one_block(row, best);
    else if (threadIdx.x == 0)
        *row.next = best.id();
}

RQ_DEVICE id_range share_of_slice(unsigned slice) {
    return share_of(int(slice) * slice_tokens, int(slice + 1) * slice_tokens);
}

RQ_DEVICE ranked best_of_slices(const slice_meeting &meeting) {
    amount best = 0;
#pragma unroll 1
    for (unsigned slice = lane_index(); slice < gridDim.x; slice += warp_size)
        best = max(best, load_fresh(meeting.bests + slice));
    return {max_lanes(best)};
}

RQ_DEVICE bool has_threshold(const rq_sampling &sampling) {
    return sampling.top_k || sampling.top_p < 1;
}

/* Then top_p's threshold is among all that top_k keeps, whose total is not known in advance. */
RQ_DEVICE bool has_two_thresholds(const rq_sampling &sampling) {
    return sampling.top_k && sampling.top_p < 1;
}

__global__ __launch_bounds__(sample_threads, 1) void rank_slices_kernel(sampling_job job) {
    release_successor();
    await_predecessor();
    slice_meeting &meeting = job.meetings[blockIdx.y];
    const ranked best = sampled_row(job, int(blockIdx.y)).first_largest(share_of_slice(blockIdx.x));
    if (threadIdx.x == 0)
        meeting.bests[blockIdx.x] = best.bits, meeting.masses[blockIdx.x] = 0;
    if (blockIdx.x == 0)
        meeting.buckets[threadIdx.x] = 0;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        meeting.listed = meeting.arrivals = 0;
}

__global__ __launch_bounds__(sample_threads, 1) void tally_slices_kernel(sampling_job job) {
    release_successor();
    await_predecessor();
    slice_meeting &meeting = job.meetings[blockIdx.y];
    const sampled_row row(job, int(blockIdx.y));
    const ranked best = best_of_slices(meeting);
    if (row.settled_by(best)) {
        if (blockIdx.x == 0 && threadIdx.x == 0)
            *row.next = best.id();
    } else if (has_threshold(row.sampling)) {
        const token_weights weights(row, share_of_slice(blockIdx.x), best);
        if (const amount tallied = threshold{row.sampling.top_k, 0}.tally(weights))
            atomicAdd(meeting.buckets + threadIdx.x, tallied);
    }
}

/* Lists the weights from `low` up to `high`, and adds those above to the slice's mass. */
RQ_DEVICE void sift(const token_weights &weights, float low, float high, slice_meeting &meeting) {
    amount sure = 0;
    unsigned doubtful = 0;
    weights.each([&](int, float weight) {
        doubtful += weight >= low && weight < high;
        if (weight >= fmaxf(high, weights.row.sampling.min_p))
            sure += mass(weight);
    });
    sure = sum_lanes(sure);
    if (lane_index() == 0 && sure)
        atomicAdd(meeting.masses + blockIdx.x, sure);
    if (!doubtful)
        return;
    unsigned at = atomicAdd(&meeting.listed, doubtful);
    weights.each([&](int, float weight) {
        if (weight >= low && weight < high && at < max_listed)
            meeting.list[at++] = {weight, blockIdx.x};
    });
}

struct listed_weights {
    const slice_meeting &meeting;
    float least = 0;

    /* Calls `visit(slice, weight)` for the tokens that are still in. */
    template <class Visitor> RQ_DEVICE void each(Visitor visit) const {
#pragma unroll 1
        for (unsigned i = threadIdx.x, count = meeting.listed; i < count; i += sample_threads)
            if (const listed_weight entry = meeting.list[i]; entry.weight >= least)
                visit(entry.slice, entry.weight);
    }
};

RQ_DEVICE void pick_from_slices(token_weights weights, threshold first,
                                const slice_meeting &meeting) {
    const sampled_row &row = weights.row;
    listed_weights list = {meeting};
    if (has_threshold(row.sampling))
        list.least = first.finish(list);
    if (has_two_thresholds(row.sampling))
        list.least = threshold{0, row.sampling.top_p}.finish(list);
    weights.least = list.least = fmaxf(list.least, row.sampling.min_p);

    const amount sure = threadIdx.x < gridDim.x ? meeting.masses[threadIdx.x] : 0;
    const amount listed = fill_buckets([&](auto add) {
        list.each([&](uint32_t slice, float weight) { add(slice, mass(weight)); });
    });
    const crossing slice =
        find_crossing(sure + listed, [&](amount total) { return row.drawn_from(total); });
    weights.ids = share_of_slice(slice.thread);
    weights.pick([&](amount) { return slice.lacking; });
}

__global__ __launch_bounds__(sample_threads, 1) void sift_slices_kernel(sampling_job job) {
    await_predecessor();
    slice_meeting &meeting = job.meetings[blockIdx.y];
    const sampled_row row(job, int(blockIdx.y));
    const ranked best = best_of_slices(meeting);
    if (row.settled_by(best))
        return;
    threshold first = {row.sampling.top_k, row.sampling.top_p};
    float low = 0, high = 0;
    if (has_threshold(row.sampling)) {
        first.find_digit(load_fresh(meeting.buckets + threadIdx.x));
        low = __uint_as_float(first.found << top_digit_shift);
        high = has_two_thresholds(row.sampling)
                   ? INFINITY
                   : __uint_as_float((first.found + 1) << top_digit_shift);
    }
    const token_weights weights(row, share_of_slice(blockIdx.x), best);
    sift(weights, low, high, meeting);
    if (!arrives_last(&meeting.arrivals, gridDim.x, shared_memory<sample_memory>()->earlier_blocks))
        return;
    if (meeting.listed <= max_listed)
        pick_from_slices(weights, first, meeting);
    else
        sample_in_one_block(row, best);
}

void sample(gpu &gpu, const sampling_job &job, int count) {
    const int slices = ceil_div(job.vocabulary, slice_tokens);
    if (!gpu.samples_by_slices || slices == 1 || count > RQ_GPU_SLICED_ROWS)
        return launch(gpu, "sample", sample_kernel,
                      {dim3(count), sample_threads, sizeof(sample_memory)}, job);
    for (const auto kernel : {rank_slices_kernel, tally_slices_kernel, sift_slices_kernel})
        launch(gpu, "sample", kernel,
               {dim3(slices, count), sample_threads, sizeof(sample_memory), true}, job);
}

} // namespace rq
