// How one CUDA block moves one chunk through memory. THREADS and CHUNK come from the host.
#pragma once

#include "overflow.h"

namespace layerwise {

constexpr int kPackSize = 4;                    // elements in one access: 128 bits of float32
constexpr int kTileSize = THREADS * kPackSize;  // elements in one access by the whole block
constexpr int kMostTilesInFlight = 4;
static_assert(CHUNK % (kTileSize * kMostTilesInFlight) == 0, "a chunk must hold whole rounds");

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
  const unsigned short half = pack.word[lane / 2] >> lane % 2 * 16;
  return dtype == Dtype::kInt16 ? static_cast<short>(half) : half;
}

// For a pack that starts out zero.
LW_INLINE void set_lane(Pack& pack, Dtype dtype, int lane, unsigned value) {
  if (byte_width(dtype) == 4) {
    pack.word[lane] = value;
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
    const HalfPack half = *reinterpret_cast<const HalfPack*>(address);
    return {{half.word[0], half.word[1]}};
  }
  Pack pack = {};
  LW_UNROLL
  for (int lane = 0; lane < kPackSize; ++lane) {
    if (lane >= count) break;
    set_lane(pack, dtype, lane,
             wide ? reinterpret_cast<const unsigned*>(address)[lane]
                  : reinterpret_cast<const unsigned short*>(address)[lane]);
  }
  return pack;
}

template <bool regular>
LW_INLINE void store_pack(char* address, Dtype dtype, int count, const Pack& pack) {
  const bool wide = byte_width(dtype) == 4;
  if (is_one_access<regular>(address, dtype, count)) {
    if (wide) {
      *reinterpret_cast<Pack*>(address) = pack;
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
    } else {
      reinterpret_cast<unsigned short*>(address)[lane] = lane_of(pack, dtype, lane);
    }
  }
}

// A thread sees the same elements in the same order on the regular and the irregular path, so no
// result depends on where an allocator happened to put a tensor.
template <class R, Stage stage>
struct ChunkWalk {
  // Stages that read few streams need more tiles to keep as many bytes in flight.
  static constexpr int kTilesInFlight = only_reads(stage) ? kMostTilesInFlight : 2;

  struct Packs {
    Pack of[kStreamCount];
  };

  template <bool regular>
  static LW_INLINE Packs load(const Job& job, Format format, Index index, int count) {
    Packs packs = {};
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = format.dtype[stream];
      if (!R::reads(stage, stream) || dtype == Dtype::kAbsent) continue;
      const char* address = element_address(job.data[stream], dtype, index);
      packs.of[stream] = load_pack<regular>(address, dtype, count);
    }
    return packs;
  }

  template <bool regular>
  static LW_INLINE void finish(const Job& job, Format format, Index index, int count,
                               const Packs& loaded, Squares<Scalar>& squares) {
    // All unpacked first and repacked last, so that no value is held in both forms at once.
    Element<Scalar> elements[kPackSize];
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      unpack(loaded.of[stream], format.dtype[stream], stream, elements);
    }
    LW_UNROLL
    for (int lane = 0; lane < kPackSize; ++lane) {
      if (!regular && lane >= count) break;
      R::template transform<stage>(job.coefficients, format, elements[lane], squares);
    }
    LW_UNROLL
    for (int stream = 0; stream < kStreamCount; ++stream) {
      const Dtype dtype = format.dtype[stream];
      if (!R::writes(stage, stream) || dtype == Dtype::kAbsent) continue;
      char* address = element_address(job.data[stream], dtype, index);
      store_pack<regular>(address, dtype, count, repack(elements, dtype, stream));
    }
  }

  // Whole rounds of aligned tiles, all loaded before any is used. Returns where it stopped.
  template <Dtype dtype>
  static LW_INLINE int run_regular(const Job& job, int size, Squares<Scalar>& squares) {
    constexpr Format format = R::usual_format(dtype);
    constexpr int kRoundSize = kTilesInFlight * kTileSize;
    const int end = size / kRoundSize * kRoundSize;
    LW_ROLLED
    for (int index = threadIdx.x * kPackSize; index < end; index += kRoundSize) {
      Packs packs[kTilesInFlight];
      LW_UNROLL
      for (int tile = 0; tile < kTilesInFlight; ++tile) {
        packs[tile] = load<true>(job, format, index + tile * kTileSize, kPackSize);
      }
      LW_UNROLL
      for (int tile = 0; tile < kTilesInFlight; ++tile) {
        finish<true>(job, format, index + tile * kTileSize, kPackSize, packs[tile], squares);
      }
    }
    return end;
  }

  // Returns this thread's share of the sums. `job.data` points at the chunk.
  static LW_INLINE Sums run(const Job& job, int size, Dtype regular_dtype) {
    Squares<Scalar> squares = {};
    int done = 0;
    if (regular_dtype == Dtype::kFloat32) {
      done = run_regular<Dtype::kFloat32>(job, size, squares);
    } else if (regular_dtype == Dtype::kBfloat16) {
      done = run_regular<Dtype::kBfloat16>(job, size, squares);
    } else if (regular_dtype == Dtype::kFloat16) {
      done = run_regular<Dtype::kFloat16>(job, size, squares);
    }
    LW_ROLLED
    for (int index = done + threadIdx.x * kPackSize; index < size; index += kTileSize) {
      const Packs packs = load<false>(job, job.format, index, size - index);
      asm volatile("" ::: "memory");  // reread the job from shared memory, or registers spill
      finish<false>(job, job.format, index, size - index, packs, squares);
    }
    return widened(squares);
  }
};

// The job's weight dtype if the regular path applies to it, and otherwise kAbsent.
template <class R>
LW_INLINE Dtype regular_dtype(const Job& job) {
  const Dtype weight_dtype = job.format.dtype[kWeight];
  bool regular = is_usual<R>(weight_dtype, job.format);
  LW_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    const Dtype dtype = job.format.dtype[stream];
    regular &= dtype == Dtype::kAbsent || is_pack_aligned(job.data[stream], dtype);
  }
  return regular ? weight_dtype : Dtype::kAbsent;
}

}  // namespace layerwise
