// The number types that the rules are written over. A `Lanes` type names a float (`Real`) and an
// unsigned integer (`Bits`) with the same number of lanes, and the few operations on them that have
// no operator. This file has the scalar one; the CPU kernel adds vectors.
#pragma once

#ifdef __CUDACC__
#define LW_INLINE __device__ __forceinline__
#define LW_UNROLL _Pragma("unroll")
#define LW_ROLLED _Pragma("unroll 1")
#define LW_SHARED(Type, name) __shared__ Type name  // the emulator has its own
#else
#include <math.h>
// Not only for speed: GCC drops a call to a function that does nothing but prefetch.
#define LW_INLINE inline __attribute__((always_inline))
#define LW_UNROLL _Pragma("GCC unroll 8")
#define LW_ROLLED _Pragma("GCC unroll 1")
#endif

namespace layerwise {

constexpr float kLargestFloat = 0x1.fffffep127f;

struct Scalar {
  using Real = float;
  using Bits = unsigned;

  static LW_INLINE Real sqrt(Real x) { return sqrtf(x); }
  // To within `limit` of zero. Unlike fmin and fmax, this keeps a NaN.
  static LW_INLINE Real clamp(Real x, float limit) {
    return x < -limit ? -limit : (x > limit ? limit : x);
  }
  static LW_INLINE Bits splat(unsigned x) { return x; }
  static LW_INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }
  // `first` in the first lane, and `stride` more in each further one.
  static LW_INLINE Bits ramp(unsigned first, unsigned /* stride */) { return first; }
  // Spelled out, because a compiler left to itself fuses differently in different loops.
  static LW_INLINE Real multiply_add(Real a, Real b, Real c) { return fmaf(a, b, c); }
#ifdef __CUDACC__
  static LW_INLINE Real real(Bits x) { return __uint_as_float(x); }
  static LW_INLINE Bits bits(Real x) { return __float_as_uint(x); }

  static constexpr bool kHasFloat16 = true;
  static LW_INLINE Real from_float16(Bits half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(half)));
    return value;
  }
  static LW_INLINE Bits to_float16(Real value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
  }
#else
  static constexpr bool kHasFloat16 = false;
  static LW_INLINE Real real(Bits x) { return same_bits<Real>(x); }
  static LW_INLINE Bits bits(Real x) { return same_bits<Bits>(x); }

  template <class To, class From>
  static LW_INLINE To same_bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
  }
#endif
};

}  // namespace layerwise
