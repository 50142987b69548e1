// The row-wise step of one table, spread over torch's OpenMP threads.

#include <algorithm>
#include <cstdint>

#include "cpu.h"
#include "rows.h"

namespace layerwise {
namespace {

constexpr Index kRowsPerTurn = 64;
constexpr Index kCacheLine = 64;
constexpr Index kPrefetchedBytes = 1024;  // of each stream; the loops prefetch the rest

struct ThreadWorker {
  const CpuRowLaunch& launch;
  Walk walk_range;

  template <class Stored>
  void add_entry(const char* entry, float* total) const {
    const Tensor& table = launch.rows.table;
    const Dtype dtype = table.format.dtype[kGradient];
    for (Index column = 0; column < table.size; ++column) {
      Stored bits;
      __builtin_memcpy(&bits, entry + column * sizeof bits, sizeof bits);
      total[column] += decode<Scalar>(dtype, bits);
    }
  }

  void merge(Index position, Index entries) const {
    const RowLaunch& rows = launch.rows;
    float* total = merged_address(rows, position);
    std::fill_n(total, rows.table.size, 0.0f);
    for (Index entry = position; entry < position + entries; ++entry) {
      if (rows.table.format.dtype[kGradient] == Dtype::kFloat32) {
        add_entry<std::uint32_t>(entry_address(rows, entry), total);
      } else {
        add_entry<std::uint16_t>(entry_address(rows, entry), total);
      }
    }
  }

  Sums walk(const Job& job) const {
    return walk_range(launch.family, job, 0, launch.rows.table.size);
  }
};

// Touched rows are scattered, so no hardware prefetcher can see the next one coming.
void prefetch_row(const RowLaunch& rows, Index position) {
  if (position >= rows.count) return;
  const Index row = row_at(rows, position);
  if (row < 0 || row >= rows.height) return;
  for (int stream = 0; stream < kStreamCount; ++stream) {
    const Dtype dtype = rows.table.format.dtype[stream];
    if (dtype == Dtype::kAbsent) continue;
    const Index bytes = rows.table.size * byte_width(dtype);
    const char* start = stream == kGradient
                            ? entry_address(rows, position)
                            : static_cast<const char*>(rows.table.data[stream]) + row * bytes;
    for (Index offset = 0; offset < std::min(bytes, kPrefetchedBytes); offset += kCacheLine) {
      __builtin_prefetch(start + offset);
    }
  }
}

}  // namespace

void step_rows_on_cpu(const CpuRowLaunch& launch) {
  const RowLaunch& rows = launch.rows;
  const ThreadWorker worker = {launch, choose_walk(launch.portable)};
  const int threads = rows.count > kRowsPerTurn ? launch.threads : 1;
  const std::fenv_t mode = float_mode();
#pragma omp parallel num_threads(threads)
  {
    const BorrowedFloatMode borrowed(mode);
#pragma omp for schedule(dynamic, kRowsPerTurn) nowait
    for (Index position = 0; position < rows.count; ++position) {
      if (runs(rows.step, kApply)) prefetch_row(rows, position + 2);
      const RowSums sums = step_row(launch.family, rows, position, worker);
      if (rows.sums) rows.sums[position] = sums;
    }
  }
}

}  // namespace layerwise
