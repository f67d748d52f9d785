// A norm's weight and bias are folded into the projections that follow it: W' = W diag(weight), b' = b + W bias.
// The large kernels then never see them, and their gradients follow from those of W' and b', with no sum over tokens.
//
// The projections' rows are in one order everywhere: a's p, a's g, b's p, b's g, g_out, p_out.
#pragma once

#include "problem.cuh"

namespace triangle {

struct Affine {
  AnyView<1> weight, bias;

  OPKIT_INLINE Fetched weight_at(int column) const { return weight ? weight.fetch(column) : Fetched::of(1); }
  OPKIT_INLINE Fetched bias_at(int column) const { return bias ? bias.fetch(column) : Fetched::of(0); }
};

struct Projection {
  AnyView<2> weight;
  AnyView<1> bias;
};

struct Row {
  Projection of;
  int index;
  bool is_gate;
};

struct Parameters {
  Affine norm_in;
  Projection p_in, g_in;
  Affine norm_out;
  Projection p_out, g_out;

  OPKIT_INLINE Row row(int index, int width, int hidden) const {
    if (index >= 4 * hidden + width) return {p_out, index - 4 * hidden - width, false};
    if (index >= 4 * hidden) return {g_out, index - 4 * hidden, true};
    const int part = index / hidden, own = part / 2 * hidden + index % hidden;
    if (part % 2) return {g_in, own, true};
    return {p_in, own, false};
  }
};

// A block takes a row. `store(row, column, value)` gets its weights, and then its bias in the column after them.
template <class Store> OPKIT_INLINE void fold(const Parameters& all, int width, int hidden, Store store) {
  const int index = blockIdx.x;
  const bool last = index >= 4 * hidden + width;
  const Row row = all.row(index, width, hidden);
  const Affine norm = last ? all.norm_out : all.norm_in;
  const int columns = last ? hidden : width;
  const Fetched own_bias = row.of.bias ? row.of.bias.fetch(row.index) : Fetched::of(0);
  Real bias = 0;
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    const Fetched weight = row.of.weight.fetch(row.index, column), scale = norm.weight_at(column),
                  shift = norm.bias_at(column);
    bias += weight.value() * shift.value();
    store(index, column, weight.value() * scale.value());
  }
  bias = block_sum(bias);
  if (threadIdx.x == 0) store(index, columns, bias + own_bias.value());
}

// A block takes a column: first those after norm_in, then those after norm_out. The sums are the gradients of the
// folded rows, each with that of its bias in the column after the weights.
OPKIT_INLINE void unfold(const Parameters& all, const Parameters& gradients, View<const Real, 2> y_sums,
                         View<const Real, 2> z_sums, int width, int hidden) {
  const bool last = blockIdx.x >= width;
  const int column = last ? blockIdx.x - width : blockIdx.x, columns = last ? hidden : width;
  const Affine norm = last ? all.norm_out : all.norm_in, of_norm = last ? gradients.norm_out : gradients.norm_in;
  const int outs = 4 * hidden + width;
  const Fetched scale = norm.weight_at(column), shift = norm.bias_at(column);
  Real of_scale = 0, of_shift = 0;
  for (int index = (last ? outs : 0) + threadIdx.x; index < (last ? outs + width : outs); index += blockDim.x) {
    const Real* sums = last ? &z_sums(index - outs, 0) : &y_sums(index, 0);
    const Real of_weight = sums[column], of_bias = sums[columns];
    const Row row = all.row(index, width, hidden);
    const Real weight = row.of.weight.load(row.index, column);
    of_scale += of_weight * weight, of_shift += of_bias * weight;
    const Projection gradient = gradients.row(index, width, hidden).of;
    if (gradient.weight) gradient.weight.store(of_weight * scale.value() + of_bias * shift.value(), row.index, column);
    if (gradient.bias && column == 0) gradient.bias.store(of_bias, row.index);
  }
  of_scale = block_sum(of_scale), of_shift = block_sum(of_shift);
  if (threadIdx.x == 0 && of_norm.weight) of_norm.weight.store(of_scale, column);
  if (threadIdx.x == 0 && of_norm.bias) of_norm.bias.store(of_shift, column);
}

}  // namespace triangle

// The twelve parameters, or their gradients, as kernel arguments and then as Parameters.
#define TRIANGLE_PAIR(rank, name) opkit::AnyView<rank> name##_weight, opkit::AnyView<1> name##_bias
#define TRIANGLE_ARGUMENTS(of)                                                           \
  TRIANGLE_PAIR(1, of##norm_in), TRIANGLE_PAIR(2, of##p_in), TRIANGLE_PAIR(2, of##g_in), \
      TRIANGLE_PAIR(1, of##norm_out), TRIANGLE_PAIR(2, of##p_out), TRIANGLE_PAIR(2, of##g_out)
#define TRIANGLE_BOTH(name) {name##_weight, name##_bias}
#define TRIANGLE_PARAMETERS(of)                                                                                \
  triangle::Parameters {                                                                                       \
    TRIANGLE_BOTH(of##norm_in), TRIANGLE_BOTH(of##p_in), TRIANGLE_BOTH(of##g_in), TRIANGLE_BOTH(of##norm_out), \
        TRIANGLE_BOTH(of##p_out), TRIANGLE_BOTH(of##g_out)                                                     \
  }
