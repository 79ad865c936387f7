/* Products with a few tokens, which read each packed weight once and decode it in registers.
 *
 * A warp takes 16 rows. The tensor cores take columns in any order on which both sides agree, so a
 * lane decodes whole chunks of two rows as they are stored, and picks the inputs that meet them.
 *
 * Blocks also split the columns, and a second kernel adds up the splits in order. Their number
 * follows from the matrix alone, so a token's result does not depend on the rest of its batch. */
#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

constexpr int warp_rows = 16, block_rows = flat_warps * warp_rows, processor_blocks = 2;
constexpr int tile_tokens = 8, max_token_tiles = max_small_batch / tile_tokens;

/* Four lanes share a row. A stage is two rounds of their chunks: a cache line, at 4 or 8 bits. */
constexpr int row_lanes = 4, stage_rounds = 2, stage_chunks = stage_rounds * row_lanes;

struct split_plan {
    int row_chunks, stages, split_stages;
    uint32_t chunk_share; /* of a row, in units of 2^-32 */
    bool prefetches;
};

/* Registers hold only one stage, which would not keep the memory busy. A part's bytes go along with
 * the chunks, so each lane asks for those at its quarter of a later stage. */
template <class Chunk>
RQ_DEVICE void prefetch_stage(const matrix &weights, const matrix_row (&rows)[2], split_plan plan,
                              int stage) {
    const int index = stage * stage_chunks + lane_index() % row_lanes * stage_rounds + 1;
    const uint64_t share = min(index, plan.row_chunks) * plan.chunk_share;
#pragma unroll
    for (int p = 0; p < (Chunk::tail_bytes ? 3 : 2); p++)
        if (const uint32_t pitch = weights.parts[p].pitch; p != 1 || pitch) {
            prefetch_sector(rows[0].parts[p] + (share * pitch >> 32));
            prefetch_sector(rows[1].parts[p] + (share * pitch >> 32));
        }
}

/* One token's inputs for a stage. The padding spreads the reads of two tokens over all banks. */
template <class Chunk> struct staged_token {
    static constexpr int octets = Chunk::size / octet;
    uint4 chunks[stage_chunks][octets | 1], padding[row_lanes];
};

/* Starts to copy a stage's inputs, with zeros past the end of their rows. */
template <class Chunk>
RQ_DEVICE void stage_tokens(const small_batch_job &job, int stage, staged_token<Chunk> *tokens) {
    constexpr unsigned octets = staged_token<Chunk>::octets, token_threads = stage_chunks * octets;
    constexpr int step = flat_threads / token_threads;
    const unsigned unit = threadIdx.x % token_threads;
    const int col = int(stage * token_threads + unit) * octet, left = job.weights.cols - col;
    const size_t pitch = padded(job.weights.cols);
    const auto each_token = [&](auto copy) {
        int token = int(threadIdx.x / token_threads);
        const bf16 *from = job.inputs + token * pitch + col;
#pragma unroll 1
        for (; token < job.count; token += step, from += step * pitch)
            copy(reinterpret_cast<bf16 *>(&tokens[token].chunks[unit / octets][unit % octets]),
                 from);
    };
    if (left >= octet)
        each_token([](bf16 *to, const bf16 *from) { start_copy(to, from); });
    else
        each_token([&](bf16 *to, const bf16 *from) {
            write_octet(to, left > 0 ? read_octet(from).first(left) : floats{});
        });
}

/* As decode_octet, in two instructions for an integer code: one puts its byte under an exponent
 * where it counts in ones, and one multiplies and adds. Folding that exponent into the offset errs
 * far less than bf16 does. A divisor is left to the finished sums. */
