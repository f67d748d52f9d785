// How the warpgroups of a fused kernel walk over the rows of contiguous matrices, 64 tokens at a time. The grid's y
// shares out the tiles. Its x is for slices of the weights, whose blocks run side by side and so share a tile in L2.
#pragma once

#include <opkit/async_copy.cuh>
#include <opkit/fragments.cuh>
#include <opkit/projections/operand.cuh>

namespace opkit::projections {

using namespace fragments;

// A lane's two tokens.
struct Tokens {
  int first, rows, groups;

  // The first tile, where so many of a block's warpgroups take tiles.
  OPKIT_INLINE static Tokens of_group(int rows, int groups) {
    return {int((blockIdx.y * groups + threadIdx.x / group_size) * 64 + lane_token(0)), rows, groups};
  }
  OPKIT_INLINE Tokens next() const { return {int(first + gridDim.y * groups * 64), rows, groups}; }

  OPKIT_INLINE bool has(int half) const { return first + 8 * half < rows; }
  OPKIT_INLINE bool group_has_any() const { return first - lane_token(0) < rows; }
  OPKIT_INLINE bool block_has_any() const { return first - lane_token(0) - int(threadIdx.x / group_size * 64) < rows; }

  template <class T> OPKIT_INLINE T* row(T* matrix, int pitch, int half) const {
    return matrix + int64(first + 8 * half) * pitch;
  }

  template <int Width, class T> OPKIT_INLINE Packed<T, Width> load(const T* matrix, int pitch) const {
    Packed<T, Width> values;
    unrolled<2>([&](int half) { values.load(half, row(matrix, pitch, half), has(half)); });
    return values;
  }

  template <class T, int Width> OPKIT_INLINE void store(const Packed<T, Width>& values, T* matrix, int pitch) const {
    unrolled<2>([&](int half) {
      if (has(half)) values.store(half, row(matrix, pitch, half));
    });
  }

  // Into L2. Two of the four lanes that share the tokens take each.
  template <int Width, class T> OPKIT_INLINE void prefetch(const T* matrix, int pitch) const {
    constexpr int line = 64 / sizeof(T);  // DRAM is read in pairs of sectors
    const int half = threadIdx.x / 2 % 2;
    if (!has(half)) return;
    const T* const own = row(matrix, pitch, half) + threadIdx.x % 2 * line;
    unrolled<Width / line / 2>([&](int i) { opkit::prefetch(own + 2 * i * line); });
  }
};

// A lane's 8 values of the run that starts at `vector`.
OPKIT_INLINE Pack<float, 8> own_values(const float* vector) { return Pack<float, 8>::load(vector + lane_channel()); }

// The block's threads start to copy `count` values, a multiple of 8.
OPKIT_INLINE void copy_weights(Operand* shared, const Operand* global, int count) {
  for (int i = 8 * threadIdx.x; i < count; i += 8 * blockDim.x) copy_async(shared + i, global + i);
}

// Waits until the tensor cores may read all but the `Newest` groups of the block's copies.
template <int Newest = 0> OPKIT_INLINE void wait_for_tiles() {
  wait_for_copies<Newest>(), fence_shared(), __syncthreads();
}

}  // namespace opkit::projections
