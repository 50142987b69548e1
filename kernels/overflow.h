// Squares are added in float32, where that of a finite value above 1.8e19 overflows. The few walks
// that meet one take their sums again in double, an element at a time.
#pragma once

#include "job.h"

namespace layerwise {

struct WideSquares {
  Sums sums;

  LW_INLINE void add(Sum sum, double x) { sums.of[sum] += x * x; }
};

LW_INLINE bool has_overflowed(const Job& job, const Sums& sums) {
  bool any = false;
  LW_UNROLL
  for (int sum = 0; sum < kSumCount; ++sum) any |= isinf(sums.of[sum]);
  return any && !applies(job.stage);
}

// Goes through `run` elements in every `stride`. The sums that were finite keep their bits, so that
// one which only a monitor asked for cannot change a step.
template <class R>
LW_INLINE Sums without_overflow(const Job& job, Sums sums, Index begin, Index end, int run = 1,
                                int stride = 1) {
  WideSquares wide = {};
  LW_ROLLED
  for (Index index = begin; index < end; index += (index + 1) % run ? 1 : stride - run + 1) {
    Element<Scalar> element = {};
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = job.format.dtype[stream];
      if (!R::reads(Stage::kAdvancedNorms, stream) || dtype == Dtype::kAbsent) continue;
      element.stored[stream] = load_one(job.data[stream], dtype, index);
    }
    if (job.stage == Stage::kAdvance) {
      R::template transform<Stage::kAdvancedNorms>(job.coefficients, job.format, element, wide);
    } else {
      R::template transform<Stage::kNorms>(job.coefficients, job.format, element, wide);
    }
  }
  LW_UNROLL
  for (int sum = 0; sum < kSumCount; ++sum) {
    if (isinf(sums.of[sum])) sums.of[sum] = wide.sums.of[sum];
  }
  return sums;
}

}  // namespace layerwise
