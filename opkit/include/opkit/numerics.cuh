// Storage types and their conversions. opkit has its own 16-bit types, which can only be converted: no kernel does
// half-precision arithmetic by accident, and the headers need neither cuda_fp16.h nor a standard library.
#pragma once

#define OPKIT_INLINE __device__ __forceinline__

namespace opkit {

using int64 = long long;

struct half {
  unsigned short bits;
};

struct bfloat16 {
  unsigned short bits;
};

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <bool Condition, class A, class B> struct Select { using type = A; };
template <class A, class B> struct Select<false, A, B> { using type = B; };
template <bool Condition, class A, class B> using select_type = typename Select<Condition, A, B>::type;

// The type that arithmetic on stored T values runs in.
template <class T> using real_of = select_type<same_type<const T, const double>, double, float>;

template <class T> OPKIT_INLINE T infinity() { return T(__uint_as_float(0x7f800000u)); }
template <class T> OPKIT_INLINE T not_a_number() { return T(__uint_as_float(0x7fc00000u)); }

OPKIT_INLINE float widen(float x) { return x; }
OPKIT_INLINE double widen(double x) { return x; }
OPKIT_INLINE float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

OPKIT_INLINE float widen(half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

namespace detail {

OPKIT_INLINE unsigned short half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

OPKIT_INLINE unsigned short bfloat16_bits(float x) {
#if __CUDA_ARCH__ < 800
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
#else
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#endif
}

}  // namespace detail

// Round to the nearest T, ties to even.
template <class T, class R> OPKIT_INLINE T narrow(R x) {
  if constexpr (same_type<T, half>) return {detail::half_bits(float(x))};
  else if constexpr (same_type<T, bfloat16>) return {detail::bfloat16_bits(float(x))};
  else return T(x);
}

template <class T, class From> OPKIT_INLINE T convert(From x) {
  if constexpr (same_type<T, From>) return x;
  else return narrow<T>(widen(x));
}

// Two values rounded into one register. Conversions run at a quarter of the arithmetic rate, and this halves them.
template <class T> OPKIT_INLINE unsigned narrow_pair(float low, float high) {
#if __CUDA_ARCH__ < 800
  return narrow<T>(low).bits | unsigned(narrow<T>(high).bits) << 16;
#else
  unsigned pair;
  if constexpr (same_type<T, half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#endif
}

// Value `index` (0 or 1) of such a register.
template <class T> OPKIT_INLINE float widen_pair(unsigned pair, int index) {
  if constexpr (same_type<T, bfloat16>) return __uint_as_float(index ? pair & 0xffff0000u : pair << 16);
  else return widen(T{static_cast<unsigned short>(index ? pair >> 16 : pair)});
}

// x rounded to T, and wide again. A pair's conversion is faster than a single one's.
template <class T, class R> OPKIT_INLINE R round_to(R x) {
  if constexpr (same_type<T, bfloat16>) return __uint_as_float(narrow_pair<T>(0, x));
  else if constexpr (same_type<T, half>) return widen_pair<T>(narrow_pair<T>(x, 0), 0);
  else return T(x);
}

// The larger or smaller value, and NaN if either is: fmax and fmin drop a NaN, where torch keeps it.
template <class T> OPKIT_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> OPKIT_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

#if __CUDA_ARCH__ >= 800
template <> OPKIT_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <> OPKIT_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T> OPKIT_INLINE T clamp(T x, T low, T high) { return minimum(maximum(x, low), high); }

// Zero in place of a subnormal, as the two functions below see it.
OPKIT_INLINE float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// One instruction each in fp32, within 2 ulp. Subnormal arguments and results count as 0. In fp64 they are exact.
OPKIT_INLINE double fast_exp2(double x) { return exp2(x); }
OPKIT_INLINE double fast_reciprocal(double x) { return 1 / x; }

OPKIT_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

OPKIT_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr double log2_e = 1.4426950408889634;

// Its error is that of exp at an argument that was rounded once more.
template <class T> OPKIT_INLINE T fast_exp(T x) { return same_type<T, double> ? exp(x) : fast_exp2(x * T(log2_e)); }

// Scaling by a quarter keeps the reciprocal normal, so that a subnormal result is not flushed.
template <class T> OPKIT_INLINE T sigmoid(T x) { return T(0.25) * fast_reciprocal(T(0.25) + T(0.25) * exp(-x)); }

template <class T> OPKIT_INLINE T silu(T x) { return x * sigmoid(x); }

template <class T> OPKIT_INLINE T silu_slope(T x) {
  const T s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

}  // namespace opkit
