// The element-wise family. An op gives a struct with two templates over the compute type T (float or double):
//   f(inputs..., scalars...)   the value
//   df(saved..., scalars...)   the derivative; with several inputs, opkit::partials(one for each)
// `config` comes from the prelude that opkit generates from mod.py.
#pragma once

#include <opkit/elementwise/dense.cuh>
#include <opkit/elementwise/tiled.cuh>

namespace opkit {

template <int N> struct Partials {
  config::Real of[N];
};

template <class... T> OPKIT_INLINE Partials<sizeof...(T)> partials(T... values) { return {{config::Real(values)...}}; }

namespace elementwise {

// Calls function(in[First][i], ..., in[R - 1][i], scalars...).
template <int First, class Function, int R, int V, class... Taken>
OPKIT_INLINE auto call(Function function, const config::Scalars& scalars, const config::Real (&in)[R][V], int i,
                       Taken... taken) {
  if constexpr (First == R) return scalars.pass(function, taken...);
  else return call<First + 1>(function, scalars, in, i, taken..., in[First][i]);
}

template <class Op> struct Forward {
  static constexpr int reads = config::tensors, writes = 1, slots = reads + writes;
  static constexpr bool sums = false;
  OPKIT_INLINE static Role role(int k) { return config::forward_role(k); }

  template <int V>
  OPKIT_INLINE static void apply(const config::Scalars& scalars, const config::Real (&in)[reads][V],
                                 config::Real (&out)[writes][V]) {
    const auto f = [](auto... arguments) { return Op::template f<config::Real>(arguments...); };
#pragma unroll
    for (int i = 0; i < V; ++i) out[0][i] = call<0>(f, scalars, in, i);
  }
};

#if OPKIT_HAS_BACKWARD
// Reads the incoming gradient, then what was saved.
template <class Op> struct Backward {
  static constexpr int reads = 1 + config::saved, writes = config::variables, slots = reads + writes;
  static constexpr bool sums = config::tensors > 1;
  OPKIT_INLINE static Role role(int k) { return config::backward_role(k); }

  template <int N> OPKIT_INLINE static Partials<N> listed(Partials<N> several) { return several; }
  OPKIT_INLINE static Partials<1> listed(config::Real one) { return {{one}}; }

  template <int V>
  OPKIT_INLINE static void apply(const config::Scalars& scalars, const config::Real (&in)[reads][V],
                                 config::Real (&out)[writes][V]) {
    const auto df = [](auto... arguments) { return Op::template df<config::Real>(arguments...); };
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const auto slopes = listed(call<1>(df, scalars, in, i));
      static_assert(sizeof(slopes) == sizeof(Partials<writes>),
                    "df must return one partial for each tensor input that is no constant");
#pragma unroll
      for (int w = 0; w < writes; ++w) out[w][i] = config::gates && slopes.of[w] == 0 ? 0 : in[0][i] * slopes.of[w];
    }
  }
};
#endif

}  // namespace elementwise
}  // namespace opkit

#define OPKIT_ELEMENTWISE_ENTRY(symbol, Map, Layout, ...)                                        \
  extern "C" __global__ void __launch_bounds__(opkit::config::threads) OPKIT_SYMBOL(symbol)(     \
      const __grid_constant__ opkit::Slots<Map::slots> slots, const opkit::config::Scalars scalars, \
      const __grid_constant__ opkit::elementwise::Layout<Map::slots> layout) {                   \
    if constexpr (OPKIT_IS_BUILT(symbol)) opkit::elementwise::__VA_ARGS__(slots, scalars, layout); \
  }

#define OPKIT_ELEMENTWISE_PASS(symbol, Map)                              \
  OPKIT_ELEMENTWISE_ENTRY(symbol##_dense, Map, Dense, dense<Map>)        \
  OPKIT_ELEMENTWISE_ENTRY(symbol##_packed, Map, Tiled, tiled<Map, true>) \
  OPKIT_ELEMENTWISE_ENTRY(symbol##_strided, Map, Tiled, tiled<Map, false>)

// The backward symbol follows, where the op has a gradient.
#define OPKIT_ELEMENTWISE(Op, forward, ...)                        \
  OPKIT_ELEMENTWISE_PASS(forward, opkit::elementwise::Forward<Op>) \
  OPKIT_IF_BACKWARD(OPKIT_ELEMENTWISE_PASS(__VA_ARGS__, opkit::elementwise::Backward<Op>))
