// The row-wise step of one table, with a warp to each row.
//
// A lane reads back only what it wrote itself, so nothing here needs a barrier or a fence.

#include "cuda_chunk.h"
#include "cuda_sync.h"
#include "rows.h"

namespace layerwise {

constexpr int kWarpStride = kWarpSize * kPackSize;

LW_INLINE Index first_column() { return threadIdx.x % kWarpSize * kPackSize; }

LW_INLINE int pack_count(Index column, Index width) {
  return width - column < kPackSize ? width - column : kPackSize;
}

template <Family family, Stage stage>
struct RowWalk {
  static LW_INLINE Sums run(const Job& job, Index width) {
    using Walk = ChunkWalk<family, stage>;
    Sums sums = {};
#pragma unroll 1
    for (Index column = first_column(); column < width; column += kWarpStride) {
      const int count = pack_count(column, width);
      Squares<Scalar> squares = {};
      const auto packs = Walk::template load<false>(job, job.format, column, count);
      Walk::template finish<false>(job, job.format, column, count, packs, squares);
      sums = sums + Sums{squares.weight, squares.gradient, squares.result};
    }
    return sums;
  }
};

struct WarpWorker {
  const RowLaunch& launch;

  LW_INLINE void merge(Index position, Index entries) const {
    const Dtype dtype = launch.table.format.dtype[kGradient];
    char* merged = reinterpret_cast<char*>(merged_address(launch, position));
    for (Index column = first_column(); column < launch.table.size; column += kWarpStride) {
      const int count = pack_count(column, launch.table.size);
      Pack total = {};
      for (Index entry = position; entry < position + entries; ++entry) {
        const char* address = element_address(entry_address(launch, entry), dtype, column);
        const Pack pack = load_pack<false>(address, dtype, count);
        LW_UNROLL
        for (int lane = 0; lane < kPackSize; ++lane) {
          const float value = decode<Scalar>(dtype, lane_of(pack, dtype, lane));
          total.word[lane] = Scalar::bits(Scalar::real(total.word[lane]) + value);
        }
      }
      char* target = element_address(merged, Dtype::kFloat32, column);
      store_pack<false>(target, Dtype::kFloat32, count, total);
    }
  }

  LW_INLINE Sums walk(const Job& job) const {
    return warp_sum(walk_stage<RowWalk, Family(FAMILY)>(job, launch.table.size));
  }
};

// Two blocks to a multiprocessor: left to choose, the compiler spills registers to fit in a third.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    layerwise_rows(const __grid_constant__ RowLaunch launch) {
  const Index position = (static_cast<Index>(blockIdx.x) * THREADS + threadIdx.x) / kWarpSize;
  if (position >= launch.count) return;
  const RowSums sums = step_row(Family(FAMILY), launch, position, WarpWorker{launch});
  if (launch.sums && threadIdx.x % kWarpSize == 0) launch.sums[position] = sums;
}

}  // namespace layerwise
