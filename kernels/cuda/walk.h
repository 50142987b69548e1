// How one CUDA block moves one chunk through memory. THREADS, CHUNK, WEIGHTS and MOMENTS come from
// the host.
#pragma once

#include "cuda/packs.h"
#include "wide_sums.h"

namespace layerwise {

constexpr int kTileSize = THREADS * kPackSize;  // elements in one access by the whole block
constexpr int kMostTilesInFlight = 4;
static_assert(CHUNK % (kTileSize * kMostTilesInFlight) == 0, "a chunk must hold whole rounds");

// The fast loops are built only for the dtypes that most of a table has, as each takes seconds to
// compile. Unless that of the moments is a compact one, the table has no compact moments at all.
constexpr Dtype kUsualWeights = static_cast<Dtype>(WEIGHTS);
constexpr Dtype kUsualMoments = static_cast<Dtype>(MOMENTS);
constexpr int kLanesPerCodeBlock = kCodeBlockSize / kPackSize;

// Of the threads that share a block of 8-bit moments, only the first touches its exponents.
LW_INLINE bool leads_code_block() { return threadIdx.x % kLanesPerCodeBlock == 0; }

LW_INLINE Exponents from_block_leader(Exponents exponents) {
  return __shfl_xor_sync(~0u, exponents, threadIdx.x % kLanesPerCodeBlock);
}

LW_INLINE Exponents largest_in_block(Exponents exponents) {
  LW_UNROLL
  for (int distance = kLanesPerCodeBlock / 2; distance > 0; distance /= 2) {
    const Exponents other = __shfl_xor_sync(~0u, exponents, distance);
    exponents = Scalar::larger(exponents & 0xffffu, other & 0xffffu) |
                (Scalar::larger(exponents, other) & 0xffff0000u);
  }
  return exponents;
}

// Tells the compiler what the host has promised about a format.
template <class R>
LW_INLINE Format as_built(Format format) {
  return kUsualMoments == Dtype::kFloat32 ? with_moments<R>(format, Dtype::kFloat32) : format;
}

// A thread sees the same elements in the same order on the regular and the irregular path, so no
// result depends on where an allocator happened to put a tensor.
template <class R, Stage stage>
struct ChunkWalk {
  // Stages that read few streams need more tiles to keep as many bytes in flight.
  static constexpr int kTilesInFlight = only_reads(stage) ? kMostTilesInFlight : 2;

  struct Packs {
    Pack of[kStreamCount];
    Exponents exponents;
  };

  static LW_INLINE bool is_coded(Format format) {
    return kUsualMoments != Dtype::kFloat32 && R::kMoments > 0 && R::reads(stage, kFirst) &&
           has_codes(format);
  }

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
    if (is_coded(format) && count > 0 && leads_code_block()) {
      packs.exponents = load_exponents<R>(job, index);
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
    Exponents exponents = is_coded(format) ? from_block_leader(loaded.exponents) : 0;
    Moments<Scalar> moments[kPackSize];
    LW_UNROLL
    for (int lane = 0; lane < kPackSize; ++lane) {
      moments[lane] = open_moments<R, stage>(job, format, elements[lane], exponents);
    }
    if (is_coded(format) && advances(stage)) {
      Largest<Scalar> largest = {};
      LW_UNROLL
      for (int lane = 0; lane < kPackSize; ++lane) {
        if (regular || lane < count) largest.add(moments[lane]);
      }
      exponents = largest_in_block(exponents_for(largest.first, largest.second));
      if (count > 0 && leads_code_block()) store_exponents<R>(job, index, exponents);
    }
    LW_UNROLL
    for (int lane = 0; lane < kPackSize; ++lane) {
      if (!regular && lane >= count) break;
      close_element<R, stage>(job, format, elements[lane], moments[lane], exponents, index + lane,
                              squares);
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
  static LW_INLINE int run_regular(const Job& job, int begin, int size, Squares<Scalar>& squares) {
    constexpr Format format = with_moments<R>(R::usual_format(kUsualWeights), kUsualMoments);
    constexpr int kRoundSize = kTilesInFlight * kTileSize;
    const int end = begin + size / kRoundSize * kRoundSize;
    LW_ROLLED
    for (int index = begin + threadIdx.x * kPackSize; index < end; index += kRoundSize) {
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

  // Returns this thread's share of the sums.
  static LW_INLINE Sums run(const Job& job, int begin, int size, bool is_regular) {
    Squares<Scalar> squares = {};
    const int done = is_regular ? run_regular(job, begin, size, squares) : begin;
    LW_ROLLED
    for (int tile = done; tile < begin + size; tile += kTileSize) {  // a whole warp goes through it
      const int index = tile + threadIdx.x * kPackSize, count = begin + size - index;
      const Packs packs = load<false>(job, as_built<R>(job.format), index, count);
      asm volatile("" ::: "memory");  // reread the job from shared memory, or registers spill
      finish<false>(job, as_built<R>(job.format), index, count, packs, squares);
    }
    return widened(squares);
  }
};

template <class R>
LW_INLINE bool is_regular(const Job& job) {
  bool regular = is_usual<R>(kUsualWeights, job.format);
  if (R::kMoments > 0 && !only_reads(job.stage))
    regular &= job.format.dtype[kFirst] == kUsualMoments;
  LW_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    const Dtype dtype = job.format.dtype[stream];
    regular &= dtype == Dtype::kAbsent || is_pack_aligned(job.data[stream], dtype);
  }
  return regular;
}

}  // namespace layerwise
