// Lets a C++ compiler read the CUDA kernel, by giving CUDA's words their emulated meaning.
#pragma once

#include <math.h>

#include "runtime.h"

namespace emulator {

struct Dimension {
  unsigned x;
};

template <class Argument>
void call_with(void (*kernel)(Argument), const void* argument) {
  kernel(*static_cast<const Argument*>(argument));
}

}  // namespace emulator

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(condition)
#define __nanosleep(nanoseconds)
#define threadIdx (emulator::Dimension{emulator::thread_index()})
#define blockIdx (emulator::Dimension{emulator::block_index()})
#define gridDim (emulator::Dimension{emulator::block_count()})
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)
#define __threadfence() emulator::fence(__FILE__, __LINE__)
#define __shfl_xor_sync(mask, value, lane_mask) emulator::shuffle_xor(value, lane_mask)
#define __trap() emulator::trap()
#define atomicAdd emulator::atomic_add
#define atomicMax emulator::atomic_max
#define poll emulator::atomic_load
#define LW_SHARED(Type, name)                            \
  static_assert(sizeof(Type) <= emulator::kSharedBytes); \
  Type& name = *static_cast<Type*>(emulator::shared_memory())

#define EXPORT_KERNEL(name)                               \
  extern "C" void emulated_##name(const void* argument) { \
    emulator::call_with(layerwise::name, argument);       \
  }
