// The row-wise family. An op gives a struct with
//   template <class Row, class Values> __device__ static void forward(Row& row, Values& v)
// and the same for backward. `row` reduces over the columns (rowwise/row.cuh); `v` holds the scalars and the
// per-row values. `config` comes from the prelude that opkit generates from mod.py.
#pragma once

#include <opkit/rowwise/across.cuh>
#include <opkit/rowwise/along.cuh>

namespace opkit::rowwise {

template <class Op> struct Forward : config::Forward {
  template <class Row> OPKIT_INLINE static void apply(Row& row, Values& values) { Op::forward(row, values); }
};

#if OPKIT_HAS_BACKWARD
template <class Op> struct Backward : config::Backward {
  template <class Row> OPKIT_INLINE static void apply(Row& row, Values& values) { Op::backward(row, values); }
};
#endif

template <class Pass> OPKIT_INLINE void run(const Call<Pass>& call) {
  if constexpr (!config::across) Along<Pass, config::held>::run(call);
  else if constexpr (Pass::column_sums == 0) Across<Pass>::run(call);
}

}  // namespace opkit::rowwise

#define OPKIT_ROWWISE_ENTRY(symbol, Pass)                                                                      \
  extern "C" __global__ void __launch_bounds__(Pass::most_threads, Pass::least_blocks) OPKIT_SYMBOL(symbol)(   \
      const __grid_constant__ opkit::Slots<Pass::slots> slots, const opkit::config::Scalars scalars,           \
      opkit::config::Real* scratch, int stage, const __grid_constant__ opkit::rowwise::Rows<Pass::slots> layout) { \
    if constexpr (OPKIT_IS_BUILT(symbol)) opkit::rowwise::run<Pass>({slots, scalars, layout, scratch, stage}); \
  }

#define OPKIT_ROWWISE_COLUMNS(symbol, S)                                                  \
  extern "C" __global__ void __launch_bounds__(1024) OPKIT_SYMBOL(symbol)(                \
      const __grid_constant__ opkit::Slots<2 * (S)> slots,                                \
      const __grid_constant__ opkit::rowwise::ColumnSums<S> layout) {                     \
    opkit::rowwise::finish_columns<S>(slots, layout);                                     \
  }

#define OPKIT_ROWWISE_BACKWARD(Op, backward)                  \
  OPKIT_ROWWISE_ENTRY(backward, opkit::rowwise::Backward<Op>) \
  OPKIT_ROWWISE_COLUMNS(backward##_columns, opkit::config::column_gradients)

// The backward symbol follows, where the op has a gradient.
#define OPKIT_ROWWISE(Op, forward, ...)                     \
  OPKIT_ROWWISE_ENTRY(forward, opkit::rowwise::Forward<Op>) \
  OPKIT_IF_BACKWARD(OPKIT_ROWWISE_BACKWARD(Op, __VA_ARGS__))
