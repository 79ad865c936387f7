/* Two blocks race if they touch the same byte, one of them changes it, and not both do so
 * atomically, unless the first hands over to the second. As in PTX's memory model, that takes a
 * thread of the first that fences and then updates an atomic, and a thread of the second that
 * updates the same atomic and then fences. A barrier extends either half to the rest of its block.
 *
 * Kernels are compiled as if for ThreadSanitizer, whose hooks are defined here. */
#include "races.h"

#include <array>
#include <cstdio>
#include <map>
#include <sys/mman.h>
#include <unordered_map>
#include <vector>

#include "kernel.h"

namespace emulator::races {
namespace {

constexpr size_t line_bytes = 16;

struct moment {
    uint32_t block; /* in the order in which they ran */
    uint32_t barriers, step;
    uint16_t thread;

    /* Whether its block's own order puts it first. */
    bool precedes(const moment &other) const {
        return block == other.block &&
               (barriers < other.barriers || (thread == other.thread && step < other.step));
    }
};

struct touch {
    moment when;
    uint32_t line;
    uint16_t bytes; /* a bit for each */
    use how;
};

/* Few lines are both changed and shared, and only those need a closer look. */
struct line_summary {
    uint32_t block : 30, changed : 1, shared : 1;
};

struct hand_over {
    moment released, acquired;
};

struct block_record {
    dim3 index;
    std::vector<hand_over> received;
};

struct fencing {
    std::vector<moment> own, observed; /* its last fence, and those that its atomics saw since */
};

auto *const summaries = static_cast<line_summary *>(
    mmap(nullptr, address_space / line_bytes * sizeof(line_summary), PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
std::vector<touch> touches;
std::vector<block_record> blocks;
std::map<unsigned, fencing> threads;
std::map<const void *, std::vector<moment>> released_through;
uint32_t barriers, steps;

moment now() {
    return {uint32_t(blocks.size()), barriers, steps++, uint16_t(threadIdx.x)};
}

__attribute__((noinline)) void note(const void *address, size_t bytes, use how) {
    size_t offset = static_cast<const char *>(address) - device_memory;
    const moment when = now();
    for (const size_t end = offset + bytes; offset < end; offset += bytes) {
        const auto line = uint32_t(offset / line_bytes);
        bytes = std::min(end - offset, line_bytes - offset % line_bytes);
        touches.push_back({when, line, uint16_t(((1 << bytes) - 1) << offset % line_bytes), how});
        line_summary &summary = summaries[line];
        summary = {when.block, summary.changed || how != reads,
                   summary.shared || (summary.block && summary.block != when.block)};
    }
}

void pass_through(const void *atomic) {
    fencing &thread = threads[threadIdx.x];
    std::vector<moment> &released = released_through[atomic];
    thread.observed.insert(thread.observed.end(), released.begin(), released.end());
    released.insert(released.end(), thread.own.begin(), thread.own.end());
}

void check_pair(const touch &first, const touch &second) {
    if (first.when.block == second.when.block || !(first.bytes & second.bytes))
        return;
    const block_record &earlier = blocks[first.when.block - 1],
                       &later = blocks[second.when.block - 1];
    for (const hand_over &each : later.received)
        if (first.when.precedes(each.released) && each.acquired.precedes(second.when))
            return;
    static const char *const verbs[] = {"reads", "writes", "updates"};
    char message[200];
    snprintf(message, sizeof message,
             "a block %s what another %s, with no fence between them: thread %u of (%u, %u, %u) "
             "and thread %u of (%u, %u, %u)",
             verbs[second.how], verbs[first.how], second.when.thread, later.index.x, later.index.y,
             later.index.z, first.when.thread, earlier.index.x, earlier.index.y, earlier.index.z);
    fault(message);
}

} // namespace

void access(const void *address, size_t bytes, use how) {
    if (!is_device_pointer(address))
        return;
    note(address, bytes, how);
    if (how == updates_atomically)
        pass_through(address);
}

void fence() {
    fencing &thread = threads[threadIdx.x];
    const moment when = now();
    for (const moment &released : thread.observed)
        blocks.back().received.push_back({released, when});
    thread = {{when}, {}};
}

void start_block() {
    blocks.push_back({blockIdx, {}});
    threads.clear();
    barriers = steps = 0;
}

void pass_barrier() {
    barriers++;
}

void end_launch() {
    std::unordered_map<uint32_t, std::array<std::vector<const touch *>, 3>> by_line_and_use;
    for (const touch &second : touches) {
        if (!summaries[second.line].changed || !summaries[second.line].shared)
            continue;
        auto &earlier = by_line_and_use[second.line];
        for (const use how : {reads, writes, updates_atomically})
            if (how != second.how || how == writes)
                for (const touch *first : earlier[how])
                    check_pair(*first, second);
        earlier[second.how].push_back(&second);
    }
    for (const touch &each : touches)
        summaries[each.line] = {};
    touches.clear();
    blocks.clear();
    released_through.clear();
}

#define HOOK(name, how, bytes, ...)              \
    extern "C" void __tsan_##name(__VA_ARGS__) { \
        if (is_device_pointer(address))          \
            note(address, bytes, how);           \
    }
#define HOOKS(prefix, suffix, ...)                 \
    HOOK(prefix##read##suffix, reads, __VA_ARGS__) \
    HOOK(prefix##write##suffix, writes, __VA_ARGS__)
#define SIZED_HOOKS(bytes)               \
    HOOKS(, bytes, bytes, void *address) \
    HOOKS(unaligned_, bytes, bytes, void *address)

SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)
HOOKS(, _range, bytes, void *address, size_t bytes)

extern "C" void __tsan_init() {}

} // namespace emulator::races
