// The lanes of the CPU loops. Each instruction set completes `Vectors` with what `OneLane` has.
#pragma once

#include <cstdint>
#include <cstring>

#include "storage.h"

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

struct OneLane : Scalar {
  static constexpr int kLanes = 1;

  static LW_INLINE unsigned largest_lane(Bits x) { return x; }
  static LW_INLINE Bits load_bytes(const char* address) {
    return load_unaligned<std::uint8_t>(address);
  }
  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    const auto half = load_unaligned<std::uint16_t>(address);
    return is_signed ? static_cast<std::int16_t>(half) : half;
  }
  static LW_INLINE void store_bytes(char* address, Bits bits) {
    store_unaligned(address, static_cast<std::uint8_t>(bits));
  }
  static LW_INLINE void store_halves(char* address, Bits bits) {
    store_unaligned(address, static_cast<std::uint16_t>(bits));
  }
};

// Apart from `Vectors`, as GCC ignores a size that depends on the template that it is used in.
template <class Value, int lanes>
struct VectorOf {
  typedef Value Type __attribute__((vector_size(sizeof(Value) * lanes)));
};

template <int lanes>
struct Vectors {
  static constexpr int kLanes = lanes;
  static constexpr bool kOnlyCompact = false;  // it has no loops for float32 moments

  using Real = typename VectorOf<float, lanes>::Type;
  using Bits = typename VectorOf<std::uint32_t, lanes>::Type;

  static LW_INLINE Real real(Bits x) { return reinterpret_cast<Real>(x); }
  static LW_INLINE Bits bits(Real x) { return reinterpret_cast<Bits>(x); }
  static LW_INLINE Bits splat(unsigned x) { return Bits{} + x; }
  static LW_INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

  static LW_INLINE Bits ramp(unsigned first, unsigned stride) {
    Bits steps;
    for (int lane = 0; lane < lanes; ++lane) steps[lane] = lane * stride;
    return steps + first;
  }
};

template <class L>
LW_INLINE typename L::Bits load_lanes(const char* address, Dtype dtype) {
  if (byte_width(dtype) == 4) return load_unaligned<typename L::Bits>(address);
  if (byte_width(dtype) == 1) return L::load_bytes(address);
  return L::load_halves(address, dtype == Dtype::kInt16);
}

template <class L>
LW_INLINE void store_lanes(char* address, Dtype dtype, typename L::Bits bits) {
  if (byte_width(dtype) == 4) return store_unaligned(address, bits);
  if (byte_width(dtype) == 1) return L::store_bytes(address, bits);
  L::store_halves(address, bits);
}

}  // namespace
}  // namespace layerwise
