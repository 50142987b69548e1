// The CPU kernel's entry points.
#pragma once

#include "abi.h"

namespace layerwise {

struct CpuLaunch {
  Step step;
  const Rule* rules;
  void* const* gradients;
  const int* by_size;  // tensor indices, largest first
  int chunk_size;
  int threads;
  Family family;
  bool portable;  // do not use AVX2, even if the processor has it
};

void step_on_cpu(const CpuLaunch& launch);

const char* cpu_instruction_set();

}  // namespace layerwise
