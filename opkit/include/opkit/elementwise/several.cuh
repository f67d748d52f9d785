// The element-wise family for an op that declares `outputs=`. Its prelude includes this. The op's templates are:
//   f(inputs..., scalars...)                               opkit::values(one for each output), or a lone T
//   backward(incoming gradients..., saved..., scalars...)  opkit::partials(one gradient for each input), or a lone T
// This is a header of its own so that other ops never include it: a header's text is part of their prebuilt PTX's hash.
#pragma once

#include <opkit/elementwise.cuh>

namespace opkit {

template <class... T> OPKIT_INLINE Partials<sizeof...(T)> values(T... each) { return partials(each...); }

namespace elementwise {

template <int N> OPKIT_INLINE Partials<N> listed(Partials<N> several) { return several; }
OPKIT_INLINE Partials<1> listed(config::Real one) { return {{one}}; }

template <class Op> struct Outputs {
  static constexpr int reads = config::inputs, writes = config::outputs, slots = reads + writes;
  static constexpr bool sums = false;
  OPKIT_INLINE static Role role(int k) { return config::forward_role(k); }

  template <int V>
  OPKIT_INLINE static void apply(const config::Scalars& scalars, const config::Real (&in)[reads][V],
                                 config::Real (&out)[writes][V]) {
    const auto f = [](auto... arguments) { return Op::template f<config::Real>(arguments...); };
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const auto results = listed(call<0>(f, scalars, in, i));
      static_assert(sizeof(results) == sizeof(Partials<writes>),
                    "f must return one value for each output, and then for each mutated input");
#pragma unroll
      for (int w = 0; w < writes; ++w) out[w][i] = results.of[w];
    }
  }
};

#if OPKIT_HAS_BACKWARD
template <class Op> struct Gradients {
  static constexpr int reads = config::incoming + config::saved, writes = config::variables, slots = reads + writes;
  static constexpr bool sums = config::inputs > 1;
  OPKIT_INLINE static Role role(int k) { return config::backward_role(k); }

  template <int V>
  OPKIT_INLINE static void apply(const config::Scalars& scalars, const config::Real (&in)[reads][V],
                                 config::Real (&out)[writes][V]) {
    const auto backward = [](auto... arguments) { return Op::template backward<config::Real>(arguments...); };
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const auto results = listed(call<0>(backward, scalars, in, i));
      static_assert(sizeof(results) == sizeof(Partials<writes>),
                    "backward must return one gradient for each tensor input that is no constant");
#pragma unroll
      for (int w = 0; w < writes; ++w) out[w][i] = results.of[w];
    }
  }
};
#endif

}  // namespace elementwise
}  // namespace opkit

#undef OPKIT_ELEMENTWISE
#define OPKIT_ELEMENTWISE(Op, forward, ...)                                \
  OPKIT_ELEMENTWISE_PASS(forward, opkit::elementwise::Outputs<Op>)         \
  OPKIT_ELEMENTWISE_LISTS(forward##_lists, opkit::elementwise::Outputs<Op>) \
  OPKIT_IF_BACKWARD(OPKIT_ELEMENTWISE_PASS(__VA_ARGS__, opkit::elementwise::Gradients<Op>))

#ifndef OPKIT_ELEMENTWISE_LISTS  // see lists.cuh
#define OPKIT_ELEMENTWISE_LISTS(symbol, Map)
#endif
