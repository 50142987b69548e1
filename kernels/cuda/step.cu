// One launch for a whole optimizer step: norms, trust ratios and the update of every layer.
//
// Blocks draw work items from a queue by ticket. The host orders the queue so that an item waits
// only on earlier ones, and only running blocks hold tickets, so a grid of any size finishes.
// The host defines RULE, THREADS, CHUNK, BLOCKS_PER_SM, PAYLOAD_WORDS and SPIN_LIMIT.

#include "cuda/sync.h"
#include "cuda/walk.h"

namespace layerwise {

using Word = unsigned long long;

struct Item {
  int layer;
  int chunk;
  Pass pass;
};

// Then one for each pass of each layer. All are zero between launches.
enum Counter { kNextTicket, kBlocksDone, kLayersSurveyed, kFirstLayerCounter };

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
  enum Kind {
    kWork,
    kMissing,  // the layer has no gradient, so its first chunk reports sums of zero for all
    kIdle,
    kQueueEmpty,
  } kind;
  Item item;
  Job job;
  int size;
  Dtype regular_dtype;
};

struct Shared {
  Assignment assignment;
  BlockScratch scratch;
};

LW_INLINE unsigned* counter_of(const Launch& launch, Pass pass, int layer) {
  return launch.counters + kFirstLayerCounter + static_cast<Index>(layer) * kPassCount + pass;
}

LW_INLINE const Word* payload_of(const Launch& launch) {
  return launch.uploaded ? launch.uploaded : launch.payload;
}

// Leader only. Takes the next item and waits for the sums that it needs.
LW_INLINE Assignment::Kind claim(const Launch& launch, Assignment& assignment) {
  const Step& step = launch.step;
  const unsigned ticket = atomicAdd(launch.counters + kNextTicket, 1u);
  if (ticket >= launch.item_count) return Assignment::kQueueEmpty;

  const Item item = launch.items[ticket];
  const Layer& layer = step.layers[item.layer];
  const Word* payload = payload_of(launch);
  const Address gradient = payload[layer.parameter];
  const Settings& settings =
      reinterpret_cast<const Settings*>(payload + launch.parameter_count)[layer.group];
  assignment.item = item;
  if (gradient == kNoGradient) {
    const bool reports = item.chunk == 0 && keeps_sums(step, settings, item.pass);
    return reports ? Assignment::kMissing : Assignment::kIdle;
  }

  if (item.pass != kSurvey) {
    if (step.guarded && runs(step, kSurvey)) {
      await_result(launch.counters + kLayersSurveyed, step.layer_count);
    }
    if (is_skipped(step)) return Assignment::kIdle;
  }
  if (item.pass == kApply && settings.measure != Measure::kNone &&
      runs(step, ratio_pass(settings))) {
    await_result(counter_of(launch, ratio_pass(settings), item.layer), layer.chunk_count);
  }

  const Index start = static_cast<Index>(item.chunk) * CHUNK;
  const Job job = make_job<RULE>(step, layer, gradient, start, settings, item.pass,
                                 sums_of(step, ratio_pass(settings), item.layer));
  if (item.pass == kApply && item.chunk == 0) step.ratios[item.layer] = job.ratio;
  if (is_idle<RULE>(job)) return Assignment::kIdle;

  assignment.regular_dtype = regular_dtype<RULE>(job);
  assignment.size = layer.size - start < CHUNK ? layer.size - start : CHUNK;
  assignment.job = job;
  return Assignment::kWork;
}

// Returns this thread's share of the sums.
LW_INLINE Sums work_on(const Assignment& assignment) {
  const Job& job = assignment.job;
  const Sums sums = walk_stage<ChunkWalk, RULE>(job, assignment.size, assignment.regular_dtype);
  if (!has_overflowed(job, sums)) return sums;
  const int first = threadIdx.x * kPackSize;
  return without_overflow<RULE>(job, sums, first, assignment.size, kPackSize, kTileSize);
}

// Stores a chunk's sums. The block that completes a layer adds its chunks in index order, and the
// one that completes the survey adds the layers.
LW_INLINE void report(const Launch& launch, const Assignment& assignment, Sums sums,
                      BlockScratch& scratch) {
  const Item item = assignment.item;
  const Step& step = launch.step;
  const Layer& layer = step.layers[item.layer];
  const int chunk_count = assignment.kind == Assignment::kMissing ? 1 : layer.chunk_count;
  Sums* partials = step.partials + layer.first_chunk;
  unsigned* counter = counter_of(launch, item.pass, item.layer);

  sums = block_sum(sums, scratch);
  if (is_leader()) partials[item.chunk] = sums;
  if (!arrive(counter, chunk_count, scratch)) return;

  sums = block_sum(partials, chunk_count, scratch);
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
    for (int pass = 0; pass < kPassCount; ++pass) *counter_of(launch, Pass(pass), layer) = 0;
  }
  if (threadIdx.x < kFirstLayerCounter) launch.counters[threadIdx.x] = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    layerwise_step(const __grid_constant__ Launch launch) {
  LW_SHARED(Shared, shared);
  Assignment& assignment = shared.assignment;
  while (true) {
    if (is_leader()) assignment.kind = claim(launch, assignment);
    __syncthreads();
    if (assignment.kind == Assignment::kQueueEmpty) break;
    if (assignment.kind != Assignment::kIdle) {
      const bool is_missing = assignment.kind == Assignment::kMissing;
      const Sums sums = is_missing ? Sums{} : work_on(assignment);
      if (is_missing || assignment.job.keeps_sums) report(launch, assignment, sums, shared.scratch);
    }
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
