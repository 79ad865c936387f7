/* The trellis encoder of quant/trellis/, which finds the same scales and rings.
 *
 * A block searches one stream, with a thread for each value of a window's middle bits. Costs have
 * 32 bits here, so they need no floor. */
#include "runtime/cuda/kernels/calibration.h"
#include "runtime/cuda/kernels/streams.cuh"

namespace rq {

RQ_DEVICE double mean_square(const float *values, int count) {
    double sum = 0;
    for (int k = 0; k < count; k++)
        sum += double(values[k]) * values[k];
    return sum / count;
}

/* A thread for each row, so that it adds in the host's order. */
__global__ void fit_streams_kernel(rq_device_streams streams, const float *moves, float share,
                                   int span, float deviation) {
    const rq_dense target = streams.target;
    const int cols = int(target.cols);
    if (flat_index() >= int(target.rows))
        return;
    const size_t start = flat_index() * target.stride;
    float *row = target.values + start;
    for (int k = 0; moves && k < cols; k++)
        row[k] += share * moves[start + k];
    const double first = mean_square(row, span), last = mean_square(row + cols - span, span);
    const auto scale = float(sqrt(first > last ? first : last) / deviation);
    streams.scales[flat_index()] = uint16_t(pack<bf16>(scale, 0));
}

void fit_streams(gpu &gpu, rq_device_streams streams, const float *moves, float share) {
    launch(gpu, "fit", fit_streams_kernel, flat_shape(streams.target.rows), streams, moves, share,
           int(rq_rotation_span(streams.target.cols)), streams.trellis->deviation);
}

constexpr int search_threads = 1 << (RQ_LAST_NIBBLE - 4),
              search_blocks = 4; /* for a processor, at least */

struct search_terms {
    int8_t tables[2][16];
    int fineness, largest_miss;
    float limit;

