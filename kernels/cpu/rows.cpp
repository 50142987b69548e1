// The row-wise step of one table, spread over torch's OpenMP threads.

#include "rows.h"

#include <algorithm>

#include "cpu/launch.h"

namespace layerwise {
namespace {

constexpr Index kRowsPerTurn = 64;
constexpr Index kSegmentsPerTurn = 4;
constexpr Index kPrefetchedBytes = 1024;  // of each stream; the loops prefetch the rest

struct ThreadWorker {
  const RowLaunch& rows;
  Loops loops;

  template <Dtype dtype>
  void add(const char* values, float* total) const {
    for (Index column = 0; column < rows.row.size; ++column) {
      total[column] += decode<Scalar>(dtype, load_one(values, dtype, column));
    }
  }

  void merge(Index position, Index end, float* total) const {
    std::fill_n(total, rows.row.size, 0.0f);
    while (position < end) {
      const Term term = term_at(rows, position, end);
      if (term.dtype == Dtype::kFloat32) add<Dtype::kFloat32>(term.address, total);
      if (term.dtype == Dtype::kBfloat16) add<Dtype::kBfloat16>(term.address, total);
      if (term.dtype == Dtype::kFloat16) add<Dtype::kFloat16>(term.address, total);
      position += term.entries;
    }
  }

  Sums walk(const Job& job) const { return loops.walk(job, 0, rows.row.size); }
};

// Touched rows are scattered, so no hardware prefetcher can see the next one coming.
LW_INLINE void prefetch_row(const RowLaunch& rows, Index position) {
  if (position >= rows.count) return;
  const Index row = row_at(rows, position);
  if (row < 0 || row >= rows.height || row == row_at(rows, position - 1)) return;
  for (int stream = 0; stream < kStreamCount; ++stream) {
    const Dtype dtype = rows.row.format.dtype[stream];
    if (dtype == Dtype::kAbsent) continue;
    const Index bytes = rows.row.size * byte_width(dtype);
    const char* start = stream == kGradient
                            ? entry_at(rows, position).address
                            : static_cast<const char*>(rows.row.data[stream]) + row * bytes;
    for (Index offset = 0; offset < std::min(bytes, kPrefetchedBytes); offset += kCacheLine) {
      __builtin_prefetch(start + offset);
    }
  }
}

template <class R>
void step_rows(const CpuRowLaunch& launch) {
  const RowLaunch& rows = launch.rows;
  const ThreadWorker worker = {
      rows, choose_loops(launch.rule, std::min(launch.widest_bits, kWidestForFloat32))};
  on_threads(rows.count > kRowsPerTurn ? launch.threads : 1, [&] {
    if (!rows.step.passes) {
#pragma omp for schedule(dynamic, kSegmentsPerTurn) nowait
      for (Index segment = 0; segment < rows.count / kSegmentSize; ++segment) {
        sum_segment(rows, segment, worker);
      }
      return;
    }
#pragma omp for schedule(dynamic, kRowsPerTurn) nowait
    for (Index position = 0; position < rows.count; ++position) {
      if (runs(rows.step, kApply)) prefetch_row(rows, position + 2);
      const RowSums sums = step_row<R>(rows, position, worker);
      if (rows.sums) rows.sums[position] = sums;
    }
  });
}

template <class... R>
void step_rows_by_rule(const CpuRowLaunch& launch, RuleList<R...>) {
  int rule = 0;
  ((rule++ == launch.rule ? step_rows<R>(launch) : void()), ...);
}

}  // namespace

void step_rows_on_cpu(const CpuRowLaunch& launch) { step_rows_by_rule(launch, Rules{}); }

}  // namespace layerwise
