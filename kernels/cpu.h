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

struct CpuRowLaunch {
  RowLaunch rows;
  int threads;
  Family family;
  bool portable;
};

void step_on_cpu(const CpuLaunch& launch);
void step_rows_on_cpu(const CpuRowLaunch& launch);

// Takes a job through the elements from `begin` to `end`, in one instruction set.
struct Job;
using Walk = Sums (*)(Family family, const Job& job, Index begin, Index end);
Sums walk_avx2(Family family, const Job& job, Index begin, Index end);
Sums walk_portable(Family family, const Job& job, Index begin, Index end);
Walk choose_walk(bool portable);

}  // namespace layerwise
