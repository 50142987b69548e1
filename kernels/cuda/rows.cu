// The row-wise step of one table, with a warp to each row or segment.
//
// A lane reads back only what it wrote itself, so nothing here needs a barrier or a fence.

#include "cuda/sync.h"
#include "cuda/walk.h"
#include "rows.h"

namespace layerwise {

constexpr int kWarpStride = kWarpSize * kPackSize;

LW_INLINE Index first_column() { return threadIdx.x % kWarpSize * kPackSize; }

LW_INLINE int pack_count(Index column, Index width) {
  return width - column < kPackSize ? width - column : kPackSize;
}

template <class R, Stage stage>
struct RowWalk {
  static LW_INLINE Sums run(const Job& job, Index width) {
    using Walk = ChunkWalk<R, stage>;
    Sums sums = {};
    LW_ROLLED
    for (Index column = first_column(); column < width; column += kWarpStride) {
      const int count = pack_count(column, width);
      Squares<Scalar> squares = {};
      const auto packs = Walk::template load<false>(job, as_built<R>(job.format), column, count);
      Walk::template finish<false>(job, as_built<R>(job.format), column, count, packs, squares);
      sums = sums + widened(squares);
    }
    return sums;
  }
};

struct WarpWorker {
  const RowLaunch& launch;

  LW_INLINE void merge(Index begin, Index end, float* merged) const {
    for (Index column = first_column(); column < launch.row.size; column += kWarpStride) {
      const int count = pack_count(column, launch.row.size);
      Pack total = {};
      for (Index position = begin; position < end;) {
        const Term term = term_at(launch, position, end);
        const char* address = element_address(term.address, term.dtype, column);
        const Pack pack = load_pack<false>(address, term.dtype, count);
        LW_UNROLL
        for (int lane = 0; lane < kPackSize; ++lane) {
          const float value = decode<Scalar>(term.dtype, lane_of(pack, term.dtype, lane));
          total.word[lane] = Scalar::bits(Scalar::real(total.word[lane]) + value);
        }
        position += term.entries;
      }
      char* target = element_address(reinterpret_cast<char*>(merged), Dtype::kFloat32, column);
      store_pack<false>(target, Dtype::kFloat32, count, total);
    }
  }

  LW_INLINE Sums walk(const Job& job) const {
    const Index width = launch.row.size;
    Sums sums = walk_stage<RowWalk, RULE>(job, width);
    if (has_overflowed(job, sums)) {
      sums = without_overflow<RULE>(job, sums, first_column(), width, kPackSize, kWarpStride);
    }
    return warp_sum(sums);
  }
};

// Two blocks to a multiprocessor: left to choose, the compiler spills registers to fit in a third.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    layerwise_rows(const __grid_constant__ RowLaunch launch) {
  const Index position = (static_cast<Index>(blockIdx.x) * THREADS + threadIdx.x) / kWarpSize;
  if (!launch.step.passes) return sum_segment(launch, position, WarpWorker{launch});
  if (position >= launch.count) return;
  const RowSums sums = step_row<RULE>(launch, position, WarpWorker{launch});
  if (launch.sums && threadIdx.x % kWarpSize == 0) launch.sums[position] = sums;
}

}  // namespace layerwise
