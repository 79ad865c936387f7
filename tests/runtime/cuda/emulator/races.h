/* Finds races between the blocks of one launch, whichever of them happens to run first. */
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator::races {

enum use : uint8_t { reads, writes, updates_atomically };

/* What the running thread does. Memory that is not the device's is ignored. */
void access(const void *address, size_t bytes, use how);
void fence();

void start_block();
void pass_barrier();
/* Ends the process if two of the launch's blocks raced. */
void end_launch();

} // namespace emulator::races
