// The CPU loops for any processor, in whatever vector instructions the compiler has by default.

#include "cpu/walk.h"

namespace layerwise {
namespace {

struct Portable : Vectors<8> {
  static constexpr const char* kName = "portable";
  static constexpr bool kHasFloat16 = false;
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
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

  static LW_INLINE unsigned largest_lane(Bits x) {
    unsigned largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = Scalar::larger(largest, x[lane]);
    return largest;
  }

  static LW_INLINE Bits load_bytes(const char* address) {
    return __builtin_convertvector(load_unaligned<Bytes>(address), Bits);
  }

  static LW_INLINE void store_bytes(char* address, Bits bits) {
    store_unaligned(address, __builtin_convertvector(bits, Bytes));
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

Loops portable_loops(int rule) { return loops_of<Portable>(rule, Rules{}); }

}  // namespace layerwise
