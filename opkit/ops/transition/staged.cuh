// The steps between cuBLAS's products, for any width and dtype. A warp takes a row.
// Behind a plain pointer, rows are contiguous.
#pragma once

#include <opkit/projections/rows.cuh>

#include "activation.cuh"

namespace transition {

OPKIT_KERNEL(transition_normalize)
(int64 rows, int width, const Storage* x, AnyView<1> weight, AnyView<1> bias, AnyView<2> y, Real eps) {
  const Row row(width);
  if (row.index >= rows) return;
  const NormedRow normed(x, row, eps);
  row.each([&](int c) { return normed(c) * value_or(weight, c, 1) + value_or(bias, c, 0); },
           [&](int c, Real value) { y.store(value, row.index, c); });
}

// Stores each activation, and then calls `use(row, column, activation)`.
template <class Use>
OPKIT_INLINE void activate(int64 rows, int hidden, const View<const Real, 2>& projected, const AnyView<1>& bias,
                           const AnyView<2>& activations, bool gated, Use use) {
  const Row row(hidden);
  if (row.index >= rows) return;
  const auto read = [&](int h) {
    const Real up = projected(row.index, h) + value_or(bias, h, 0), gate = gated ? projected(row.index, hidden + h) : 0;
    return Activation{gated, up, gate, sigmoid(gate)};
  };
  row.each(read, [&](int h, Activation activation) {
    activations.store(activation.value(), row.index, h);
    use(row.index, h, activation);
  });
}

OPKIT_KERNEL(transition_activate)
(int64 rows, int hidden, View<const Real, 2> projected, AnyView<1> bias, AnyView<2> activations, int gated) {
  activate(rows, hidden, projected, bias, activations, gated, [](int64, int, Activation) {});
}

OPKIT_KERNEL(transition_activate_backward)
(int64 rows, int hidden, View<const Real, 2> projected, AnyView<1> bias, AnyView<2> activations, int gated,
 const Real* grad_hidden, AnyView<2> grad_projected) {
  activate(rows, hidden, projected, bias, activations, gated, [&](int64 row, int h, Activation activation) {
    const Real grad = grad_hidden[row * hidden + h];
    grad_projected.store(grad * activation.up_slope(), row, h);
    if (gated) grad_projected.store(grad * activation.gate_slope(), row, hidden + h);
  });
}

OPKIT_KERNEL(transition_finish)
(int64 rows, int width, const Real* product, AnyView<1> bias, View<const Storage, 2> residual, View<Storage, 2> out) {
  const Row row(width);
  if (row.index >= rows) return;
  const auto kept = [&](int c) { return residual ? residual.load(row.index, c) : 0; };
  row.each([&](int c) { return product[row.index * width + c] + value_or(bias, c, 0) + kept(c); },
           [&](int c, Real value) { out.store(value, row.index, c); });
}

// It leaves the terms of the weight's gradient in `grad_y`.
OPKIT_KERNEL(transition_normalize_backward)
(int64 rows, int width, const Storage* x, AnyView<1> weight, Real* grad_y, View<const Storage, 2> residual,
 View<Storage, 2> grad_x, Real eps) {
  const Row row(width);
  if (row.index >= rows) return;
  const NormedRow normed(x, row, eps);
  Real* const own = grad_y + row.index * width;
  const auto scaled = [&](int c) { return own[c] * value_or(weight, c, 1); };
  const Real mean = row.mean(scaled), along = row.mean([&](int c) { return scaled(c) * normed(c); });
  const auto kept = [&](int c) { return residual ? residual.load(row.index, c) : 0; };
  row.each([&](int c) { return normed.scale * (scaled(c) - mean - normed(c) * along) + kept(c); },
           [&](int c, Real value) {
             if (grad_x) grad_x.store(value, row.index, c);
             own[c] *= normed(c);
           });
}

}  // namespace transition
