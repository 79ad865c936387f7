/* emulator_races PATTERN: has blocks share memory, properly or with one mistake, and prints the
 * order in which they ran in each launch. Blocks take their roles by that order, so both are
 * covered. */
#include <cstdio>
#include <string_view>

#include "runtime/cuda/kernels/common.cuh"

using namespace rq;

constexpr unsigned blocks = 8, threads = 64;

struct meeting {
    alignas(16) uint8_t bytes[blocks][threads];
    char order[blocks + 1];
    unsigned started, arrivals, other_arrivals, sum;
};

struct block_memory {
    uint4 copied;
    unsigned turn, earlier, seen;
};

/* Each block leaves a row, and the last to arrive reads them all. */
static void hand_over(std::string_view pattern, meeting &m, block_memory &shared) {
    const bool alone = pattern == "hand-over-in-one-thread";
    const bool works = threadIdx.x == (alone ? 0 : threads - 1);
    if (works && pattern != "write-after-release")
        m.bytes[blockIdx.x][0] = 1;
    if (!alone && pattern != "no-barrier-before")
        __syncthreads();
    if (threadIdx.x == 0) {
        const bool misdirected = pattern == "another-atomic";
        if (misdirected)
            shared.earlier = atomicAdd(&m.arrivals, 1u);
        if (pattern != "no-release")
            __threadfence();
        if (!misdirected)
            shared.earlier = atomicAdd(&m.arrivals, 1u);
        else if (shared.earlier < blocks - 1)
            atomicAdd(&m.other_arrivals, 1u);
        if (pattern != "no-acquire")
            __threadfence();
    }
    if (!alone && pattern != "no-barrier-after")
        __syncthreads();
    if (works && pattern == "write-after-release")
        m.bytes[blockIdx.x][0] = 1;
    if (works && shared.turn == blocks - 1)
        for (const auto &row : m.bytes)
            shared.seen += row[0];
}

/* The blocks that run first and second touch the same place. */
static void collide(std::string_view pattern, meeting &m, block_memory &shared) {
    const bool first = shared.turn == 0;
    if (pattern == "two-writers" || (pattern == "write-after-read") != first)
        m.bytes[0][5] = 1;
    else if (pattern == "copy-after-write")
        start_copy(&shared.copied, m.bytes), finish_copies();
    else
        shared.seen = load_fresh(reinterpret_cast<const uint2 *>(m.bytes)).y;
}

__global__ void share_kernel(std::string_view pattern, meeting *m) {
    auto &shared = *shared_memory<block_memory>();
    const bool leads = threadIdx.x == 0;
    if (leads) {
        shared.turn = atomicAdd(&m->started, 1u);
        m->order[shared.turn] = char('0' + blockIdx.x);
    }
    __syncthreads();
    if (pattern == "neighbours") {
        m->bytes[threadIdx.x / blocks][threadIdx.x % blocks * blocks + blockIdx.x]++;
    } else if (pattern == "sum" || pattern == "read-of-a-sum") {
        atomicAdd(&m->sum, 1u);
        if (pattern != "sum" && shared.turn == blocks - 1)
            shared.seen = m->sum;
    } else if (pattern == "read-after-write" || pattern == "write-after-read" ||
               pattern == "copy-after-write" || pattern == "two-writers") {
        if (leads && shared.turn < 2)
            collide(pattern, *m, shared);
    } else {
        hand_over(pattern, *m, shared);
    }
}

int main(int, char **argv) {
    rq_error error;
    gpu gpu = {};
    gpu_arena memory = {};
    meeting *on_device, on_host;
    rq::library = &rq_this_library;
    bool ok = gpu.open(&error) && memory.allocate(&on_device, 1, "a test", &error);
    for (int round = 0; ok && round < 4; round++) {
        gpu.clear(on_device, sizeof *on_device);
        launch(gpu, "share", share_kernel, {dim3(blocks), threads, sizeof(block_memory)},
               std::string_view(argv[1]), on_device);
        gpu.copy(&on_host, on_device, sizeof on_host);
        ok = gpu.finish(&error);
        puts(ok ? on_host.order : error.message);
    }
    memory.release();
    gpu.close();
    return !ok;
}
