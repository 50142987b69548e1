// Row-wise steps: each touched row of a table is a tensor of its own to the rules.
#pragma once

#include "job.h"

namespace layerwise {

LW_INLINE Index row_at(const RowLaunch& launch, Index position) {
  return launch.rows ? launch.rows[position] : position;
}

// How many gradient entries, from this position on, belong to one row. The first of them does the
// work for all, so this is 0 for the others. It is also 0 for an index outside the table.
LW_INLINE Index entries_led_by(const RowLaunch& launch, Index position) {
  const Index row = row_at(launch, position);
  if (row < 0 || row >= launch.height) return 0;
  if (position > 0 && row_at(launch, position - 1) == row) return 0;
  Index end = position + 1;
  while (end < launch.count && row_at(launch, end) == row) ++end;
  return end - position;
}

LW_INLINE char* entry_address(const RowLaunch& launch, Index position) {
  const Index entry = launch.order ? launch.order[position] : position;
  const int width = byte_width(launch.table.format.dtype[kGradient]);
  return static_cast<char*>(launch.table.data[kGradient]) + entry * launch.table.size * width;
}

// Where a repeated index's entries are summed, in float32 and in the order that they came.
LW_INLINE float* merged_address(const RowLaunch& launch, Index position) {
  return launch.merged + position * launch.table.size;
}

LW_INLINE Job row_job(Family family, const RowLaunch& launch, Index position, Index entries,
                      Pass pass, const Sums& sums) {
  Job job = make_job(family, launch.step, launch.table, nullptr, launch.rule, pass, sums);
  LW_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    const Dtype dtype = job.format.dtype[stream];
    if (stream == kGradient || dtype == Dtype::kAbsent) continue;
    job.data[stream] += row_at(launch, position) * launch.table.size * byte_width(dtype);
  }
  job.data[kGradient] = entry_address(launch, position);
  if (entries > 1) {
    job.data[kGradient] = reinterpret_cast<char*>(merged_address(launch, position));
    job.format.dtype[kGradient] = Dtype::kFloat32;
  }
  return job;
}

// A launch is either a survey or all the rest, since a row's ratio depends on no other row.
// `Worker` has `merge(position, entries)`, and `walk(job)`, which returns the sums over the row.
template <class Worker>
LW_INLINE RowSums step_row(Family family, const RowLaunch& launch, Index position, Worker worker) {
  const bool surveying = !runs(launch.step, kApply);
  const Index entries = entries_led_by(launch, position);
  if (entries == 0 || (!surveying && is_skipped(launch.step))) return {};
  if (entries > 1) worker.merge(position, entries);

  const bool adapted = launch.rule.measure != Measure::kNone;
  Pass pass = surveying ? kSurvey : adapted ? ratio_pass(launch.rule) : kApply;
  RowSums result = {};
  Sums sums = {};
  for (bool first = true;; first = false, pass = kApply) {
    const Job job = row_job(family, launch, position, entries, pass, sums);
    sums = worker.walk(job);
    if (first) result.gradient = sums.gradient;
    if (surveying) return result;
    if (pass == kApply) return {result.gradient, sums.result, job.ratio, 1};
  }
}

}  // namespace layerwise
