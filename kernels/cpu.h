// The CPU kernel's entry points.
#pragma once

#include <cfenv>

#include "abi.h"

namespace layerwise {

struct CpuLaunch {
  Step step;
  const Rule* rules;
  void* const* gradients;
  const int* by_size;  // tensor indices, those with the most chunks first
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

// Each thread has its own floating-point mode, and torch.set_flush_denormal sets only the caller's.
// Workers borrow it, or results would depend on which thread took which elements.
class BorrowedFloatMode {
 public:
  explicit BorrowedFloatMode(const std::fenv_t& mode) {
    std::fegetenv(&own_);
    std::fesetenv(&mode);
  }
  ~BorrowedFloatMode() { std::fesetenv(&own_); }

 private:
  std::fenv_t own_;
};

inline std::fenv_t float_mode() {
  std::fenv_t mode;
  std::fegetenv(&mode);
  return mode;
}

// Takes a job through the elements from `begin` to `end`, in one instruction set.
struct Job;
using Walk = Sums (*)(Family family, const Job& job, Index begin, Index end);
Sums walk_avx2(Family family, const Job& job, Index begin, Index end);
Sums walk_portable(Family family, const Job& job, Index begin, Index end);
Walk choose_walk(bool portable);

}  // namespace layerwise
