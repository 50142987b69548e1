// A coroutine with a stack of its own, which ThreadSanitizer takes for a thread.
#pragma once

#include <ucontext.h>

#include <memory>

#ifdef WITH_TSAN
#include <sanitizer/tsan_interface.h>
#endif

namespace emulator {

// A thread in ThreadSanitizer's eyes: it has a clock, and orders nothing unless told to.
#ifdef WITH_TSAN
using Clock = void*;
inline Clock new_clock() { return __tsan_create_fiber(0); }
inline Clock current_clock() { return __tsan_get_current_fiber(); }
inline void use_clock(Clock clock) {
  __tsan_switch_to_fiber(clock, __tsan_switch_to_fiber_no_sync);
}
inline void release(const void* token) { __tsan_release(const_cast<void*>(token)); }
inline void acquire(const void* token) { __tsan_acquire(const_cast<void*>(token)); }
#else
using Clock = void*;
inline Clock new_clock() { return nullptr; }
inline Clock current_clock() { return nullptr; }
inline void use_clock(Clock) {}
inline void release(const void*) {}
inline void acquire(const void*) {}
#endif

class Fiber {
 public:
  // The caller's own stack.
  Fiber() : started_(true) {}

  explicit Fiber(void (*entry)()) : clock(new_clock()), stack_(new char[kStackBytes]) {
    getcontext(&first_entry_);
    first_entry_.uc_stack.ss_sp = stack_.get();
    first_entry_.uc_stack.ss_size = kStackBytes;
    makecontext(&first_entry_, entry, 0);
  }

  // The compiler's own setjmp, because swapcontext makes a system call each time.
  __attribute__((noinline)) void switch_to(Fiber& next) {
    if (__builtin_setjmp(resume_point_)) return;
    use_clock(next.clock);
    next.resume();
  }

  Clock clock = nullptr;

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  __attribute__((noinline)) void resume() {
    if (started_) __builtin_longjmp(resume_point_, 1);
    started_ = true;
    setcontext(&first_entry_);
  }

  std::unique_ptr<char[]> stack_;
  ucontext_t first_entry_;
  void* resume_point_[5];
  bool started_ = false;
};

}  // namespace emulator
