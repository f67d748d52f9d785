// A warpgroup's share of a weight's gradient: left^T x right, summed over tokens, and the sums of left alone.
#pragma once

#include <opkit/fragments.cuh>

namespace opkit::projections {

template <int Rows, int Columns> struct OuterSums {
  fragments::Sums<Columns> sums[Rows / 64] = {};
  float totals[4] = {};  // mma.cuh's `c`, whose column m is for the rows from 64 m on

  // Both lie in shared memory as chunks of `Count` tokens and 64 channels, with values at `wide_swizzled`.
  template <int Count, class T> OPKIT_INLINE void add(const T* left, const T* right) {
    using fragments::unrolled;
    const unsigned lane = threadIdx.x % warp_size, warp = threadIdx.x % group_size / warp_size;
    const T* const own = left + wide_swizzled(lane / 16 * 8 + lane % 8, 16 * warp + lane / 8 % 2 * 8);
    unrolled<Rows / 64>([&](int m) {
      const unsigned ones = lane / 4 == m ? narrow_pair<T>(1, 1) : 0;
      unsigned a[Count / 32][2][4];
      unrolled<Count / 16>([&](int step) {
        load_matrices<true>(a[step / 2][step % 2], own + (m * Count + 16 * step) * 64);
        mma_16<T>(totals, a[step / 2][step % 2], {ones, ones});
      });
      unrolled<Count / 32>([&](int i) { pin(a[i]); });
      sums[m].pin_all(), fence_registers();
      unrolled<Columns / 64>([&](int n) {
        const auto tile = WideTile<T>::at(right + n * Count * 64);
        unrolled<Count / 16>(
            [&](int step) { start_wide_product<true>(sums[m].tiles[n], a[step / 2][step % 2], tile, step, true); });
      });
      commit_products(), sums[m].finish();
    });
  }

  // Into rows of an even `pitch`. `column`, if there is one, gets the sums of left.
  OPKIT_INLINE void store(float* corner, float* column, int pitch) const {
    using fragments::unrolled;
    const int t = threadIdx.x % 4;
    unrolled<Rows / 32>([&](int i) {
      const int m = i / 2, half = i % 2, row = (64 * m + fragments::lane_token(half)) * pitch;
      unrolled<Columns / 8>([&](int n) {
        const float(&c)[4] = sums[m].tiles[n / 8][n % 8];
        Pack<float, 2>{c[2 * half], c[2 * half + 1]}.store(corner + row + 8 * n + 2 * t);
      });
      if (column && t == m / 2) column[row] = totals[2 * half + m % 2];
    });
  }
};

}  // namespace opkit::projections
