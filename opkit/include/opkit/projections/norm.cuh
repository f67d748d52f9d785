// The norm before cuBLAS's products, and its backward after them. Behind a plain pointer, rows are contiguous.
#pragma once

#include <opkit/projections/rows.cuh>

namespace opkit::projections {

OPKIT_KERNEL(projections_normalize)
(int64 rows, int width, const Storage* x, const Real* weight, const Real* bias, Operand* y, Real eps) {
  const Row row(width);
  if (row.index >= rows) return;
  const NormedRow normed(x, row, eps);
  row.each([&](int c) { return normed(c) * (weight ? weight[c] : 1) + (bias ? bias[c] : 0); },
           [&](int c, Real value) { y[row.index * width + c] = narrow<Operand>(value); });
}

// `with_ones` gets the normalised rows and then ones, so that a product with it also sums a bias's gradient.
OPKIT_KERNEL(projections_normalize_backward)
(int64 rows, int width, const Storage* x, const Real* weight, const Operand* grad_y, const Storage* carried,
 Storage* grad_x, Operand* with_ones, int pitch, Real eps) {
  const Row row(width);
  if (row.index >= rows) return;
  const NormedRow normed(x, row, eps);
  if (with_ones)
    Row(pitch).each([&](int c) { return c < width ? normed(c) : 1; },
                    [&](int c, Real value) { with_ones[row.index * pitch + c] = narrow<Operand>(value); });
  if (!grad_x) return;
  const int64 start = row.index * width;
  const auto scaled = [&](int c) { return widen(grad_y[start + c]) * (weight ? weight[c] : 1); };
  const Real mean = row.mean(scaled), along = row.mean([&](int c) { return scaled(c) * normed(c); });
  row.each(
      [&](int c) {
        return normed.scale * (scaled(c) - mean - normed(c) * along) + (carried ? widen(carried[start + c]) : 0);
      },
      [&](int c, Real value) { grad_x[start + c] = narrow<Storage>(value); });
}

}  // namespace opkit::projections
