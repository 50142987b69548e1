// Spreads a step over torch's OpenMP threads.
//
// A thread takes a whole tensor through all its passes, so the later ones find it in cache and
// nobody waits. Only tensors too large to balance that way are shared. Either way a tensor is
// summed in the same chunks and the same order, so results do not depend on the number of threads.

#include "cpu.h"

#include <algorithm>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "job.h"

namespace layerwise {
namespace {

// Below this, waking a thread takes longer than the work that it would do.
constexpr Index kElementsPerThread = 16384;
constexpr int kSmallTensorsPerTurn = 8;

class CpuStep {
 public:
  explicit CpuStep(const CpuLaunch& launch)
      : launch_(launch), step_(launch.step), walk_(choose_walk(launch.portable)) {
    Index elements = 0;
    for (int tensor = 0; tensor < step_.tensor_count; ++tensor) elements += size(tensor);
    threads_ = elements < 2 * kElementsPerThread ? 1 : launch.threads;
    const Index fair_share = std::max<Index>(elements / (2 * threads_), launch.chunk_size);
    while (threads_ > 1 && shared_count_ < step_.tensor_count &&
           size(launch.by_size[shared_count_]) > fair_share) {
      ++shared_count_;
    }
    first_small_ = shared_count_;
    while (first_small_ < step_.tensor_count && chunk_count(launch.by_size[first_small_]) > 1) {
      ++first_small_;
    }
  }

  void run() {
    Pass first = kSurvey;
    if (step_.guarded) {
      if (runs(step_, kSurvey)) survey_all();
      first = kMeasure;
    }
    if (is_skipped(step_) || step_.passes >> first == 0) return;
    run_passes(first, kApply);
    if (!runs(step_, kApply)) return;
    for (int tensor = 0; tensor < step_.tensor_count; ++tensor) {
      count_step(step_.tensors[tensor]);
    }
  }

 private:
  Index size(int tensor) const { return step_.tensors[tensor].size; }
  int chunk_count(int tensor) const { return step_.tensors[tensor].chunk_count; }
  const Rule& rule(int tensor) const { return launch_.rules[step_.tensors[tensor].group]; }

  bool takes_part(int tensor, Pass pass) const {
    if (!runs(step_, pass)) return false;
    if (pass == kApply || (pass == kSurvey && step_.guarded)) return true;
    return rule(tensor).measure != Measure::kNone && ratio_pass(rule(tensor)) == pass;
  }

  void survey_all() {
    run_passes(kSurvey, kSurvey);
    double total = 0;
    for (int tensor = 0; tensor < step_.tensor_count; ++tensor) {
      total += sums_of(step_, kSurvey, tensor).gradient;
    }
    *step_.gradient_total = total;
  }

  void run_passes(Pass first, Pass last) {
    const std::fenv_t mode = float_mode();
#pragma omp parallel num_threads(threads_)
    {
      const BorrowedFloatMode borrowed(mode);
      for (int pass = first; pass <= last; ++pass) share_large_tensors(Pass(pass));
#pragma omp for schedule(dynamic) nowait
      for (int rank = shared_count_; rank < first_small_; ++rank) run_alone(rank, first, last);
#pragma omp for schedule(dynamic, kSmallTensorsPerTurn) nowait
      for (int rank = first_small_; rank < step_.tensor_count; ++rank) run_alone(rank, first, last);
    }
  }

  // Called by every thread. One barrier serves all the tensors, not one for each.
  void share_large_tensors(Pass pass) {
    bool any = false;
    for (int rank = 0; rank < shared_count_; ++rank) {
      const int tensor = launch_.by_size[rank];
      if (!takes_part(tensor, pass)) continue;
      any = true;
      const Job job = job_for(tensor, pass);
#pragma omp for schedule(dynamic) nowait
      for (int turn = 0; turn < chunk_count(tensor); ++turn) run_chunk(tensor, pass, job, turn);
    }
    if (!any || !keeps_sums(step_, pass)) return;
#pragma omp barrier
#pragma omp for
    for (int rank = 0; rank < shared_count_; ++rank) {
      if (takes_part(launch_.by_size[rank], pass)) add_chunks(launch_.by_size[rank], pass);
    }
  }

  void run_alone(int rank, Pass first, Pass last) {
    const int tensor = launch_.by_size[rank];
    if (rank + 1 < step_.tensor_count) prefetch_start(launch_.by_size[rank + 1]);
    for (Pass pass : {kSurvey, kMeasure, kApply}) {
      if (pass < first || pass > last || !takes_part(tensor, pass)) continue;
      const Job job = job_for(tensor, pass);
      for (int turn = 0; turn < chunk_count(tensor); ++turn) run_chunk(tensor, pass, job, turn);
      if (keeps_sums(step_, pass)) add_chunks(tensor, pass);
    }
  }

  // The loops prefetch ahead of themselves, which leaves out the start of each tensor.
  void prefetch_start(int index) const {
    const Tensor& tensor = step_.tensors[index];
    __builtin_prefetch(tensor.step);
    for (int stream = 0; stream < kStreamCount; ++stream) {
      if (tensor.format.dtype[stream] == Dtype::kAbsent) continue;
      const void* start = stream == kGradient ? launch_.gradients[index] : tensor.data[stream];
      for (int line = 0; line < 4; ++line)
        __builtin_prefetch(static_cast<const char*>(start) + 64 * line);
    }
  }

  Job job_for(int tensor, Pass pass) const {
    return make_job(launch_.family, step_, step_.tensors[tensor], launch_.gradients[tensor],
                    rule(tensor), pass, sums_of(step_, ratio_pass(rule(tensor)), tensor));
  }

  void run_chunk(int tensor, Pass pass, const Job& job, int turn) {
    // The update starts from the end, where the pass before it has just left off.
    const int chunk = pass == kApply ? chunk_count(tensor) - 1 - turn : turn;
    if (pass == kApply && chunk == 0) step_.ratios[tensor] = job.ratio;
    if (is_idle(launch_.family, step_, pass, job)) return;
    const Index begin = Index{chunk} * launch_.chunk_size;
    const Index end = std::min(begin + launch_.chunk_size, size(tensor));
    step_.partials[step_.tensors[tensor].first_chunk + chunk] =
        walk_(launch_.family, job, begin, end);
  }

  void add_chunks(int tensor, Pass pass) {
    const Sums* partials = step_.partials + step_.tensors[tensor].first_chunk;
    Sums sums = {};
    for (int chunk = 0; chunk < chunk_count(tensor); ++chunk) sums = sums + partials[chunk];
    sums_of(step_, pass, tensor) = sums;
  }

  const CpuLaunch& launch_;
  const Step& step_;
  const Walk walk_;
  int threads_;
  int shared_count_ = 0;  // this many of the largest tensors are split among the threads
  int first_small_;       // from this rank on, a tensor is one chunk
};

}  // namespace

void step_on_cpu(const CpuLaunch& launch) { CpuStep(launch).run(); }

Walk choose_walk([[maybe_unused]] bool portable) {
#ifdef __x86_64__
  static const bool has_avx2 = [] {
    unsigned a, b, c, d;  // older compilers have no name for F16C in __builtin_cpu_supports
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  if (has_avx2 && !portable) return walk_avx2;
#endif
  return walk_portable;
}

}  // namespace layerwise
