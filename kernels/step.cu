// One launch for a whole optimizer step: norms, trust ratios and the update of every tensor.
//
// Blocks draw work items from a queue by ticket. The host orders the queue so that an item waits
// only on earlier ones, and only running blocks hold tickets, so a grid of any size finishes.
// The host defines FAMILY, THREADS, CHUNK, BLOCKS_PER_SM, PAYLOAD_WORDS and SPIN_LIMIT.

#include "cuda_chunk.h"
#include "cuda_sync.h"

namespace layerwise {

constexpr Family kFamily = static_cast<Family>(FAMILY);

using Word = unsigned long long;

struct Item {
  int tensor;
  int chunk;
  Pass pass;
};

// Then one for each pass of each tensor. All are zero between launches.
enum Counter { kNextTicket, kBlocksDone, kTensorsSurveyed, kFirstTensorCounter };

struct Launch {
  Step step;
  const Item* items;
  unsigned* counters;
  const Word* uploaded;  // the payload, if it was too large to pass by value
  unsigned item_count;
  Word payload[PAYLOAD_WORDS];  // what changes at every step: gradient addresses, then rules
};

struct Upload {
  Word* destination;
  int count;
  Word payload[PAYLOAD_WORDS];
};

// What the leader works out for its block.
struct Assignment {
  enum Kind { kWork, kIdle, kQueueEmpty } kind;
  Item item;
  Job job;
  int size;
  Dtype regular_dtype;
};

struct Shared {
  Assignment assignment;
  BlockScratch scratch;
};

LW_INLINE unsigned* counter_of(const Launch& launch, Pass pass, int tensor) {
  return launch.counters + kFirstTensorCounter + static_cast<Index>(tensor) * kPassCount + pass;
}

// Leader only. Takes the next item and waits for the sums that it needs.
LW_INLINE Assignment::Kind claim(const Launch& launch, Assignment& assignment) {
  const Step& step = launch.step;
  const unsigned ticket = atomicAdd(launch.counters + kNextTicket, 1u);
  if (ticket >= launch.item_count) return Assignment::kQueueEmpty;

  const Item item = launch.items[ticket];
  const Tensor& tensor = step.tensors[item.tensor];
  const Word* payload = launch.uploaded ? launch.uploaded : launch.payload;
  const Rule& rule = reinterpret_cast<const Rule*>(payload + step.tensor_count)[tensor.group];

  if (item.pass != kSurvey) {
    if (step.guarded && runs(step, kSurvey)) {
      await_result(launch.counters + kTensorsSurveyed, step.tensor_count);
    }
    if (is_skipped(step)) return Assignment::kIdle;
  }
  if (item.pass == kApply && rule.measure != Measure::kNone && runs(step, ratio_pass(rule))) {
    await_result(counter_of(launch, ratio_pass(rule), item.tensor), tensor.chunk_count);
  }

  Job job = make_job(kFamily, step, tensor, reinterpret_cast<void*>(payload[item.tensor]), rule,
                     item.pass, sums_of(step, ratio_pass(rule), item.tensor));
  if (item.pass == kApply && item.chunk == 0) step.ratios[item.tensor] = job.ratio;
  if (is_idle(kFamily, step, item.pass, job)) return Assignment::kIdle;

  const Index start = static_cast<Index>(item.chunk) * CHUNK;
  assignment.regular_dtype = seek(kFamily, job, start);
  assignment.size = tensor.size - start < CHUNK ? tensor.size - start : CHUNK;
  assignment.item = item;
  assignment.job = job;
  return Assignment::kWork;
}

// Stores a chunk's sums. The block that completes a tensor adds its chunks in index order, and the
// one that completes the survey adds the tensors.
LW_INLINE void report(const Launch& launch, Item item, Sums sums, BlockScratch& scratch) {
  const Step& step = launch.step;
  const Tensor& tensor = step.tensors[item.tensor];
  Sums* partials = step.partials + tensor.first_chunk;
  unsigned* counter = counter_of(launch, item.pass, item.tensor);

  sums = block_sum(sums, scratch);
  if (is_leader()) partials[item.chunk] = sums;
  if (!arrive(counter, tensor.chunk_count, scratch)) return;

  sums = block_sum(partials, tensor.chunk_count, scratch);
  if (is_leader()) {
    sums_of(step, item.pass, item.tensor) = sums;
    release(counter);
  }
  if (item.pass != kSurvey || !step.guarded) return;
  if (!arrive(launch.counters + kTensorsSurveyed, step.tensor_count, scratch)) return;

  sums = block_sum(&sums_of(step, kSurvey, 0), step.tensor_count, scratch);
  if (is_leader()) {
    *step.gradient_total = sums.gradient;
    release(launch.counters + kTensorsSurveyed);
  }
}

// Run by the last block alive. With nothing left for the host to do, a CUDA graph can replay us.
LW_INLINE void close_step(const Launch& launch) {
  const Step& step = launch.step;
  const bool stepped = runs(step, kApply) && !is_skipped(step);
#pragma unroll 1
  for (int tensor = threadIdx.x; tensor < step.tensor_count; tensor += THREADS) {
    if (stepped) count_step(step.tensors[tensor]);
    for (int pass = 0; pass < kPassCount; ++pass) *counter_of(launch, Pass(pass), tensor) = 0;
  }
  if (threadIdx.x < kFirstTensorCounter) launch.counters[threadIdx.x] = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    layerwise_step(const __grid_constant__ Launch launch) {
  LW_SHARED(Shared, shared);
  Assignment& assignment = shared.assignment;
  while (true) {
    if (is_leader()) assignment.kind = claim(launch, assignment);
    __syncthreads();
    if (assignment.kind == Assignment::kQueueEmpty) break;
    if (assignment.kind == Assignment::kWork) {
      const Sums sums =
          walk_stage<ChunkWalk, kFamily>(assignment.job, assignment.size, assignment.regular_dtype);
      if (keeps_sums(launch.step, assignment.item.pass)) {
        report(launch, assignment.item, sums, shared.scratch);
      }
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
