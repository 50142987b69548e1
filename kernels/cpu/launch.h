// The CPU kernel's entry points.
#pragma once

#include <cfenv>

#include "abi.h"

namespace layerwise {

struct CpuLaunch {
  Step step;
  const Settings* settings;  // [group]
  const Address* gradients;  // [parameter]
  const int* by_size;        // layer indices, those with the most chunks first
  int chunk_size;
  int threads;
  int rule;       // its place in `Rules`
  bool portable;  // do not use AVX2, even if the processor has it
};

struct CpuRowLaunch {
  RowLaunch rows;
  int threads;
  int rule;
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

// Calls `work` on each of torch's OpenMP threads.
template <class Work>
void on_threads(int threads, Work work) {
  std::fenv_t mode;
  std::fegetenv(&mode);
#pragma omp parallel num_threads(threads)
  {
    const BorrowedFloatMode borrowed(mode);
    work();
  }
}

// Takes a job through the elements from `begin` to `end`, for one rule and one instruction set.
struct Job;
using Walk = Sums (*)(const Job& job, Index begin, Index end);
Walk avx2_walk(int rule);
Walk portable_walk(int rule);
Walk choose_walk(int rule, bool portable);

}  // namespace layerwise
