// How one CPU thread moves a run of elements through memory.
#pragma once

#include <cstdint>
#include <cstring>

#include "job.h"

namespace layerwise {

// Eight lanes on every instruction set, and no fused multiply-add, so that all of them round alike.
struct Vector {
  static constexpr int kLanes = 8;
  using Real = float __attribute__((vector_size(32)));
  using Bits = std::uint32_t __attribute__((vector_size(32)));
  using Narrow = std::uint16_t __attribute__((vector_size(16)));

  static LW_INLINE Real real(Bits x) { return reinterpret_cast<Real>(x); }
  static LW_INLINE Bits bits(Real x) { return reinterpret_cast<Bits>(x); }
  static LW_INLINE Real sqrt(Real x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
  }
};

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

LW_INLINE void load(const char* address, Dtype dtype, Scalar::Bits& bits) {
  bits = byte_width(dtype) == 4 ? load_unaligned<std::uint32_t>(address)
                                : load_unaligned<std::uint16_t>(address);
}

LW_INLINE void load(const char* address, Dtype dtype, Vector::Bits& bits) {
  if (byte_width(dtype) == 4) {
    bits = load_unaligned<Vector::Bits>(address);
  } else {
    // Spelled out, as g++ 12 makes four instructions of __builtin_convertvector and one of this.
    const auto n = load_unaligned<Vector::Narrow>(address);
    bits = Vector::Bits{n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7]};
  }
}

LW_INLINE void store(char* address, Dtype dtype, Scalar::Bits bits) {
  if (byte_width(dtype) == 4) return store_unaligned(address, bits);
  store_unaligned(address, static_cast<std::uint16_t>(bits));
}

LW_INLINE void store(char* address, Dtype dtype, Vector::Bits bits) {
  if (byte_width(dtype) == 4) return store_unaligned(address, bits);
#if __has_builtin(__builtin_shufflevector)
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  const auto h = reinterpret_cast<Halves>(bits);
  store_unaligned(address, __builtin_shufflevector(h, h, 0, 2, 4, 6, 8, 10, 12, 14));
#else
  store_unaligned(address, __builtin_convertvector(bits, Vector::Narrow));
#endif
}

template <Family family, Stage stage>
struct RangeWalk {
  // A lane adds 32 squares in float32 before they move to double. That bounds a norm's error by 1e-6.
  static constexpr Index kBlockSize = 32 * Vector::kLanes;

  template <class L>
  static LW_INLINE void visit(const Job& job, Format format, Index index, Squares<L>& squares) {
    Element<L> element = {};
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = format.dtype[stream];
      if (!reads(family, stage, stream) || dtype == Dtype::kAbsent) continue;
      load(job.data[stream] + index * byte_width(dtype), dtype, element.stored[stream]);
    }
    transform<family, stage>(job.coefficients, format, element, squares);
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = format.dtype[stream];
      if (!writes(family, stage, stream) || dtype == Dtype::kAbsent) continue;
      store(job.data[stream] + index * byte_width(dtype), dtype, element.stored[stream]);
    }
  }

  static LW_INLINE Sums run_vectors(const Job& job, Format format, Index begin, Index end) {
    using Wide = double __attribute__((vector_size(8 * Vector::kLanes)));
    Wide weight = {}, gradient = {}, result = {};
    for (Index block = begin; block < end; block += kBlockSize) {
      const Index block_end = block + kBlockSize < end ? block + kBlockSize : end;
      Squares<Vector> squares = {};
      for (Index index = block; index < block_end; index += Vector::kLanes) {
        visit(job, format, index, squares);
      }
      weight += __builtin_convertvector(squares.weight, Wide);
      gradient += __builtin_convertvector(squares.gradient, Wide);
      result += __builtin_convertvector(squares.result, Wide);
    }
    Sums sums = {};
    for (int lane = 0; lane < Vector::kLanes; ++lane) {
      sums = sums + Sums{weight[lane], gradient[lane], result[lane]};
    }
    return sums;
  }

  static LW_INLINE Sums run(const Job& shared_job, Index begin, Index end) {
    const Job job = shared_job;  // a local copy cannot alias the stores, so it stays in registers
    const Index tail = end - (end - begin) % Vector::kLanes;
    Sums sums;
    if (is_usual(family, Dtype::kFloat32, job.format)) {
      sums = run_vectors(job, usual_format(family, Dtype::kFloat32), begin, tail);
    } else if (is_usual(family, Dtype::kBfloat16, job.format)) {
      sums = run_vectors(job, usual_format(family, Dtype::kBfloat16), begin, tail);
    } else {
      sums = run_vectors(job, job.format, begin, tail);
    }
    Squares<Scalar> squares = {};
    for (Index index = tail; index < end; ++index) visit(job, job.format, index, squares);
    return sums + Sums{squares.weight, squares.gradient, squares.result};
  }
};

using WalkFunction = Sums (*)(const Job& job, Index begin, Index end);

template <Family family>
Sums walk_portable(const Job& job, Index begin, Index end) {
  return walk_stage<RangeWalk, family>(job, begin, end);
}

#ifdef __x86_64__
template <Family family>
__attribute__((target("avx2"))) Sums walk_avx2(const Job& job, Index begin, Index end) {
  return walk_stage<RangeWalk, family>(job, begin, end);
}

inline bool has_avx2() { return __builtin_cpu_supports("avx2"); }
#else
inline bool has_avx2() { return false; }
#endif

template <Family family>
WalkFunction choose_walk([[maybe_unused]] bool portable) {
#ifdef __x86_64__
  if (has_avx2() && !portable) return walk_avx2<family>;
#endif
  return walk_portable<family>;
}

}  // namespace layerwise
