// Stored types that are no ordinary floats. `narrow` gives each its nearest value, and `widen` converts it back.
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

// Ties go to even. What is too large, an infinity too, becomes the largest finite value.
template <int Mantissa> struct Float8 {
  unsigned char bits;

  Float8() = default;
  OPKIT_INLINE explicit Float8(float x) {
#if __CUDA_ARCH__ < 890
    constexpr int dropped = 23 - Mantissa, bias = Mantissa == 3 ? 7 : 15;
    const float size = fminf(fabsf(x), Mantissa == 3 ? 448.f : 57344.f);
    const unsigned raw = __float_as_uint(size), rounded = raw + (1 << (dropped - 1)) - 1 + (raw >> dropped & 1);
    const unsigned code = size < 1.f / (1 << (bias - 1)) ? __float2uint_rn(size * (1 << (bias - 1 + Mantissa)))
                                                         : (rounded >> dropped) - ((127 - bias) << Mantissa);
    bits = x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
#else
    unsigned short pair;
    if constexpr (Mantissa == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    bits = pair;
#endif
  }
};

using float8_e4m3 = Float8<3>;
using float8_e5m2 = Float8<2>;

OPKIT_INLINE float widen(float8_e5m2 x) { return widen(half{static_cast<unsigned short>(x.bits << 8)}); }

OPKIT_INLINE float widen(float8_e4m3 x) {
  const half scaled{static_cast<unsigned short>((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)};
  return (x.bits & 0x7f) == 0x7f ? not_a_number<float>() : 256 * widen(scaled);
}

// An integer or a bool that is stored from a float: rounded to even and held within its range, with 0 for NaN.
template <class I> struct Whole {
  I value;

  Whole() = default;
  template <class R> OPKIT_INLINE explicit Whole(R x) {
    if constexpr (same_type<I, bool>) {
      value = x != 0;
    } else if constexpr (sizeof(I) == 8) {
      value = x != x ? 0 : __double2ll_rn(x);
    } else {
      constexpr int most = I(-1) > 0 ? 255 : int((1u << (8 * sizeof(I) - 1)) - 1), least = I(-1) > 0 ? 0 : -most - 1;
      const int whole = same_type<R, float> ? __float2int_rn(x) : x != x ? 0 : __double2int_rn(x);
      value = I(min(max(whole, least), most));
    }
  }
};

template <class I> OPKIT_INLINE auto widen(Whole<I> x) { return select_type<(sizeof(I) < 4), float, double>(x.value); }

}  // namespace opkit
