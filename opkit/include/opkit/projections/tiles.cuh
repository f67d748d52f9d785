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

  // How many tiles the block's first warpgroup takes. No other takes more.
  OPKIT_INLINE unsigned rounds() const { return ((rows - 1) / (64 * groups) - blockIdx.y) / gridDim.y + 1; }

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

// The norm of one of a lane's two tokens.
struct Norm {
  float mean = 0, scale = 1;

  template <class T, int Width> OPKIT_INLINE Norm(const Packed<T, Width>& x, int half, float eps) {
    const auto centred = [&](int run, int k) { return x(run, half, k) - mean; };
    mean = mean_of<Width>(centred);
    if (sizeof(T) == 4) mean += mean_of<Width>(centred);  // so a constant row gives 0, as one of 16 bits does anyway
    scale = rsqrtf(mean_of<Width>([&](int run, int k) { return centred(run, k) * centred(run, k); }) + eps);
  }

  OPKIT_INLINE float operator()(float value) const { return (value - mean) * scale; }
};

struct Norms {
  Norm of[2];

  template <class T, int Width>
  OPKIT_INLINE Norms(const Packed<T, Width>& x, float eps) : of{{x, 0, eps}, {x, 1, eps}} {}

  // `vectors` holds the norm's weight and then its bias.
  template <class T, int Width>
  OPKIT_INLINE Packed<Operand, Width> applied(const Packed<T, Width>& x, const float* vectors) const {
    Packed<Operand, Width> y;
    unrolled<Width / 32>([&](int run) {
      const auto weight = own_values(vectors + 32 * run), bias = own_values(vectors + Width + 32 * run);
      unrolled<2>([&](int half) { y.fill(run, half, [&](int k) { return of[half](x(run, half, k)) * weight[k] + bias[k]; }); });
    });
    return y;
  }
};

// The block's threads start to copy `count` values, a multiple of 8.
OPKIT_INLINE void copy_weights(Operand* shared, const Operand* global, int count) {
  for (int i = 8 * threadIdx.x; i < count; i += 8 * blockDim.x) copy_async(shared + i, global + i);
}

// A warpgroup rounds 64 rows of `Columns` from a weight, as it is stored, into tiles for `Sums::start`. Its rows from
// `end` on count as zeros. Doing this in each block saves the host a launch.
template <int Columns>
OPKIT_INLINE void arrange(Operand* tiles, const AnyView<2>& weight, int first_row, int first_column, int end) {
  constexpr int packs = Columns / 8, rows_at_once = group_size / packs;
  const int own_row = threadIdx.x % group_size / packs, column = threadIdx.x % packs * 8;
  const auto in_packs = [&](auto example) {
    using T = decltype(example);
    const T* const data = static_cast<const T*>(weight.data);
    Pack<T, 8> loaded[64 / rows_at_once] = {};
    unrolled<64 / rows_at_once>([&](int i) {
      const int row = first_row + own_row + i * rows_at_once;
      if (row < end) loaded[i] = Pack<T, 8>::load(data + row * weight.strides[0] + first_column + column);
    });
    unrolled<64 / rows_at_once>([&](int i) {
      const auto rounded = loaded[i].template as<Operand>();
      unrolled<4>([&](int j) {
        Pack<Operand, 2>{rounded.words[j]}.store(tiles + tiled_place(own_row + i * rows_at_once, column + 2 * j, Columns));
      });
    });
  };
  const bool dense = weight.strides[1] == 1 && weight.strides[0] % 8 == 0 && reinterpret_cast<int64>(weight.data) % 16 == 0;
  if (dense && weight.dtype == DType::f32) return in_packs(float{});
  if (dense && weight.dtype == (same_type<Operand, half> ? DType::f16 : DType::bf16)) return in_packs(Operand{});
#pragma unroll 1
  for (int i = threadIdx.x % group_size; i < 64 * Columns; i += group_size) {
    const int row = i / Columns, c = i % Columns;
    tiles[tiled_place(row, c, Columns)] = narrow<Operand>(first_row + row < end ? weight.load(first_row + row, first_column + c) : 0);
  }
}

// Waits until the tensor cores may read all but the `Newest` groups of the block's copies.
template <int Newest = 0> OPKIT_INLINE void wait_for_tiles() {
  wait_for_copies<Newest>(), fence_shared(), __syncthreads();
}

}  // namespace opkit::projections
