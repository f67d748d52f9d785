// Functions that are only as exact as the op's dtype can show: within 3 ulp of fp32 beside 16-bit results, and else
// CUDA's own. They miss exact values such as x / x, so use them for no input of a comparison, a rounding or a root.
#pragma once

#include <opkit/operand.cuh>

namespace opkit {

template <class T> OPKIT_INLINE T stored_quotient(T x, T y) {
  if constexpr (sizeof(Stored) > 2) return x / y;
  else asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

namespace detail {

template <bool Cosine> __device__ __noinline__ float called_wave(float x) { return Cosine ? cos(x) : sin(x); }

// A sine within a quarter turn of the nearest zero. CUDA's takes twice the instructions, as it has two polynomials.
template <bool Cosine> OPKIT_INLINE float short_wave(float x) {
  if (fabs(x) > 1e5f) return called_wave<Cosine>(x);
  constexpr float rounding = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
  const float whole = Cosine ? fma(x, 0.31830987f, 0.5f) + rounding : fma(x, 0.31830987f, rounding);
  const float zero = whole - rounding - (Cosine ? 0.5f : 0);  // in half turns
  const float rest = fma(zero, 3.430249e-15f, fma(zero, 0x1.777a5cp-24f, fma(zero, -0x1.921fb6p1f, x)));
  const float square = rest * rest;
  const float series = fma(fma(fma(2.6038044e-6f, square, -1.980884e-4f), square, 8.333056e-3f), square, -0.1666666f);
  return __uint_as_float(__float_as_uint(rest * fma(series, square, 1.f)) ^ __float_as_uint(whole) << 31);
}

}  // namespace detail

template <class T> OPKIT_INLINE T stored_sin(T x) {
  if constexpr (sizeof(Stored) > 2) return sin(x);
  else return detail::short_wave<false>(x);
}

template <class T> OPKIT_INLINE T stored_cos(T x) {
  if constexpr (sizeof(Stored) > 2) return cos(x);
  else return detail::short_wave<true>(x);
}

}  // namespace opkit
