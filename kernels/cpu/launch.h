// The CPU kernel's entry points.
#pragma once

#include <cfenv>

#include "abi.h"

namespace layerwise {

constexpr int kCacheLine = 64;

struct CpuLaunch {
  Step step;
  const Settings* settings;  // [group]
  const Address* gradients;  // [parameter]
  const int* by_size;        // layer indices, those with the most chunks first
  int chunk_size;
  int threads;
  int rule;         // its place in `Rules`
  int widest_bits;  // of the vectors to use, if the processor has them; 0 for the portable loops
};

struct CpuRowLaunch {
  RowLaunch rows;
  int threads;
  int rule;
  int widest_bits;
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
  if (threads == 1) return work();
  std::fenv_t mode;
  std::fegetenv(&mode);
#pragma omp parallel num_threads(threads)
  {
    const BorrowedFloatMode borrowed(mode);
    work();
  }
}

// The loops of one rule in one instruction set. Each takes a job from element `begin` to `end`.
struct Job;
struct Loops {
  Sums (*walk)(const Job& job, Index begin, Index end);
  Sums (*sample)(const Job& job, Index begin, Index end);  // the sums of kAdvance; writes nothing
  const char* name;
};

Loops avx512_loops(int rule);  // these walk only jobs that read compact moments
Loops avx2_loops(int rule);
Loops neon_loops(int rule);
Loops portable_loops(int rule);
Loops choose_loops(int rule, int widest_bits);

constexpr int kWidestForFloat32 = 256;

}  // namespace layerwise
