// The CPU loops for 64-bit ARM processors, all of which have NEON.

#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/walk.h"

namespace layerwise {
namespace {

struct Neon : Vectors<4> {
  static constexpr const char* kName = "NEON";

  static LW_INLINE Real sqrt(Real x) { return vsqrtq_f32(x); }
  static LW_INLINE Real clamp(Real x, float limit) {
    return vminq_f32(vdupq_n_f32(limit), vmaxq_f32(vdupq_n_f32(-limit), x));  // both keep a NaN
  }
  static LW_INLINE Real multiply_add(Real a, Real b, Real c) { return vfmaq_f32(c, a, b); }
  static LW_INLINE Real multiply_add(float a, Real b, Real c) { return vfmaq_n_f32(c, b, a); }
  static LW_INLINE unsigned largest_lane(Bits x) { return vmaxvq_u32(x); }

  static LW_INLINE Bits load_bytes(const char* address) {
    const uint8x8_t bytes = vcreate_u8(load_unaligned<std::uint32_t>(address));
    return vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
  }
  static LW_INLINE Bits load_halves(const char* address, bool is_signed) {
    if (!is_signed) return vmovl_u16(load_unaligned<uint16x4_t>(address));
    return vreinterpretq_u32_s32(vmovl_s16(load_unaligned<int16x4_t>(address)));
  }
  static LW_INLINE void store_bytes(char* address, Bits bits) {
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(vmovn_u32(bits), vdup_n_u16(0)));
    store_unaligned(address, vget_lane_u32(vreinterpret_u32_u8(bytes), 0));
  }
  static LW_INLINE void store_halves(char* address, Bits bits) {
    store_unaligned(address, vmovn_u32(bits));
  }

  static constexpr bool kHasFloat16 = true;
  static LW_INLINE Real from_float16(Bits half) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(half)));
  }
  static LW_INLINE Bits to_float16(Real value) {
    return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(value)));
  }
};

}  // namespace

Loops neon_loops(int rule) { return loops_of<Neon>(rule, Rules{}); }

}  // namespace layerwise

#endif  // __aarch64__
