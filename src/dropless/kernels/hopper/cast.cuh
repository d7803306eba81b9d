// The epilogues' cast to e4m3, by the rule of `float8/casts.py`. Sixteen neighbouring lanes hold a row's block of 128.
#pragma once
#include "pipeline.cuh"

constexpr u32 NOT_A_NUMBER = 0x7fc00000u;

// Of each of two pairs of 16-bit elements, the one with the larger magnitude, or NaN. The signs are of no use.
INLINE u32 larger(u32 a, u32 b) {
  u32 pair;
  asm("max.NaN.xorsign.abs." ELEMENT "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

INLINE u32 largest(uint4 v) { return larger(larger(v.x, v.y), larger(v.z, v.w)); }

// The largest magnitudes in two blocks, given this lane's elements of each.
INLINE float2 largest_in_blocks(uint4 first, uint4 second) {
  const u32 a = largest(first), b = largest(second);
  u32 both = larger(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632));
  UNROLL for (int apart = 8; apart; apart /= 2) both = larger(both, __shfl_xor_sync(~0u, both, apart));
  return unpack(both & 0x7fff7fffu);
}

INLINE u32 to_e4m3(float2 low, float2 high, float multiplier) {
  u32 four;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "mov.b32 %0, {l, h}; }"
      : "=r"(four)
      : "f"(low.x * multiplier), "f"(low.y * multiplier), "f"(high.x * multiplier), "f"(high.y * multiplier));
  return four;
}

// Writes this lane's eight values as piece `at` of the cast, whose rows are whole blocks, and the block's scale.
INLINE void store_cast(const Arguments& args, u32 at, uint4 v, float magnitude, bool wanted) {
  const u32 bits = __float_as_uint(magnitude), exponent = (max((bits + 0x1fffffu) >> 23, 9u) - 8) << 23;
  const bool finite = bits < 0x7f800000u;
  const float multiplier = __uint_as_float(finite ? (254u << 23) - exponent : NOT_A_NUMBER);
  const u32 low = to_e4m3(unpack(v.x), unpack(v.y), multiplier), high = to_e4m3(unpack(v.z), unpack(v.w), multiplier);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2}; }"
               ::"l"(element(args.cast, at)), "r"(low), "r"(high), "r"(u32(wanted)));
  const float scale = __uint_as_float(finite ? exponent : NOT_A_NUMBER);
  store_global_if(element(args.cast_scales, at / 16), scale, wanted & lane_index() % 16 == 0);
}
