// How one CUDA thread loads and stores four neighbouring elements.
#pragma once

#include "rules/rule.h"

namespace layerwise {

constexpr int kPackSize = 4;  // elements in one access: 128 bits of float32

// Four stored values, exactly as they lie in memory. Unpacking is left until they are used,
// because touching a loaded value stalls the thread and keeps its next load from being issued.
struct alignas(16) Pack {
  unsigned word[4];
};

struct alignas(8) HalfPack {
  unsigned word[2];
};

LW_INLINE unsigned lane_of(const Pack& pack, Dtype dtype, int lane) {
  if (byte_width(dtype) == 4) return pack.word[lane];
  if (byte_width(dtype) == 1) return pack.word[0] >> lane * 8 & 0xffu;
  const unsigned short half = pack.word[lane / 2] >> lane % 2 * 16;
  return dtype == Dtype::kInt16 ? static_cast<short>(half) : half;
}

// For a pack that starts out zero.
LW_INLINE void set_lane(Pack& pack, Dtype dtype, int lane, unsigned value) {
  if (byte_width(dtype) == 4) {
    pack.word[lane] = value;
  } else if (byte_width(dtype) == 1) {
    pack.word[0] |= (value & 0xffu) << lane * 8;
  } else {
    pack.word[lane / 2] |= (value & 0xffffu) << lane % 2 * 16;
  }
}

LW_INLINE void unpack(const Pack& pack, Dtype dtype, int stream, Element<Scalar>* elements) {
  LW_UNROLL
  for (int lane = 0; lane < kPackSize; ++lane) {
    elements[lane].stored[stream] = lane_of(pack, dtype, lane);
  }
}

LW_INLINE Pack repack(const Element<Scalar>* elements, Dtype dtype, int stream) {
  Pack pack = {};
  LW_UNROLL
  for (int lane = 0; lane < kPackSize; ++lane) {
    set_lane(pack, dtype, lane, elements[lane].stored[stream]);
  }
  return pack;
}

// Pointers read from a table are generic, and a generic access costs an address-space check.
LW_INLINE char* element_address(char* base, Dtype dtype, Index index) {
  char* address = base + index * byte_width(dtype);
  __builtin_assume(__isGlobal(address));
  return address;
}

LW_INLINE bool is_pack_aligned(const char* address, Dtype dtype) {
  return (reinterpret_cast<unsigned long long>(address) & (kPackSize * byte_width(dtype) - 1)) == 0;
}

// `regular` promises a whole, aligned pack. Otherwise the first `count` elements exist.
template <bool regular>
LW_INLINE bool is_one_access(const char* address, Dtype dtype, int count) {
  return regular || (count >= kPackSize && is_pack_aligned(address, dtype));
}

template <bool regular>
LW_INLINE Pack load_pack(const char* address, Dtype dtype, int count) {
  const bool wide = byte_width(dtype) == 4;
  if (is_one_access<regular>(address, dtype, count)) {
    if (wide) return *reinterpret_cast<const Pack*>(address);
    if (byte_width(dtype) == 1) return {{*reinterpret_cast<const unsigned*>(address)}};
    const HalfPack half = *reinterpret_cast<const HalfPack*>(address);
    return {{half.word[0], half.word[1]}};
  }
  Pack pack = {};
  LW_UNROLL
  for (int lane = 0; lane < kPackSize; ++lane) {
    if (lane >= count) break;
    set_lane(pack, dtype, lane, load_one(address, dtype, lane));
  }
  return pack;
}

template <bool regular>
LW_INLINE void store_pack(char* address, Dtype dtype, int count, const Pack& pack) {
  const bool wide = byte_width(dtype) == 4;
  if (is_one_access<regular>(address, dtype, count)) {
    if (wide) {
      *reinterpret_cast<Pack*>(address) = pack;
    } else if (byte_width(dtype) == 1) {
      *reinterpret_cast<unsigned*>(address) = pack.word[0];
    } else {
      *reinterpret_cast<HalfPack*>(address) = {{pack.word[0], pack.word[1]}};
    }
    return;
  }
  LW_UNROLL
  for (int lane = 0; lane < kPackSize; ++lane) {
    if (lane >= count) break;
    if (wide) {
      reinterpret_cast<unsigned*>(address)[lane] = lane_of(pack, dtype, lane);
    } else if (byte_width(dtype) == 1) {
      address[lane] = lane_of(pack, dtype, lane);
    } else {
      reinterpret_cast<unsigned short*>(address)[lane] = lane_of(pack, dtype, lane);
    }
  }
}

}  // namespace layerwise