    RQ_DEVICE int level(unsigned window) const {
        const unsigned ends = window ^ window >> RQ_LAST_NIBBLE;
        return tables[0][(ends ^ window >> RQ_FIRST_TAP) & 15] +
               tables[1][(ends ^ window >> RQ_SECOND_TAP) & 15];
    }
};

/* A block's shared memory. */
template <int bits> struct ring_search {
    static constexpr unsigned states = 1 << (RQ_WINDOW_BITS - bits), symbol_mask = (1 << bits) - 1;
    static constexpr uint32_t out_of_reach = 1 << 30;
    uint32_t costs[2][states + states / 16];
    int targets[RQ_STREAM];
    unsigned seam; /* the state there */
    uint8_t symbols[RQ_STREAM];

    /* Gaps put neighbouring threads' states in different banks. */
    static RQ_DEVICE unsigned spaced(unsigned state) {
        return state + state / 16;
    }

    RQ_DEVICE uint32_t &cost(int place, unsigned state) {
        return costs[place % 2][spaced(state)];
    }

    RQ_DEVICE void begin(bool is_pinned) {
        for (unsigned state = threadIdx.x; state < states; state += search_threads)
            cost(0, state) =
                (is_pinned && state != seam ? out_of_reach : 0) | (state & symbol_mask);
        __syncthreads();
    }

    RQ_DEVICE void advance(int place, const int (&levels)[16], int largest_miss, uint8_t *choices) {
        constexpr unsigned together = bits < 4 ? 1 << bits : 16, middles = (1 << bits) / together;
        uint32_t misses[16];
#pragma unroll
        for (int ends = 0; ends < 16; ends++) {
            const int miss = min(abs(targets[place] - levels[ends]), largest_miss);
            misses[ends] = uint32_t(miss * miss) >> RQ_MISS_SHIFT << bits;
        }
        const unsigned middle = threadIdx.x << 4;
        const uint32_t *befores = &cost(place, middle % states);
        uint32_t *afters = &cost(place + 1, middle >> bits);
        choices += place * states + (middle >> bits);
#pragma unroll
        for (unsigned last = 0; last < 16; last++)
#pragma unroll
            for (unsigned group = 0; group < 16; group += together) {
                const unsigned ends = last << RQ_LAST_NIBBLE | group;
                const uint32_t *from = befores + spaced(ends % states);
                uint32_t best = ~0u;
#pragma unroll
                for (unsigned i = 0; i < together; i++)
                    best = min(best, from[i] + misses[(group + i) ^ last]);
#pragma unroll
                for (unsigned mask = middles / 2; mask; mask /= 2)
                    best = min(best, shuffle_xor(best, int(mask)));
                if (threadIdx.x % middles == 0) {
                    choices[ends >> bits] = uint8_t(best);
                    afters[spaced(ends >> bits)] =
                        (best & ~symbol_mask) | ((middle | ends) >> bits & symbol_mask);
                }
            }
        __syncthreads();
    }

    /* Of several, the first. */
    RQ_DEVICE unsigned best_state(int place) {
        unsigned best = 0;
        for (unsigned state = 1; state < states; state++)
            best = cost(place, state) >> bits < cost(place, best) >> bits ? state : best;
        return best;
    }

    RQ_DEVICE unsigned trace_back(int end, unsigned state, const uint8_t *choices) {
        for (int place = end; place--;) {
            symbols[place] = choices[place * states + state] & symbol_mask;
            state = (state << bits | symbols[place]) % states;
        }
        return state;
    }

    RQ_DEVICE void run(const int (&levels)[16], int largest_miss, uint8_t *choices) {
        static_assert(RQ_LEAD % 2 == 0, "each pass begins with the first array of costs");
#pragma unroll 1
        for (int pass = 0; pass < 2; pass++) {
            const int end = pass ? int{RQ_STREAM} : RQ_LEAD;
            begin(pass);
#pragma unroll 1
            for (int place = pass ? 0 : -RQ_LEAD; place < end; place++)
                advance((place + RQ_STREAM) % RQ_STREAM, levels, largest_miss, choices);
            if (threadIdx.x == 0)
                seam = trace_back(end, pass ? seam : best_state(end), choices);
            __syncthreads();
        }
    }

    /* At least a window's bits from any one on. */
    RQ_DEVICE unsigned bits_at(int bit) const {
        unsigned found = 0;
        for (int i = 0; i * bits < RQ_WINDOW_BITS + bits; i++)
            found |= unsigned(symbols[(bit / bits + i) % RQ_STREAM]) << i * bits;
        return found >> bit % bits;
    }

    RQ_DEVICE uint32_t word(int index) const {
        uint32_t nibbles = 0;
        for (int stretch = 0; stretch < RQ_STRETCHES; stretch++)
            nibbles |= (bits_at(4 * (stretch * ring<bits>::words + index)) & 15) << 4 * stretch;
        return nibbles;
    }
};

RQ_DEVICE int ring_column(int place) {
    return place % RQ_STREAM_STEPS * RQ_STRETCHES + column_of_stretch(place / RQ_STREAM_STEPS);
}

template <int bits>
__global__ __launch_bounds__(search_threads, search_blocks) void round_streams_kernel(
    rq_device_streams streams, const __grid_constant__ search_terms terms, const float *moves,
    float *errors) {
    auto &search = *shared_memory<ring_search<bits>>();
    const rq_dense target = streams.target;
    const int per_row = ceil_div(int(target.cols), RQ_STREAM);
    uint8_t *choices = streams.choices + size_t{blockIdx.x} * RQ_STREAM * ring_search<bits>::states;
    int levels[16];
#pragma unroll
    for (unsigned ends = 0; ends < 16; ends++)
        levels[ends] = terms.level(threadIdx.x << 4 | ends) * terms.fineness;

    for (int index = int(blockIdx.x); index < int(target.rows) * per_row; index += int(gridDim.x)) {
        const int row = index / per_row, stream = index % per_row;
        const int count = int(target.cols) - stream * RQ_STREAM;
        const size_t start = row * target.stride + size_t(stream) * RQ_STREAM;
        const float scale = unpack<bf16>(streams.scales[row], 0);
        for (int place = int(threadIdx.x); place < RQ_STREAM; place += search_threads) {
            const size_t at = start + ring_column(place);
            float x = 0;
            if (ring_column(place) < count && scale > 0)
                x = (target.values[at] - (moves ? moves[at] : 0)) / scale * float(terms.fineness);
            search.targets[place] = int(rintf(fminf(fmaxf(x, -terms.limit), terms.limit)));
        }
        search.run(levels, terms.largest_miss, choices);
        if (const int i = int(threadIdx.x); i < ring<bits>::words)
            streams.words[row * streams.row_words + stream * ring<bits>::words + i] =
                search.word(i);
        for (int place = int(threadIdx.x); errors && place < RQ_STREAM; place += search_threads)
            if (const size_t at = start + ring_column(place); ring_column(place) < count)
                errors[at] =
                    float(terms.level(search.bits_at(place * bits))) * scale - target.values[at];
    }
}

template <int bits = 2>
static void launch_search(gpu &gpu, const rq_device_streams &streams, const search_terms &terms,
                          const float *moves, float *errors) {
    if constexpr (bits < RQ_MAX_TRELLIS_BITS)
        if (streams.trellis->bits > bits)
            return launch_search<bits + 1>(gpu, streams, terms, moves, errors);
    const size_t count = streams.target.rows * rq_ceil_div(streams.target.cols, RQ_STREAM);
    launch(gpu, "search", round_streams_kernel<bits>,
           {dim3(unsigned(rq_min(count, streams.searches))), search_threads,
            sizeof(ring_search<bits>)},
           streams, terms, moves, errors);
}

void round_streams(gpu &gpu, rq_device_streams streams, const float *moves, float *errors) {
    const rq_trellis *trellis = streams.trellis;
    search_terms terms = {
        {}, trellis->fineness, rq_largest_miss(trellis->bits), rq_search_limit(trellis)};
    memcpy(terms.tables, trellis->tables, sizeof terms.tables);
    launch_search(gpu, streams, terms, moves, errors);
}

} // namespace rq