template <class Chunk> RQ_DEVICE floats decode_for_tiles(const Chunk &chunk, int first) {
    if constexpr (!Chunk::is_integer) {
        return decode_octet(chunk, first);
    } else {
        constexpr bool is_seven_bit =
            (Chunk::has_offset || Chunk::has_zero) && sizeof chunk.words < Chunk::size;
        const int group = first * Chunk::groups / Chunk::size;
        const float scale = chunk.scale(group);
        float zero = is_seven_bit ? 0x1p7f : 0x1p15f + 128, offset = 0;
        if constexpr (Chunk::has_zero)
            zero += chunk.zero();
        if constexpr (Chunk::has_offset)
            offset = chunk.offset(group);
        floats values;
#pragma unroll
        for (int byte = 0; byte < octet; byte++) {
            const uint32_t quad = chunk.quad((first + byte) / 4);
            const float raised = __uint_as_float(
                is_seven_bit ? pick_bytes(quad, 0x43000000, 0x7044 + (byte % 4 << 8))
                             : pick_bytes(quad ^ 0x80808080, 0x47000000, 0x7404 + (byte % 4 << 4)));
            values.at[Chunk::order(byte)] = Chunk::has_huge_scales
                                                ? (raised - zero) * scale
                                                : fmaf(raised, scale, fmaf(-zero, scale, offset));
        }
        return values;
    }
}

/* A lane's share of a round's weights, as multiply_tiles takes them. An octet fills two tiles.
 * Beside the larger chunks, registers have room for only half of one. */
template <class Chunk> struct weight_tiles {
    static constexpr int octets =
        Chunk::size == 32 && sizeof Chunk::words > 16 ? 2 : Chunk::size / octet;
    uint32_t at[octets][2][4];

    RQ_DEVICE weight_tiles(const Chunk (&rows)[2], int first_octet) {
#pragma unroll
        for (int n = 0; n < octets; n++)
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const floats w = decode_for_tiles(rows[side], (first_octet + n) * octet);
#pragma unroll
                for (int pair = 0; pair < 4; pair++)
                    at[n][pair / 2][pair % 2 * 2 + side] =
                        pack<bf16>(w.at[2 * pair], w.at[2 * pair + 1]);
            }
    }

    /* `token` is the lane's in the first tile, and the inputs are those of one of its chunks. */
    RQ_DEVICE void multiply(const staged_token<Chunk> *token, int tiles, int chunk, int first_octet,
                            float (&sums)[max_token_tiles][4]) const {
#pragma unroll
        for (int tile = 0; tile < max_token_tiles; tile++) {
            if (tile > 0 && tile >= tiles)
                break;
#pragma unroll
            for (int n = 0; n < octets; n++) {
                const uint4 x = token[tile * tile_tokens].chunks[chunk][first_octet + n];
                multiply_tiles<bf16>(at[n][0], x.x, x.y, sums[tile]);
                multiply_tiles<bf16>(at[n][1], x.z, x.w, sums[tile]);
            }
        }
    }
};

RQ_DEVICE void finish_sum(const small_batch_job &job, size_t at, float sum) {
    put(job.outputs, at, job.adds ? job.outputs.wide[at] + sum : sum);
}

/* Lane 4r + c has rows r and r + 8 of the warp's. It decodes chunk c of each round, reads the
 * inputs of token r of each tile, and gets the sums of tokens 2c and 2c + 1. Past the end of the
 * matrix it repeats the last row or chunk, and what a tile holds past the last token reaches no
 * other. */
