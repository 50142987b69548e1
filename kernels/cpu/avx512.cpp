// The CPU loops for compact moments on x86-64 processors with AVX-512. Those are bound by
// arithmetic. Float32 moments are bound by memory, and keep to the loops of AVX2.

#ifdef __x86_64__

// GCC 12 takes the placeholders in its own intrinsics for uninitialised values.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>
#include <math.h>

#include <cfenv>
#include <cstdint>
#include <cstring>

// Only what follows is compiled for AVX-512, and it is called only where the processor has it.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#include "cpu/walk.h"

namespace layerwise {
namespace {

struct Avx512 : Vectors<16> {
  static constexpr const char* kName = "AVX-512";
  static constexpr bool kOnlyCompact = true;

  static LW_INLINE Real sqrt(Real x) { return _mm512_sqrt_ps(x); }
  static LW_INLINE Real clamp(Real x, float limit) {
    // Given a NaN, each of these returns its second operand.
    return _mm512_min_ps(_mm512_set1_ps(limit), _mm512_max_ps(_mm512_set1_ps(-limit), x));
  }
  static LW_INLINE Real multiply_add(Real a, Real b, Real c) { return _mm512_fmadd_ps(a, b, c); }
  static LW_INLINE Real multiply_add(float a, Real b, Real c) {
    return multiply_add(_mm512_set1_ps(a), b, c);
  }
  static LW_INLINE unsigned largest_lane(Bits x) { return _mm512_reduce_max_epu32(__m512i(x)); }

  static LW_INLINE Bits load_bytes(const char* address) {
    return Bits(_mm512_cvtepu8_epi32(load_unaligned<__m128i>(address)));
  }
  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    const auto halves = load_unaligned<__m256i>(address);
    return Bits(is_signed ? _mm512_cvtepi16_epi32(halves) : _mm512_cvtepu16_epi32(halves));
  }
  static LW_INLINE void store_bytes(char* address, Bits bits) {
    store_unaligned(address, _mm512_cvtepi32_epi8(__m512i(bits)));
  }
  static LW_INLINE void store_halves(char* address, Bits bits) {
    store_unaligned(address, _mm512_cvtepi32_epi16(__m512i(bits)));
  }

  static constexpr bool kHasFloat16 = true;
  static LW_INLINE Real from_float16(Bits half) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(half)));
  }
  static LW_INLINE Bits to_float16(Real value) {
    return Bits(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
  }
};

}  // namespace

Loops avx512_loops(int rule) { return loops_of<Avx512>(rule, Rules{}); }

}  // namespace layerwise

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
