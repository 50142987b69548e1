// One launch for a whole optimizer step: norms, trust ratios and the update of every layer.
//
// Blocks draw work items from a queue by ticket. The host orders the queue so that an item waits
// only on earlier ones, and only running blocks hold tickets, so a grid of any size finishes.
// The host defines RULE, WEIGHTS, MOMENTS, THREADS, CHUNK, BLOCKS_PER_SM, PAYLOAD_WORDS and
// SPIN_LIMIT.

#include "cuda/sync.h"
#include "cuda/walk.h"
#include "one_pass.h"

namespace layerwise {

using Word = unsigned long long;

struct Item {
  int layer;
  int chunk;
  int chunk_count;  // a pass that reads little takes several, as claiming an item costs time too
  Pass pass;
  unsigned run_end;  // the next item of another layer or pass
  bool is_first;     // of this layer and pass
};

// All are zero between launches.
enum Counter { kNextTicket, kBlocksDone, kLayersSurveyed, kFirstLayerCounter };
// Each layer has one for each pass, and then these.
enum LayerCounter { kChunksNotStepped = kPassCount, kLayerCounterCount };

struct Launch {
  Step step;
  const Item* items;
  unsigned* counters;
  const Word* uploaded;  // the payload, if it was too large to pass by value
  unsigned item_count;
  int parameter_count;
  Word payload[PAYLOAD_WORDS];  // what changes at every step: gradient addresses, then settings
};

struct Upload {
  Word* destination;
  int count;
  Word payload[PAYLOAD_WORDS];
};

// What the leader works out for its block.
struct Assignment {
  Item item;
  Job job;
  const Settings* settings;
  Sums known_sums;
  int size;             // of all the item's chunks
  int expected_chunks;  // that complete the layer's sums
  bool is_regular;
  bool is_done;  // the queue is empty
  bool guesses;  // whether the chunk can take its whole step at once
  bool walks;
  bool reports;
  bool has_known_sums;  // they are reported in place of those of the walk
};

struct Shared {
  Assignment assignment;
  BlockScratch scratch;
};

LW_INLINE unsigned* counter_of(const Launch& launch, int which, int layer) {
  return launch.counters + kFirstLayerCounter + static_cast<Index>(layer) * kLayerCounterCount +
         which;
}

LW_INLINE const Word* payload_of(const Launch& launch) {
  return launch.uploaded ? launch.uploaded : launch.payload;
}

// Leader only. Waits for the sums that an item needs, and works out what to do. Returns false if
// the layer's other items of this pass have nothing to do.
LW_INLINE bool assign(const Launch& launch, Assignment& assignment) {
  const Step& step = launch.step;
  const Item item = assignment.item;
  const Layer& layer = step.layers[item.layer];
  const Word* payload = payload_of(launch);
  const Address gradient = payload[layer.parameter];
  const Settings& settings =
      reinterpret_cast<const Settings*>(payload + launch.parameter_count)[layer.group];
  if (gradient == kNoGradient) {  // one item reports sums of zero for all
    assignment.item.chunk = 0;
    assignment.item.chunk_count = assignment.expected_chunks = 1;
    assignment.known_sums = {};
    assignment.has_known_sums = true;
    assignment.reports = item.is_first && keeps_sums(step, settings, item.pass);
    return false;
  }

  if (item.pass != kSurvey) {
    if (step.guarded && runs(step, kSurvey)) {
      await_result(launch.counters + kLayersSurveyed, step.layer_count);
    }
    if (is_skipped(step)) return false;
  }
  if (item.pass == kApply && settings.measure != Measure::kNone &&
      runs(step, ratio_pass(settings))) {
    await_result(counter_of(launch, ratio_pass(settings), item.layer), layer.chunk_count);
  }

  const Index start = static_cast<Index>(item.chunk) * CHUNK;
  Job job = make_job<RULE>(step, layer, gradient, start, settings, item.pass,
                           sums_of(step, ratio_pass(settings), item.layer));
  if (item.pass == kApply && item.chunk == 0) step.ratios[item.layer] = job.ratio;
  if (is_idle<RULE>(job)) return false;

  assignment.walks = true;
  assignment.reports = job.keeps_sums;
  if (item.pass != kSurvey && tries_one_pass<RULE>(step, layer, settings)) {
    const int place = layer.first_chunk + item.chunk;
    assignment.guesses = item.pass == kMeasure;
    if (item.pass == kApply && step.stepped[place]) {
      assignment.known_sums = take_excess_back(job, settings, step.partials[place]);
      assignment.has_known_sums = true;
      assignment.walks = job.ratio != 1;
      const unsigned* others = counter_of(launch, kChunksNotStepped, item.layer);
      if (!assignment.walks && !assignment.reports && poll(others) == 0) return false;
    }
  }
  assignment.settings = &settings;
  assignment.expected_chunks = layer.chunk_count;
  assignment.is_regular = is_regular<RULE>(job);
  const int room = item.chunk_count * CHUNK;
  assignment.size = layer.size - start < room ? layer.size - start : room;
  assignment.job = job;
  return true;
}

// Leader only. Takes the next item. A run of items with nothing to do costs no ticket each.
LW_INLINE void claim(const Launch& launch, Assignment& assignment) {
  const unsigned ticket = atomicAdd(launch.counters + kNextTicket, 1u);
  assignment.is_done = ticket >= launch.item_count;
  if (assignment.is_done) return;
  assignment.item = launch.items[ticket];
  assignment.guesses = assignment.walks = assignment.reports = assignment.has_known_sums = false;
  if (!assign(launch, assignment))
    atomicMax(launch.counters + kNextTicket, assignment.item.run_end);
}

// Each thread samples its first element, and the leader decides.
LW_INLINE void guess(const Launch& launch, Assignment& assignment, BlockScratch& scratch) {
  WideSquares squares = {};
  const int index = threadIdx.x * kPackSize;
  if (index < assignment.size) add_to_sample<RULE>(assignment.job, index, squares);
  const Sums sample = block_sum(squares.sums, scratch);
  if (is_leader()) {
    const Item item = assignment.item;
    const int count = assignment.size < kTileSize ? (assignment.size - 1) / kPackSize + 1 : THREADS;
    const bool steps = looks_unclipped(*assignment.settings, sample, count);
    launch.step.stepped[launch.step.layers[item.layer].first_chunk + item.chunk] = steps;
    if (steps) step_at_once(assignment.job);
    if (!steps) atomicAdd(counter_of(launch, kChunksNotStepped, item.layer), 1u);
  }
  __syncthreads();
}

// Returns this thread's share of the sums of one of the item's chunks.
LW_INLINE Sums walk_chunk(const Assignment& assignment, int part) {
  const Job& job = assignment.job;
  const int begin = part * CHUNK;
  const int size = assignment.size - begin < CHUNK ? assignment.size - begin : CHUNK;
  const Sums sums = walk_stage<ChunkWalk, RULE>(job, begin, size, assignment.is_regular);
  if (!has_overflowed(job, sums)) return sums;
  const int first = begin + threadIdx.x * kPackSize;
  return without_overflow<RULE>(job, sums, first, begin + size, kPackSize, kTileSize);
}

LW_INLINE void work(const Launch& launch, const Assignment& assignment, BlockScratch& scratch) {
  LW_ROLLED
  for (int part = 0; part < assignment.item.chunk_count; ++part) {
    Sums sums = assignment.walks ? walk_chunk(assignment, part) : Sums{};
    if (!assignment.reports) continue;
    if (part > 0) __syncthreads();  // the leader has read the last chunk's warps
    sums = block_sum(sums, scratch);
    if (!is_leader()) continue;
    const int place = launch.step.layers[assignment.item.layer].first_chunk + assignment.item.chunk;
    launch.step.partials[place + part] = assignment.has_known_sums ? assignment.known_sums : sums;
  }
}

// Counts an item's chunks in. The block that completes a layer adds its chunks in index order, and
// the one that completes the survey adds the layers.
LW_INLINE void report(const Launch& launch, const Assignment& assignment, BlockScratch& scratch) {
  const Item item = assignment.item;
  const Step& step = launch.step;
  const int chunk_count = assignment.expected_chunks;
  unsigned* counter = counter_of(launch, item.pass, item.layer);
  if (!arrive(counter, chunk_count, scratch, item.chunk_count)) return;

  const Sums* partials = step.partials + step.layers[item.layer].first_chunk;
  Sums sums = block_sum(partials, chunk_count, scratch);
  if (is_leader()) {
    sums_of(step, item.pass, item.layer) = sums;
    release(counter);
  }
  if (item.pass != kSurvey || !step.guarded) return;
  if (!arrive(launch.counters + kLayersSurveyed, step.layer_count, scratch)) return;

  sums = block_sum(&sums_of(step, kSurvey, 0), step.layer_count, scratch);
  if (is_leader()) {
    *step.gradient_total = sums.of[kGradientSum];
    release(launch.counters + kLayersSurveyed);
  }
}

// Run by the last block alive. With nothing left for the host to do, a CUDA graph can replay us.
LW_INLINE void close_step(const Launch& launch) {
  const Step& step = launch.step;
  const bool stepped = runs(step, kApply) && !is_skipped(step);
  LW_ROLLED
  for (int layer = threadIdx.x; layer < step.layer_count; layer += THREADS) {
    const Layer& row = step.layers[layer];
    if (stepped) count_step(row, payload_of(launch)[row.parameter]);
    for (int which = 0; which < kLayerCounterCount; ++which) *counter_of(launch, which, layer) = 0;
  }
  if (threadIdx.x < kFirstLayerCounter) launch.counters[threadIdx.x] = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    layerwise_step(const __grid_constant__ Launch launch) {
  LW_SHARED(Shared, shared);
  Assignment& assignment = shared.assignment;
  while (true) {
    if (is_leader()) claim(launch, assignment);
    __syncthreads();
    if (assignment.is_done) break;
    if (assignment.guesses) guess(launch, assignment, shared.scratch);
    work(launch, assignment, shared.scratch);
    if (assignment.reports) report(launch, assignment, shared.scratch);
    __syncthreads();  // before the leader overwrites the assignment
  }
  if (arrive(launch.counters + kBlocksDone, gridDim.x, shared.scratch)) close_step(launch);
}

// Carries a piece of an oversized payload in its arguments. Unlike a copy from pinned memory, this
// needs no host buffer to outlive the call, in a stream or in a graph.
extern "C" __global__ void layerwise_upload(const __grid_constant__ Upload upload) {
  for (int index = threadIdx.x; index < upload.count; index += THREADS) {
    upload.destination[index] = upload.payload[index];
  }
}

}  // namespace layerwise
