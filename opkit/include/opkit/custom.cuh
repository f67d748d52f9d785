// The custom family: how a kernel is declared, and how it sees its tensors.
// The generated prelude defines config::Storage (the op's dtype), config::Real and the `variant::` constants.
#pragma once

#include <opkit/dtypes.cuh>
#include <opkit/pack.cuh>
#include <opkit/random.cuh>
#include <opkit/reduce.cuh>

namespace opkit {

namespace detail {

template <class T> struct Unqualified {
  using type = T;
};
template <class T> struct Unqualified<const T> {
  using type = T;
};

template <int Rank, class... Index> OPKIT_INLINE int64 offset(const int64* strides, Index... index) {
  static_assert(sizeof...(Index) == Rank, "give one index for each axis of the view");
  int64 total = 0;
  ((total += int64(index) * *strides++), ...);
  return total;
}

}  // namespace detail

// `view(Rank)` in cuda_kernel.py. Strides count elements. It is false where None was passed, or an empty tensor.
template <class T, int Rank> struct View {
  T* data;
  int64 strides[Rank ? Rank : 1];

  OPKIT_INLINE explicit operator bool() const { return data != nullptr; }

  template <class... Index> OPKIT_INLINE T& operator()(Index... index) const {
    return data[detail::offset<Rank>(strides, index...)];
  }

  // A float in the type that its arithmetic runs in.
  template <class... Index> OPKIT_INLINE auto load(Index... index) const { return widen((*this)(index...)); }

  template <class Value, class... Index> OPKIT_INLINE void store(Value value, Index... index) const {
    (*this)(index...) = narrow<typename detail::Unqualified<T>::type>(value);
  }
};

// An element as it is stored. Nothing waits for its load until `value` is called, so several loads can overlap.
struct Fetched {
  unsigned long long bits;
  DType dtype;

  template <class Value = config::Real> OPKIT_INLINE Value value() const {
    if (dtype == DType::f32) return Value(__uint_as_float(unsigned(bits)));
    if (dtype == DType::bf16) return Value(widen(bfloat16{static_cast<unsigned short>(bits)}));
    if (dtype == DType::f16) return Value(widen(half{static_cast<unsigned short>(bits)}));
    if (dtype == DType::f64) return Value(__longlong_as_double(bits));
    return dtype == DType::i64 ? Value(int64(bits)) : Value(int(bits));
  }

  OPKIT_INLINE static Fetched of(float value) { return {__float_as_uint(value), DType::f32}; }
};

// `any_view(Rank)`: the dtype is known only at run time. Every thread takes the same branch on it.
template <int Rank> struct AnyView {
  void* data;
  int64 strides[Rank ? Rank : 1];
  DType dtype;

  OPKIT_INLINE explicit operator bool() const { return data != nullptr; }

  // `load<int64>(i)` reads an index.
  template <class Value = config::Real, class... Index> OPKIT_INLINE Value load(Index... index) const {
    const int64 at = detail::offset<Rank>(strides, index...);
    if (dtype == DType::f32) return Value(static_cast<const float*>(data)[at]);
    if (dtype == DType::bf16) return Value(widen(static_cast<const bfloat16*>(data)[at]));
    if (dtype == DType::f16) return Value(widen(static_cast<const half*>(data)[at]));
    if (dtype == DType::f64) return Value(static_cast<const double*>(data)[at]);
    if (dtype == DType::i32) return Value(static_cast<const int*>(data)[at]);
    if (dtype == DType::i64) return Value(static_cast<const int64*>(data)[at]);
    return Value(static_cast<const bool*>(data)[at]);
  }

  template <class... Index> OPKIT_INLINE Fetched fetch(Index... index) const {
    const int64 at = detail::offset<Rank>(strides, index...);
    if (dtype <= DType::bf16) return {static_cast<const unsigned short*>(data)[at], dtype};
    if (dtype == DType::f32 || dtype == DType::i32) return {static_cast<const unsigned*>(data)[at], dtype};
    if (dtype == DType::boolean) return {static_cast<const unsigned char*>(data)[at], dtype};
    return {static_cast<const unsigned long long*>(data)[at], dtype};
  }

  template <class Value, class... Index> OPKIT_INLINE void store(Value value, Index... index) const {
    const int64 at = detail::offset<Rank>(strides, index...);
    if (dtype == DType::f32) static_cast<float*>(data)[at] = float(value);
    else if (dtype == DType::bf16) static_cast<bfloat16*>(data)[at] = narrow<bfloat16>(value);
    else if (dtype == DType::f16) static_cast<half*>(data)[at] = narrow<half>(value);
    else if (dtype == DType::f64) static_cast<double*>(data)[at] = double(value);
    else if (dtype == DType::i32) static_cast<int*>(data)[at] = int(value);
    else if (dtype == DType::i64) static_cast<int64*>(data)[at] = int64(value);
    else static_cast<bool*>(data)[at] = bool(value);
  }
};

// The `shared=` bytes of the launch. Swizzled tensor-core tiles need the alignment of 1024.
template <class T> OPKIT_INLINE T* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char opkit_dynamic_shared[];
  return reinterpret_cast<T*>(opkit_dynamic_shared);
}

}  // namespace opkit

// OPKIT_KERNEL(name)(parameters) { ... } defines a kernel. OPKIT_KERNEL(name, most threads) and
// OPKIT_KERNEL(name, most threads, least blocks on a multiprocessor) add launch bounds.
#define OPKIT_KERNEL(...) OPKIT_FOURTH(__VA_ARGS__, OPKIT_BOUNDED, OPKIT_BOUNDED, OPKIT_UNBOUNDED, ~)(__VA_ARGS__)
#define OPKIT_UNBOUNDED(name) OPKIT_SECOND_OF(OPKIT_OMIT_##name, OPKIT_ENTRY, ~)(name, )
#define OPKIT_BOUNDED(name, ...) \
  OPKIT_SECOND_OF(OPKIT_OMIT_##name, OPKIT_ENTRY, ~)(name, __launch_bounds__(__VA_ARGS__))
#define OPKIT_ENTRY(name, ...) extern "C" __global__ void __VA_ARGS__ OPKIT_SYMBOL(name)

// For a kernel that a variant leaves out, the prelude defines OPKIT_OMIT_<name> as `~, OPKIT_OMITTED`. It is then a
// template that nothing instantiates, which costs no compile time.
#define OPKIT_OMITTED(name, ...) template <class = void> __global__ void name

#define OPKIT_SECOND_OF(...) OPKIT_SECOND(__VA_ARGS__)
#define OPKIT_SECOND(first, second, ...) second
#define OPKIT_FOURTH(first, second, third, fourth, ...) fourth
