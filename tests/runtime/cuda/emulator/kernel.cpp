/* Runs a grid a block at a time. Blocks, warps and lanes go in an order that keeps changing, and a
 * warp runs alone as far as its next barrier, so a missing barrier gives a wrong result. */
#include "kernel.h"

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <sys/mman.h>
#include <ucontext.h>
#include <vector>

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr unsigned lanes = 32, max_threads = 1024;
constexpr size_t max_gathered = 48;
/* Not a power of two, or the tops of all stacks would share a few cache sets. */
constexpr size_t stack_bytes = (64 << 10) + 4096 + 320;

enum class stop { exited, barrier, gather };

struct fibre {
    void *resume[5];
    stop stopped;
    size_t gathered_size;
    bool awaited;
    std::vector<std::pair<uint4 *, uint4>> copies;
};

fibre fibres[max_threads], scheduler, *running;
const grid *current;
void *shared;
unsigned lanes_left, lane_step;
std::minstd_rand shuffler;

/* Lanes fill one buffer while later lanes still read the other. */
alignas(16) unsigned char gathered[2][lanes * max_gathered];
unsigned filling;

/* swapcontext makes a system call, and is a hundred times slower than these builtins. */
__attribute__((noinline, no_sanitize("address"))) void jump(fibre *to) {
    running = to;
    __builtin_longjmp(to->resume, 1);
}

__attribute__((noinline, no_sanitize("address"))) void save_and_jump(fibre *to) {
    if (!__builtin_setjmp(running->resume))
        jump(to);
}

/* Hidden from the optimizer, which would conclude that a switch keeps most registers. */
void (*volatile switch_to)(fibre *to) = save_and_jump;

/* An odd step visits all the lanes of the warp. */
void pause(stop reason) {
    running->stopped = reason;
    threadIdx.x = threadIdx.x / lanes * lanes + (threadIdx.x + lane_step) % lanes;
    switch_to(--lanes_left ? &fibres[threadIdx.x] : &scheduler);
}

void serve_kernels() {
    switch_to(&scheduler);
    for (;;) {
        running->awaited = !current->chained;
        current->body();
        if (!running->awaited)
            fault("a chained kernel ends without waiting for its predecessor");
        if (!running->copies.empty())
            fault("a thread ends with copies under way");
        pause(stop::exited);
    }
}

__attribute__((noinline, no_sanitize("address"))) void start(fibre *fresh, char *stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, stack_bytes};
    makecontext(&context, serve_kernels, 0);
    running = fresh;
    if (!__builtin_setjmp(scheduler.resume))
        setcontext(&context);
}

void start_fibres() {
    void *stacks = mmap(nullptr, max_threads * stack_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stacks == MAP_FAILED)
        fault("there is no memory for the fibres");
    for (unsigned i = 0; i < max_threads; i++)
        start(&fibres[i], static_cast<char *>(stacks) + i * stack_bytes);
}

stop run_warp(unsigned warp) {
    const fibre *first = &fibres[warp * lanes];
    do {
        lanes_left = lanes;
        lane_step = shuffler() % lanes | 1;
        threadIdx.x = warp * lanes + shuffler() % lanes;
        switch_to(&fibres[threadIdx.x]);
        filling ^= 1;
        for (const fibre *lane = first; lane < first + lanes; lane++)
            if (lane->stopped != first->stopped ||
                (lane->stopped == stop::gather && lane->gathered_size != first->gathered_size))
                fault("the lanes of a warp diverge at a shuffle or a barrier");
    } while (first->stopped == stop::gather);
    return first->stopped;
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), shuffler);
    return order;
}

void run_block() {
    const unsigned warps = current->threads / lanes;
    memset(shared, 0xFF, current->shared_bytes);
    races::start_block();
    for (unsigned exited = 0; exited < warps; races::pass_barrier()) {
        for (const unsigned warp : shuffled(warps))
            exited += run_warp(warp) == stop::exited;
        if (exited && exited < warps)
            fault("some warps of a block skip a barrier");
    }
}

} // namespace

void fault(const char *what) {
    fprintf(stderr, "CUDA emulator: %s\n", what);
    abort();
}

void run_grid(const grid &launched) {
    if (!running)
        start_fibres();
    if (launched.threads % lanes)
        fault("a block ends in part of a warp");
    current = &launched;
    gridDim = launched.blocks;
    shared = operator new (launched.shared_bytes, std::align_val_t{16});
    for (const unsigned block : shuffled(gridDim.x * gridDim.y * gridDim.z)) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y,
                    block / gridDim.x / gridDim.y};
        run_block();
    }
    races::end_launch();
    operator delete (shared, std::align_val_t{16});
}

void *shared_memory() {
    return shared;
}

const void *gather_bytes(const void *value, size_t size) {
    unsigned char *values = gathered[filling];
    if (size > max_gathered)
        fault("a gathered value is too large");
    /* Most are words, and a sanitizer's memcpy costs more than the switch. */
    if (size == 4)
        __builtin_memcpy(values + threadIdx.x % lanes * 4, value, 4);
    else
        memcpy(values + threadIdx.x % lanes * size, value, size);
    running->gathered_size = size;
    pause(stop::gather);
    return values;
}

void await_predecessor() {
    running->awaited = true;
}

void check_awaited() {
    if (!running->awaited)
        fault("a chained kernel reads its input before it waits for its predecessor");
}

void start_copy(uint4 *to, const uint4 *from) {
    races::access(from, sizeof *from, races::reads);
    running->copies.emplace_back(to, *on_device(from));
    *to = {~0u, ~0u, ~0u, ~0u};
}

void finish_copies() {
    for (const auto &[to, value] : running->copies)
        *to = value;
    running->copies.clear();
}

} // namespace emulator

void __syncthreads() {
    emulator::pause(emulator::stop::barrier);
}
