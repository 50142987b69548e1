// The CPU loops for any processor, in whatever vector instructions the compiler has by default.

#include "cpu/walk.h"

namespace layerwise {
namespace {

struct Portable : EightLanes {
  static constexpr bool kHasFloat16 = false;
  using Halves = std::int16_t __attribute__((vector_size(2 * kLanes)));

  static LW_INLINE Real sqrt(Real x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
  }

  static LW_INLINE Real clamp(Real x, float limit) {
    return x < -limit ? -limit : (x > limit ? limit : x);
  }

  template <class Factor>
  static LW_INLINE Real multiply_add(Factor a, Real b, Real c) {
    return a * b + c;
  }

  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    const Bits extended = __builtin_convertvector(load_unaligned<Halves>(address), Bits);
    return is_signed ? extended : extended & 0xffffu;
  }

  static LW_INLINE void store_halves(char* address, Bits bits) {
    store_unaligned(address, __builtin_convertvector(bits, Halves));
  }
};

}  // namespace

Walk portable_walk(int rule) { return walk_of<Portable>(rule, Rules{}); }

}  // namespace layerwise
