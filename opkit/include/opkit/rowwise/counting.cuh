// Counts an op's reductions where cuda_kernel.py has no REDUCTIONS. The prelude of a probe includes this. Its kernels
// never run: the compiler folds each count to a constant, which leaves one comment in the PTX for Python to read.
#pragma once

#include <opkit/rowwise.cuh>

namespace opkit::rowwise {

// Has the methods of Row. Its results come from memory, so that the compiler cannot decide a condition on one.
template <class Pass> struct CountingRow {
  const Real* unknown;
  int reductions = 0;

  template <class F> OPKIT_INLINE Real sum(F) { return reduce<Real>(); }
  template <class F> OPKIT_INLINE Real mean(F) { return reduce<Real>(); }
  template <class... F> OPKIT_INLINE Sums<sizeof...(F)> sums(F...) { return reduce<Sums<sizeof...(F)>>(); }
  template <class... F> OPKIT_INLINE Sums<sizeof...(F)> means(F... f) { return sums(f...); }
  template <class F> OPKIT_INLINE Real max(F) { return reduce<Real>(); }
  template <class F> OPKIT_INLINE Real min(F) { return reduce<Real>(); }
  template <class F> OPKIT_INLINE Moments moments(F) { return reduce<Moments>(); }
  template <class F> OPKIT_INLINE Exponentials exponentials(F) { return reduce<Exponentials>(); }
  template <class F> OPKIT_INLINE void each(F) {}
  OPKIT_INLINE auto at(int64 column) const { return Pass::Element::of(unknown, column); }
  OPKIT_INLINE Real rounded(Real x) const { return x; }

  template <class Result> OPKIT_INLINE Result reduce() {
    return *reinterpret_cast<const Result*>(unknown + config::state_words * reductions++);
  }
};

// A count that is not constant leaves several comments, and one that is too large leaves none.
template <int Backward, int Candidate> OPKIT_INLINE void announce(int reductions) {
  if (reductions == Candidate) asm volatile("// opkit reductions %0 %1" ::"n"(Backward), "n"(Candidate));
  if constexpr (Candidate > 0) announce<Backward, Candidate - 1>(reductions);
}

template <class Pass> OPKIT_INLINE void count(const void* values, const Real* unknown) {
  auto own = *static_cast<const typename Pass::Values*>(values);
  CountingRow<Pass> row{unknown};
  Pass::apply(row, own);
  announce<Pass::backward, config::most_counted>(row.reductions);
}

}  // namespace opkit::rowwise

#define OPKIT_ROWWISE_PROBE(symbol, Pass)                                                                   \
  extern "C" __global__ void OPKIT_SYMBOL(symbol)(const void* values, const opkit::config::Real* unknown) { \
    opkit::rowwise::count<Pass>(values, unknown);                                                           \
  }

#undef OPKIT_ROWWISE
#define OPKIT_ROWWISE(Op, forward, ...)                     \
  OPKIT_ROWWISE_PROBE(forward, opkit::rowwise::Forward<Op>) \
  OPKIT_IF_BACKWARD(OPKIT_ROWWISE_PROBE(__VA_ARGS__, opkit::rowwise::Backward<Op>))
