// Row-wise steps: each touched row of an embedding table is a layer.
//
// The gradient's entries are sorted by row, and the first entry of a row does the work for all of
// them. So that a very frequent row does not hold one worker up, each aligned segment of entries
// that lies within one row is summed beforehand, by a worker of its own.
#pragma once

#include "wide_sums.h"

namespace layerwise {

constexpr Index kSegmentSize = 64;  // it decides the order of the sums, and so their rounding

LW_INLINE Index row_at(const RowLaunch& launch, Index position) {
  return launch.rows ? launch.rows[position] : position;
}

// How many entries, from this position on, belong to one row. It is 0 for all but the row's first
// entry, and for an index outside the table.
LW_INLINE Index entries_led_by(const RowLaunch& launch, Index position) {
  const Index row = row_at(launch, position);
  if (row < 0 || row >= launch.height) return 0;
  if (position > 0 && row_at(launch, position - 1) == row) return 0;
  Index last = position;
  for (Index leap = 1; leap > 0;) {
    const bool inside = last + leap < launch.count && row_at(launch, last + leap) == row;
    if (inside) last += leap;
    leap = inside ? 2 * leap : leap / 2;
  }
  return last + 1 - position;
}

// Values to add to a row's gradient: one entry, or the sum of a segment of them.
struct Term {
  char* address;
  Dtype dtype;
  Index entries;
};

LW_INLINE Term entry_at(const RowLaunch& launch, Index position) {
  const Index entry = launch.order ? launch.order[position] : position;
  const Dtype dtype = launch.row.format.dtype[kGradient];
  char* values = static_cast<char*>(launch.row.data[kGradient]);
  return {values + entry * launch.row.size * byte_width(dtype), dtype, 1};
}

LW_INLINE float* segment_sum(const RowLaunch& launch, Index position) {
  return launch.segments + position / kSegmentSize * launch.row.size;
}

// The next term among the entries before `end`.
LW_INLINE Term term_at(const RowLaunch& launch, Index position, Index end) {
  const bool is_summed = launch.step.passes && position % kSegmentSize == 0;
  if (!is_summed || position + kSegmentSize > end) return entry_at(launch, position);
  return {reinterpret_cast<char*>(segment_sum(launch, position)), Dtype::kFloat32, kSegmentSize};
}

// `Worker` has `merge(begin, end, total)`, which adds up the terms between two positions in
// float32, and `walk(job)`, which returns the sums over a row.
template <class Worker>
LW_INLINE void sum_segment(const RowLaunch& launch, Index segment, Worker worker) {
  const Index begin = segment * kSegmentSize, end = begin + kSegmentSize;
  if (end <= launch.count && row_at(launch, begin) == row_at(launch, end - 1)) {
    worker.merge(begin, end, segment_sum(launch, begin));
  }
}

// A launch is either a survey or all the rest, since a row's ratio depends on no other row.
template <class R, class Worker>
LW_INLINE RowSums step_row(const RowLaunch& launch, Index position, Worker worker) {
  const bool surveying = !runs(launch.step, kApply);
  const Index entries = entries_led_by(launch, position);
  if (entries == 0 || (!surveying && is_skipped(launch.step))) return {};
  Term gradient = entry_at(launch, position);
  if (entries > 1) {
    float* merged = launch.merged + position * launch.row.size;
    worker.merge(position, position + entries, merged);
    gradient = {reinterpret_cast<char*>(merged), Dtype::kFloat32, entries};
  }

  const bool adapted = launch.settings.measure != Measure::kNone;
  const Index start = row_at(launch, position) * launch.row.size;
  Pass pass = surveying ? kSurvey : adapted ? ratio_pass(launch.settings) : kApply;
  RowSums result = {};
  Sums sums = {};
  for (bool first = true;; first = false, pass = kApply) {
    Job job = make_job<R>(launch.step, launch.row, 0, start, launch.settings, pass, sums);
    job.data[kGradient] = gradient.address;
    job.format.dtype[kGradient] = gradient.dtype;
    sums = worker.walk(job);
    if (first) result.gradient = sums.of[kGradientSum];
    if (surveying) return result;
    if (pass == kApply) return {result.gradient, sums.of[kResultSum], job.ratio, 1};
  }
}

}  // namespace layerwise
