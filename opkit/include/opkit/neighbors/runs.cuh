// Sums of the pairs' gradients.
#pragma once

#include <opkit/neighbors/geometry.cuh>

namespace opkit::neighbors {

// Adds each lane's values to its `row` of `totals`, unless that is negative. Neighbouring lanes mostly share their row,
// so each such run is summed before it is added. The whole warp takes part.
template <int N> OPKIT_INLINE void add_by_runs(Real* totals, int row, Real (&values)[N]) {
  const int lane = threadIdx.x % warp_size;
  const bool leads = row != __shfl_up_sync(~0u, row, 1) || lane == 0;
  const unsigned later_leaders = __ballot_sync(~0u, leads) >> lane >> 1;
  const int run = later_leaders ? __ffs(later_leaders) : warp_size - lane;
#pragma unroll
  for (int k = 0; k < N; ++k) {
#pragma unroll
    for (int step = 1; step < warp_size; step *= 2) {
      const Real other = __shfl_down_sync(~0u, values[k], step);
      if (step < run) values[k] += other;
    }
    if (leads && row >= 0) atomicAdd(totals + N * int64(row) + k, values[k]);
  }
}

// Stores the sum of the threads' matrices as the block's part of `parts` [blocks, 3, 3].
OPKIT_INLINE void store_block_sums(Real* parts, const Real (&matrix)[3][3]) {
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const Real total = block_sum(matrix[i / 3][i % 3]);
    if (threadIdx.x == 0) parts[9 * blockIdx.x + i] = total;
  }
}

}  // namespace opkit::neighbors