template <class Chunk>
__global__ __launch_bounds__(flat_threads, processor_blocks) void small_batch_kernel(
    const __grid_constant__ small_batch_job job, split_plan plan) {
    const matrix &weights = job.weights;
    const int r = lane_index() / row_lanes, c = lane_index() % row_lanes;
    const int warp_row = int(blockIdx.x) * block_rows + shuffle(warp_index(), 0) * warp_rows;
    const int tiles = ceil_div(job.count, tile_tokens);
    const int first = int(blockIdx.y) * plan.split_stages,
              end = min(first + plan.split_stages, plan.stages);
    const matrix_row rows[2] = {row_of(weights, min(warp_row + r, weights.rows - 1)),
                                row_of(weights, min(warp_row + r + 8, weights.rows - 1))};
    const auto staged = [&](int stage) {
        return shared_memory<staged_token<Chunk>>() + (stage & 1) * tiles * tile_tokens;
    };

    Chunk chunks[stage_rounds][2];
    const auto load = [&](int stage, int round) {
        const int index = min(stage * stage_chunks + round * row_lanes + c, plan.row_chunks - 1);
        chunks[round][0].load(rows[0], index);
        chunks[round][1].load(rows[1], index);
    };
#pragma unroll
    for (int round = 0; round < stage_rounds; round++)
        load(first, round);
    stage_tokens(job, first, staged(first));
    if (plan.prefetches && first + 1 < end)
        prefetch_stage<Chunk>(weights, rows, plan, first + 1);

    float sums[max_token_tiles][4] = {};
#pragma unroll 1
    for (int stage = first; stage < end; stage++) {
        if (plan.prefetches && stage + 2 < end)
            prefetch_stage<Chunk>(weights, rows, plan, stage + 2);
        finish_copies();
        __syncthreads();
        if (stage + 1 < end)
            stage_tokens(job, stage + 1, staged(stage + 1));
        if (warp_row >= weights.rows)
            continue;
#pragma unroll
        for (int round = 0; round < stage_rounds; round++) {
            constexpr int octets = Chunk::size / octet, step = weight_tiles<Chunk>::octets;
#pragma unroll
            for (int n = 0; n < octets; n += step) {
                const weight_tiles<Chunk> decoded(chunks[round], n);
                if (n + step == octets && stage + 1 < end)
                    load(stage + 1, round);
                decoded.multiply(staged(stage) + r, tiles, round * row_lanes + c, n, sums);
            }
        }
    }

    const size_t pitch = padded(weights.rows);
    float *partials = job.scratch + blockIdx.y * job.count * pitch;
#pragma unroll
    for (int tile = 0; tile < max_token_tiles; tile++) {
        if (tile >= tiles)
            break;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int token = tile * tile_tokens + 2 * c + i % 2, row = warp_row + r + i / 2 * 8;
            if (token >= job.count || row >= weights.rows)
                continue;
            const float sum =
                Chunk::has_divisor ? sums[tile][i] / rows[i / 2].scale : sums[tile][i];
            if (gridDim.y > 1)
                partials[token * pitch + row] = sum;
            else
                finish_sum(job, token * pitch + row, sum);
        }
    }
}

__global__ void add_splits_kernel(const __grid_constant__ small_batch_job job, int splits) {
    if (flat_index() >= job.weights.rows)
        return;
    const size_t pitch = padded(job.weights.rows), at = blockIdx.y * pitch + flat_index();
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; split++)
        sum += job.scratch[split * job.count * pitch + at];
    finish_sum(job, at, sum);
}

void multiply_small_batch(gpu &gpu, const small_batch_job &job) {
    const int rows = job.weights.rows, row_blocks = ceil_div(rows, block_rows);
    const size_t room = job.scratch_values / (max_small_batch * padded(rows));
    const size_t wanted = processor_blocks * gpu.processors / row_blocks;
    with_encoding(job.weights, [&](auto chunk) {
        using Chunk = decltype(chunk);
        const int chunks = ceil_div(job.weights.cols, Chunk::size),
                  stages = ceil_div(chunks, stage_chunks);
        const int split_stages = ceil_div(stages, int(rq_max(rq_min(wanted, room), 1)));
        const int splits = ceil_div(stages, split_stages);
        const size_t shared = 2 * rq_round_up(job.count, tile_tokens) * sizeof(staged_token<Chunk>);
        launch(gpu, "small_batch", small_batch_kernel<Chunk>,
               {dim3(row_blocks, splits), flat_threads, shared}, job,
               split_plan{chunks, stages, split_stages, UINT32_MAX / chunks, gpu.prefetches});
        if (splits > 1)
            launch(gpu, "add_splits", add_splits_kernel, token_rows_shape(job.count, rows), job,
                   splits);
    });
}

} // namespace rq
