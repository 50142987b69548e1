// The CPU loops for x86-64 processors with AVX2, FMA and F16C.

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>

#include <cfenv>
#include <cstdint>
#include <cstring>

// Only what follows is compiled for AVX2, and it is called only where the processor has it.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/walk.h"

namespace layerwise {
namespace {

struct Avx2 : Vectors<8> {
  static constexpr const char* kName = "AVX2";

  static LW_INLINE Real sqrt(Real x) { return _mm256_sqrt_ps(x); }
  static LW_INLINE Real clamp(Real x, float limit) {
    // Given a NaN, each of these returns its second operand.
    return _mm256_min_ps(_mm256_set1_ps(limit), _mm256_max_ps(_mm256_set1_ps(-limit), x));
  }
  static LW_INLINE Real multiply_add(Real a, Real b, Real c) { return _mm256_fmadd_ps(a, b, c); }
  static LW_INLINE Real multiply_add(float a, Real b, Real c) {
    return multiply_add(_mm256_set1_ps(a), b, c);
  }

  static LW_INLINE unsigned largest_lane(Bits x) {
    __m128i four =
        _mm_max_epu32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    four = _mm_max_epu32(four, _mm_shuffle_epi32(four, 0b01001110));
    return _mm_cvtsi128_si32(_mm_max_epu32(four, _mm_shuffle_epi32(four, 0b10110001)));
  }

  static LW_INLINE Bits load_bytes(const char* address) {
    return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_unaligned<std::int64_t>(address))));
  }

  static LW_INLINE void store_bytes(char* address, Bits bits) {
    const __m256i packed = _mm256_shuffle_epi8(__m256i(bits), _mm256_set1_epi32(0x0c080400));
    const __m128i joined =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1));
    store_unaligned(address, _mm_cvtsi128_si64(joined));
  }

  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    const auto halves = load_unaligned<__m128i>(address);
    return Bits(is_signed ? _mm256_cvtepi16_epi32(halves) : _mm256_cvtepu16_epi32(halves));
  }

  // A shuffle cannot cross the middle of a register, so each side is packed before they are joined.
  static LW_INLINE __m128i narrow(Bits bits) {
    const __m256i low_halves = _mm256_set1_epi64x(0x0d0c090805040100);
    const __m256i packed = _mm256_shuffle_epi8(__m256i(bits), low_halves);
    return _mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000));
  }

  static LW_INLINE void store_halves(char* address, Bits bits) {
    store_unaligned(address, narrow(bits));
  }

  static constexpr bool kHasFloat16 = true;
  static LW_INLINE Real from_float16(Bits half) { return _mm256_cvtph_ps(narrow(half)); }
  static LW_INLINE Bits to_float16(Real value) {
    return Bits(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
  }
};

}  // namespace

Loops avx2_loops(int rule) { return loops_of<Avx2>(rule, Rules{}); }

}  // namespace layerwise

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
