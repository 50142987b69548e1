// How CUDA threads add up their sums, and how blocks hand results to each other.
//
// A counter goes up once for each contribution and once more when the combined result is stored.
// A fence before an atomic releases what the block has written; a fence after one acquires it.
#pragma once

#include "job.h"

namespace layerwise {

constexpr int kWarpSize = 32;
static_assert(THREADS % kWarpSize == 0, "blocks are made of whole warps");

struct BlockScratch {
  Sums warp_sums[THREADS / kWarpSize];
  bool arrived_last;
};

LW_INLINE bool is_leader() { return threadIdx.x == 0; }

// A fixed tree rather than float atomics, so that results repeat. Every lane gets the result.
LW_INLINE Sums warp_sum(Sums sums) {
  LW_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    LW_UNROLL
    for (int sum = 0; sum < kSumCount; ++sum) {
      sums.of[sum] += __shfl_xor_sync(~0u, sums.of[sum], distance);
    }
  }
  return sums;
}

// Only the leader gets the result. Callers pass a barrier before they call this again.
LW_INLINE Sums block_sum(Sums sums, BlockScratch& scratch) {
  sums = warp_sum(sums);
  if (threadIdx.x % kWarpSize == 0) scratch.warp_sums[threadIdx.x / kWarpSize] = sums;
  __syncthreads();
  if (is_leader()) {
    for (int warp = 1; warp < THREADS / kWarpSize; ++warp) sums = sums + scratch.warp_sums[warp];
  }
  return sums;
}

LW_INLINE Sums block_sum(const Sums* terms, int count, BlockScratch& scratch) {
  Sums sums = {};
#pragma unroll 2
  for (int index = threadIdx.x; index < count; index += THREADS) sums = sums + terms[index];
  return block_sum(sums, scratch);
}

// Leader only. Counts in everything that the block wrote before its last barrier.
LW_INLINE unsigned release(unsigned* counter, unsigned contributions = 1) {
  __threadfence();
  return atomicAdd(counter, contributions) + contributions;
}

// True in the block that makes the last of `expected` contributions. It may then read them all.
LW_INLINE bool arrive(unsigned* counter, unsigned expected, BlockScratch& scratch,
                      unsigned contributions = 1) {
  if (is_leader()) {
    scratch.arrived_last = release(counter, contributions) == expected;
    if (scratch.arrived_last) __threadfence();
  }
  __syncthreads();
  return scratch.arrived_last;
}

#ifdef __CUDACC__
LW_INLINE unsigned poll(const unsigned* counter) {
  return *static_cast<const volatile unsigned*>(counter);
}
#endif

// Leader only. Returns once the result of `expected` contributions is stored.
LW_INLINE void await_result(const unsigned* counter, unsigned expected) {
  for (unsigned spins = 0; poll(counter) <= expected; ++spins) {
    if (SPIN_LIMIT && spins == SPIN_LIMIT) __trap();  // tests must not be able to hang a card
    __nanosleep(64);
  }
  __threadfence();
}

}  // namespace layerwise
