// The gradients of up to five Linears' parameters, from sums over tokens that other kernels left in `splits` parts.
//
// `sums` has grad^T x input, with `part_rows` rows for each Linear, and `totals` the sums of grad alone. The input is
// taken before the norm's weight and bias. So the same sums give the terms of the norm's gradients, for each row.
#pragma once

#include <opkit/projections/operand.cuh>

#define OPKIT_LINEAR(i) opkit::AnyView<2> weight_##i, opkit::AnyView<2> grad_weight_##i, opkit::AnyView<1> grad_bias_##i
#define OPKIT_OWN(name) picked(part, name##_0, name##_1, name##_2, name##_3, name##_4)

namespace opkit::projections {

// A block has one row and 32 columns. Its warps share the splits, and are added in order.
OPKIT_KERNEL(projections_gradients, 1024)
(View<const Real, 3> sums, View<const Real, 2> totals, int splits, int width, int part_rows, OPKIT_LINEAR(0),
 OPKIT_LINEAR(1), OPKIT_LINEAR(2), OPKIT_LINEAR(3), OPKIT_LINEAR(4), AnyView<1> norm_weight, AnyView<1> norm_bias,
 View<Real, 3> norm_terms) {
  __shared__ Real shares[2][32][warp_size];
  const int row = blockIdx.x, column = blockIdx.y * warp_size + threadIdx.x;
  Real sum = 0, total = 0;
#pragma unroll 4
  for (int split = threadIdx.y; split < splits; split += blockDim.y) {
    sum += column < width ? sums(split, row, column) : 0;
    total += totals ? totals(split, row) : 0;
  }
  shares[0][threadIdx.y][threadIdx.x] = sum, shares[1][threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (int warp = 1; warp < blockDim.y; ++warp) sum += shares[0][warp][threadIdx.x], total += shares[1][warp][threadIdx.x];

  const int part = min(row / part_rows, 4), own = row - part * part_rows;
  if (const auto grad = OPKIT_OWN(grad_weight)) {
    const Real scaled = sum * value_or(norm_weight, column, 1);
    grad.store(norm_bias ? scaled + total * norm_bias.load(column) : scaled, own, column);
  }
  if (const auto grad = OPKIT_OWN(grad_bias); grad && column == 0) grad.store(total, own);
  if (norm_terms) {
    const Real weight = OPKIT_OWN(weight).load(own, column);
    norm_terms(row, 0, column) = sum * weight, norm_terms(row, 1, column) = total * weight;
  }
}

}  // namespace opkit::projections

#undef OPKIT_OWN
#undef OPKIT_LINEAR
