// Runs a CUDA grid on one CPU thread: a fiber for each CUDA thread, in a seeded, unfair order.
//
// This file is never instrumented. It tells ThreadSanitizer only the orderings that CUDA promises,
// so a kernel that relies on any other is reported, although it ran one fiber at a time.

#include "runtime.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"

namespace emulator {
namespace {

enum Status { kFinished, kDeadlock, kDivergentBarrier, kTrapped };

constexpr unsigned kWarpSize = 32;
constexpr long kPollsUntilDeadlock = 100000;

struct Block;
void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  Block* block;
  unsigned index;
  unsigned barriers_passed;
  unsigned shuffles_done;
  double offered[2];  // two, as a lane may reach the next shuffle before its partner has read
  // A fence splits an ordering in two. `fenced` holds what the thread had done at its last fence,
  // for later atomics to publish; `seen` holds what its atomics have read, for a fence to acquire.
  char fenced, seen;
  Clock publisher = nullptr, reader = nullptr;
};

struct Block {
  std::deque<Thread> threads;
  std::vector<Thread*> runnable;
  std::vector<unsigned> at_shuffle;  // for each warp
  unsigned index;
  unsigned alive = 0;
  unsigned at_barrier;
  int barrier_line;
  char barrier_token[2];
  void* shared;
};

struct Grid {
  Kernel kernel;
  const void* argument;
  unsigned block_count;
  Status status;
  long fruitless_polls;
  int atomics;
  bool polled;
  char start_token, end_token;
};

Grid grid;
Fiber scheduler;
Thread* running;
std::deque<Block> resident_blocks;  // kept between launches, as fibers are slow to make
std::string omitted_file;
int omitted_line;

bool is_omitted(const char* file, int line) { return line == omitted_line && omitted_file == file; }

void suspend() { running->fiber.switch_to(scheduler); }

void let_others_run() {
  running->block->runnable.push_back(running);
  suspend();
}

void wake(Block& block, unsigned first, unsigned count) {
  for (unsigned i = first; i < first + count; ++i) block.runnable.push_back(&block.threads[i]);
}

// Passes an ordering from one token to another, without the running thread taking part in it.
void relay(Clock& through, const void* from, const void* to) {
  if (!through) through = new_clock();
  use_clock(through);
  acquire(from);
  release(to);
  use_clock(running->fiber.clock);
}

void thread_main() {
  while (true) {
    acquire(&grid.start_token);
    grid.kernel(grid.argument);
    release(&grid.end_token);
    --running->block->alive;
    suspend();
  }
}

void start(Block& block, unsigned block_index, unsigned threads, char* shared) {
  if (block.threads.size() < threads) block.threads.resize(threads);
  block.runnable.reserve(threads);
  block.at_shuffle.assign(threads / kWarpSize, 0);
  block.alive = threads;
  block.at_barrier = 0;
  block.index = block_index;
  block.shared = shared + size_t{block_index} * kSharedBytes;
  for (unsigned index = 0; index < threads; ++index) {
    Thread& thread = block.threads[index];
    thread.block = &block;
    thread.index = index;
    thread.barriers_passed = thread.shuffles_done = 0;
  }
  wake(block, 0, threads);
}

// Runs a block for a while. Newest-first lets one thread race far ahead of the rest.
void advance(Block& block, std::mt19937& random, bool newest_first) {
  grid.polled = false;
  for (unsigned turns = 1u << random() % 12; turns && block.alive && !grid.polled; --turns) {
    auto& runnable = block.runnable;
    if (runnable.empty()) grid.status = kDivergentBarrier;
    if (grid.status != kFinished) return;
    if (!newest_first || random() % 32 == 0) {
      std::swap(runnable[random() % runnable.size()], runnable.back());
    }
    running = runnable.back();
    runnable.pop_back();
    scheduler.switch_to(running->fiber);
  }
}

}  // namespace

unsigned thread_index() { return running->index; }
unsigned block_index() { return running->block->index; }
unsigned block_count() { return grid.block_count; }
void* shared_memory() { return running->block->shared; }

void barrier(const char* file, int line) {
  if (is_omitted(file, line)) return;
  Block& block = *running->block;
  const unsigned threads = block.at_shuffle.size() * kWarpSize;
  const char* token = &block.barrier_token[running->barriers_passed++ % 2];
  if (block.at_barrier && block.barrier_line != line) grid.status = kDivergentBarrier;
  block.barrier_line = line;
  grid.fruitless_polls = 0;
  release(token);
  if (++block.at_barrier == threads) {
    block.at_barrier = 0;
    wake(block, 0, threads);
  }
  suspend();
  acquire(token);
}

void fence(const char* file, int line) {
  if (is_omitted(file, line)) return;
  acquire(&running->seen);
  release(&running->fenced);
}

// As in CUDA, a shuffle orders no memory.
double shuffle_xor(double value, unsigned lane_mask) {
  Block& block = *running->block;
  const unsigned turn = running->shuffles_done++ % 2, warp = running->index / kWarpSize;
  running->offered[turn] = value;
  if (++block.at_shuffle[warp] == kWarpSize) {
    block.at_shuffle[warp] = 0;
    wake(block, warp * kWarpSize, kWarpSize);
  }
  suspend();
  return block.threads[running->index ^ lane_mask].offered[turn];
}

unsigned atomic_add(unsigned* address, unsigned amount) {
  let_others_run();
  relay(running->reader, address, &running->seen);
  relay(running->publisher, &running->fenced, address);
  grid.fruitless_polls = 0;
  ++grid.atomics;
  const unsigned old = *address;
  *address = old + amount;
  return old;
}

void atomic_max(unsigned* address, unsigned value) {
  atomic_add(address, 0);  // for its ordering; no other thread runs between that and the write
  if (*address < value) *address = value;
}

unsigned atomic_load(const unsigned* address) {
  grid.polled = true;
  if (++grid.fruitless_polls > kPollsUntilDeadlock) grid.status = kDeadlock;
  let_others_run();
  relay(running->reader, address, &running->seen);
  return *address;
}

void trap() {
  grid.status = kTrapped;
  suspend();
}

// Plants a fault: the barrier or fence on this line does nothing from now on.
extern "C" void emulator_omit(const char* file, int line) {
  omitted_file = file;
  omitted_line = line;
}

extern "C" int emulator_atomics_in_last_launch() { return grid.atomics; }

// At most `resident` blocks are alive at once, and one of them is kept far behind the others.
extern "C" int emulator_launch(Kernel kernel, const void* argument, unsigned blocks,
                               unsigned threads, unsigned resident, unsigned seed) {
  grid = {kernel, argument, blocks, kFinished};
  resident = std::min(resident, blocks);
  if (resident_blocks.size() < resident) resident_blocks.resize(resident);
  std::vector<char> shared(size_t{blocks} * kSharedBytes, '\xff');  // reads as NaN
  std::mt19937 random(seed);
  const unsigned straggler = random() % resident;
  const bool newest_first = random() % 2;
  scheduler.clock = current_clock();
  release(&grid.start_token);

  for (unsigned started = 0, finished = 0; finished < blocks && grid.status == kFinished;) {
    const unsigned place = random() % resident;
    Block& block = resident_blocks[place];
    if (!block.alive && started < blocks) start(block, blocks - ++started, threads, shared.data());
    if (!block.alive || (place == straggler && random() % 8)) continue;
    advance(block, random, newest_first);
    finished += !block.alive;
  }
  acquire(&grid.end_token);
  if (grid.status != kFinished) resident_blocks.clear();  // their fibers are stuck in the kernel
  return grid.status;
}

}  // namespace emulator
