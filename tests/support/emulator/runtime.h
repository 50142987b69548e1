// What the emulator offers to a kernel. `line` is where in the kernel's source the call stands.
#pragma once

namespace emulator {

using Kernel = void (*)(const void* argument);

unsigned thread_index();
unsigned block_index();
unsigned block_count();
void* shared_memory();
constexpr unsigned kSharedBytes = 2048;

void barrier(const char* file, int line);
void fence(const char* file, int line);
double shuffle_xor(double value, unsigned lane_mask);
unsigned atomic_add(unsigned* address, unsigned amount);
void atomic_max(unsigned* address, unsigned value);
unsigned atomic_load(const unsigned* address);
void trap();

}  // namespace emulator
