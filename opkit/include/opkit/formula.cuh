// torch's functions that CUDA's maths library lacks, for generated kernels and written ones.
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

template <class T> OPKIT_INLINE T sign(T x) { return T((0 < x) - (x < 0)); }

template <class T> OPKIT_INLINE T log_sigmoid(T x) { return minimum(x, T(0)) - log1p(exp(-fabs(x))); }

template <class T> OPKIT_INLINE T log_add_exp(T a, T b) {
  return isinf(a) && a == b ? a : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

// floor(x / y) is one too large where the quotient rounds up to a whole number. The remainder is exact.
template <class T> __device__ T floor_divide(T x, T y) {
  if (y == 0) return x / y;
  const T rest = fmod(x, y);
  const T quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
  if (quotient == 0) return copysign(T(0), x) * copysign(T(1), y);
  const T below = floor(quotient);
  return below + (quotient - below > T(0.5));
}

namespace detail {

// For x = m 2^e with m near 1, this is 2^(y e + y log2 m). Only y e is large, and an fma takes its whole part off
// with no error, so the result is within a few ulp at a quarter of powf's instructions.
OPKIT_INLINE float moderate_power(float x, float y) {
  const int e = (__float_as_int(x) - __float_as_int(0.70710678f)) >> 23;
  const float m = __int_as_float(__float_as_int(x) - e * (1 << 23));
  const float whole = rint(y * float(e));
  const float rest = fma(y, __log2f(m), fma(y, float(e), -whole));
  return fast_exp2(rest) * __int_as_float((int(whole) + 127) << 23);
}

// A copy for every element of an unrolled loop would not fit the instruction cache.
template <class T> __device__ __noinline__ T called_pow(T x, T exponent) { return pow(x, exponent); }

}  // namespace detail

// For an exponent that all threads share. torch's special cases cost a fraction of pow, and the roots differ from it
// at -0 and -infinity.
template <class T> __device__ T power(T x, T exponent) {
  if (exponent == 2 || exponent == 3) return x * x * (exponent == 3 ? x : 1);
  if constexpr (same_type<T, float>) {
    if (x > 0x1p-30f && x < 0x1p30f && abs(exponent) < 4 && 2 * exponent != rint(2 * exponent))
      return detail::moderate_power(x, exponent);
  }
  if (exponent == T(0.5)) return sqrt(x);
  if (exponent == T(-0.5)) return rsqrt(x);
  if (exponent == 1) return x;
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return 1 / (x * x);
  return detail::called_pow(x, exponent);
}

}  // namespace opkit
