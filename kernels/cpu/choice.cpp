// Which loops this processor runs.

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/launch.h"

namespace layerwise {

Loops choose_loops(int rule, [[maybe_unused]] int widest_bits) {
#if defined(__x86_64__)
  static const bool has_avx2 = [] {
    unsigned a, b, c, d;  // older compilers have no name for F16C in __builtin_cpu_supports
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  static const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && widest_bits >= 512) return avx512_loops(rule);
  if (has_avx2 && widest_bits >= 256) return avx2_loops(rule);
#elif defined(__aarch64__)
  if (widest_bits >= 128) return neon_loops(rule);
#endif
  return portable_loops(rule);
}

}  // namespace layerwise
