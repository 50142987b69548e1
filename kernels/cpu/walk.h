// How one CPU thread moves a run of elements through memory. Compiled once for each instruction
// set, so everything here is either always inlined or private to the file that includes it.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/launch.h"
#include "overflow.h"

namespace layerwise {
namespace {

template <class Value>
LW_INLINE Value load_unaligned(const char* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
LW_INLINE void store_unaligned(char* address, Value value) {
  std::memcpy(address, &value, sizeof value);
}

constexpr int kLanes = 8;

// An instruction set completes this with what `OneLane` has.
struct EightLanes {
  using Real = float __attribute__((vector_size(4 * kLanes)));
  using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

  static LW_INLINE Real real(Bits x) { return reinterpret_cast<Real>(x); }
  static LW_INLINE Bits bits(Real x) { return reinterpret_cast<Bits>(x); }
};

struct OneLane : Scalar {
  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    const auto half = load_unaligned<std::uint16_t>(address);
    return is_signed ? static_cast<std::int16_t>(half) : half;
  }

  static LW_INLINE void store_halves(char* address, Bits bits) {
    store_unaligned(address, static_cast<std::uint16_t>(bits));
  }
};

template <class R, Stage stage>
struct RangeWalk {
  // A lane adds 32 squares in float32 before they move to double, so a norm is within 1e-6.
  static constexpr Index kBlockSize = 32 * kLanes;
  // In elements. The hardware's own prefetcher starts over at every page.
  static constexpr Index kPrefetchDistance = 256;

  template <class L>
  static LW_INLINE void visit(const Job& job, Format format, Index index, Squares<L>& squares) {
    Element<L> element = {};
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = format.dtype[stream];
      if (!R::reads(stage, stream) || dtype == Dtype::kAbsent) continue;
      const char* address = job.data[stream] + index * byte_width(dtype);
      __builtin_prefetch(address + kPrefetchDistance * byte_width(dtype));
      element.stored[stream] = byte_width(dtype) == 4
                                   ? load_unaligned<typename L::Bits>(address)
                                   : L::load_halves(address, dtype == Dtype::kInt16);
    }
    R::template transform<stage>(job.coefficients, format, element, squares);
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = format.dtype[stream];
      if (!R::writes(stage, stream) || dtype == Dtype::kAbsent) continue;
      char* address = job.data[stream] + index * byte_width(dtype);
      if (byte_width(dtype) == 4) {
        store_unaligned(address, element.stored[stream]);
      } else {
        L::store_halves(address, element.stored[stream]);
      }
    }
  }

  // The compiler drops the arithmetic of sums that are not picked up here.
  template <class L, bool keeps_sums>
  static LW_INLINE Sums run_vectors(const Job& job, Format format, Index begin, Index end) {
    using Doubles = double __attribute__((vector_size(8 * kLanes)));
    Doubles totals[kSumCount] = {};
    for (Index block = begin; block < end; block += kBlockSize) {
      const Index block_end = block + kBlockSize < end ? block + kBlockSize : end;
      Squares<L> squares = {};
      for (Index index = block; index < block_end; index += kLanes) {
        visit(job, format, index, squares);
      }
      if (!keeps_sums) continue;
      LW_UNROLL
      for (int sum = 0; sum < kSumCount; ++sum) {
        totals[sum] += __builtin_convertvector(squares.of[sum], Doubles);
      }
    }
    Sums sums = {};
    if (!keeps_sums) return sums;
    LW_UNROLL
    for (int sum = 0; sum < kSumCount; ++sum) {
      for (int lane = 0; lane < kLanes; ++lane) sums.of[sum] += totals[sum][lane];
    }
    return sums;
  }

  template <class L, Dtype dtype>
  static LW_INLINE Sums run_usual(const Job& job, Index begin, Index end) {
    constexpr Format kFormat = R::usual_format(dtype);
    if (applies(stage) && !job.keeps_sums) return run_vectors<L, false>(job, kFormat, begin, end);
    return run_vectors<L, true>(job, kFormat, begin, end);
  }

  template <class L>
  static LW_INLINE Sums run_any_format(const Job& job, Index begin, Index end) {
    if (is_usual<R>(Dtype::kFloat32, job.format)) {
      return run_usual<L, Dtype::kFloat32>(job, begin, end);
    }
    if (is_usual<R>(Dtype::kBfloat16, job.format)) {
      return run_usual<L, Dtype::kBfloat16>(job, begin, end);
    }
    if (L::kHasFloat16 && is_usual<R>(Dtype::kFloat16, job.format)) {
      return run_usual<L, Dtype::kFloat16>(job, begin, end);
    }
    return run_vectors<L, true>(job, job.format, begin, end);
  }

  template <class L>
  static __attribute__((noinline)) Sums run(const Job& shared_job, Index begin, Index end, L) {
    const Job job = shared_job;  // a local copy cannot alias the stores, so it stays in registers
    const Index tail = end - (end - begin) % kLanes;
    const Sums sums = run_any_format<L>(job, begin, tail);
    Squares<OneLane> squares = {};
    for (Index index = tail; index < end; ++index) visit(job, job.format, index, squares);
    return sums + widened(squares);
  }
};

template <class L, class R>
Sums walk(const Job& job, Index begin, Index end) {
  const Sums sums = walk_stage<RangeWalk, R>(job, begin, end, L{});
  return has_overflowed(job, sums) ? without_overflow<R>(job, sums, begin, end) : sums;
}

template <class L, class... R>
Walk walk_of(int rule, RuleList<R...>) {
  constexpr Walk kWalks[] = {walk<L, R>...};
  return kWalks[rule];
}

}  // namespace
}  // namespace layerwise
