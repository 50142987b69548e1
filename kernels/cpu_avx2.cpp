// The CPU loops for x86-64 processors with AVX2 and FMA.

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>

#include <cstdint>
#include <cstring>

// Only what follows is compiled for AVX2, and cpu.cpp calls it only where the processor has it.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#include "cpu_chunk.h"

namespace layerwise {
namespace {

struct Avx2 : EightLanes {
  static LW_INLINE Real sqrt(Real x) { return _mm256_sqrt_ps(x); }
  static LW_INLINE Real multiply_add(Real a, Real b, Real c) { return _mm256_fmadd_ps(a, b, c); }
  static LW_INLINE Real multiply_add(float a, Real b, Real c) {
    return multiply_add(_mm256_set1_ps(a), b, c);
  }

  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    const auto halves = load_unaligned<__m128i>(address);
    return Bits(is_signed ? _mm256_cvtepi16_epi32(halves) : _mm256_cvtepu16_epi32(halves));
  }

  // A shuffle cannot cross the middle of a register, so each side is packed and then they are
  // joined.
  static LW_INLINE void store_halves(char* address, Bits bits) {
    const __m256i low_halves = _mm256_set1_epi64x(0x0d0c090805040100);
    const __m256i packed = _mm256_shuffle_epi8(__m256i(bits), low_halves);
    store_unaligned(address, _mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000)));
  }
};

}  // namespace

Sums walk_avx2(Family family, const Job& job, Index begin, Index end) {
  return walk<Avx2>(family, job, begin, end);
}

}  // namespace layerwise

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
