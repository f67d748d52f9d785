// What a reduction carries. `of(visit)` makes the state of some values, where visit(use) calls use(value) for each;
// `merge` joins two states. A default state is that of no values.
#pragma once

#include <opkit/operand.cuh>

namespace opkit {

// exp, as exactly as the op's dtype can show: a 16-bit result hides the error of the two-instruction form.
OPKIT_INLINE config::Real stored_exp(config::Real x) { return sizeof(Stored) == 2 ? fast_exp(x) : exp(x); }

}  // namespace opkit

namespace opkit::rowwise {

using config::Real;

template <int N> struct Sums {
  static constexpr bool commutes = true;
  Real values[N] = {};

  OPKIT_INLINE Real operator[](int i) const { return values[i]; }

  template <class Visit> OPKIT_INLINE static Sums of(Visit visit) {
    Sums total;
    visit([&](const Sums& one) { total = merge(total, one); });
    return total;
  }

  OPKIT_INLINE static Sums merge(Sums a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a.values[i] += b.values[i];
    return a;
  }
};

struct Largest {
  static constexpr bool commutes = true;
  Real value = -infinity<Real>();

  template <class Visit> OPKIT_INLINE static Largest of(Visit visit) {
    Largest most;
    visit([&](Real one) { most = merge(most, {one}); });
    return most;
  }

  OPKIT_INLINE static Largest merge(const Largest& a, const Largest& b) { return {maximum(a.value, b.value)}; }
};

// A softmax's maximum and sum in one pass: a sum is scaled down whenever it meets a larger maximum.
struct Exponentials {
  static constexpr bool commutes = false;  // a fused multiply-add rounds its two products differently
  Real top = -infinity<Real>(), total = 0;

  OPKIT_INLINE static Real shift(Real top) { return isinf(top) ? 0 : top; }

  template <class Visit> OPKIT_INLINE static Exponentials of(Visit visit) {
    const Real top = Largest::of(visit).value, by = shift(top);
    Real total = 0;
    visit([&](Real one) { total += stored_exp(one - by); });
    return {top, total};
  }

  OPKIT_INLINE static Exponentials merge(const Exponentials& a, const Exponentials& b) {
    const Real top = Largest::merge({a.top}, {b.top}).value, by = shift(top);
    return {top, a.total * stored_exp(a.top - by) + b.total * stored_exp(b.top - by)};
  }
};

// The count, the mean, and the sum of squared distances from it. No square of a value itself is ever taken, so a
// large mean costs no accuracy, and a constant row gives its value and 0 exactly.
struct Spread {
  static constexpr bool commutes = false;
  Real count = 0, mean = 0, squares = 0;

  template <class Visit> OPKIT_INLINE static Spread of(Visit visit) {
    int count = 0;
    Real sum = 0, residue = 0, squares = 0;
    visit([&](Real one) { ++count, sum += one; });
    const Real share = fast_reciprocal(Real(max(count, 1))), guess = sum * share;
    visit([&](Real one) { residue += one - guess, squares += (one - guess) * (one - guess); });
    return corrected(Real(count), share, guess, residue, squares);
  }

  // From the sums of the distances to a `guess` at the mean, and of their squares. `share` is 1 / count.
  OPKIT_INLINE static Spread corrected(Real count, Real share, Real guess, Real residue, Real squares) {
    const Real mean = isfinite(guess) ? guess + residue * share : guess;
    return {count, mean, maximum(squares - residue * share * residue, Real(0))};
  }

  OPKIT_INLINE static Spread merge(const Spread& a, const Spread& b) {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    const Real count = a.count + b.count, gap = b.mean - a.mean, shift = gap * b.count * fast_reciprocal(count);
    return {count, a.mean + (isfinite(gap) ? shift : b.mean), a.squares + b.squares + gap * shift * a.count};
  }
};

template <class State> struct Words {
  static constexpr int count = sizeof(State) / sizeof(Real);
  static_assert(count <= config::state_words, "row.sums and row.means take at most four functions");
  Real of[count];

  OPKIT_INLINE static Words from(const State& state) { return reinterpret_cast<const Words&>(state); }
  OPKIT_INLINE State state() const { return reinterpret_cast<const State&>(*this); }
};

// Merges across each aligned group of `lanes` (a power of two, up to 32). All of a group get the same bits.
template <class State> OPKIT_INLINE State across_lanes(State state, int lanes) {
  const auto shuffled = [&](auto shuffle) {
    auto words = Words<State>::from(state);
#pragma unroll
    for (int i = 0; i < words.count; ++i) words.of[i] = shuffle(words.of[i]);
    return words.state();
  };
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    if (distance < lanes)
      state = State::merge(state, shuffled([&](Real x) { return __shfl_xor_sync(~0u, x, distance); }));
  if constexpr (!State::commutes) state = shuffled([&](Real x) { return __shfl_sync(~0u, x, 0, lanes); });
  return state;
}

}  // namespace opkit::rowwise
