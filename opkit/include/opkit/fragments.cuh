// The channels of 64 tokens in a warpgroup's registers, and their products with weights in shared memory.
//
// A lane holds the tokens g and g + 8 of its warp's 16, and of every 32 channels the eight from 8t on: one 16-byte
// access. The tensor cores number those eight 2t, 2t + 1, 2t + 8, ..., so the weights are stored in the order of
// `shuffled`, and no value ever moves between lanes.
#pragma once

#include <opkit/custom.cuh>
#include <opkit/warpgroup.cuh>

namespace opkit::fragments {

// It is its own inverse.
OPKIT_INLINE constexpr unsigned shuffled(unsigned channel) {
  return (channel & ~0x1eu) | (channel & 0x6) << 2 | (channel & 0x18) >> 2;
}

// Where a weight lies in a matrix of 64 x 64 tiles that has so many `columns`.
OPKIT_INLINE constexpr unsigned tiled_place(unsigned row, unsigned column, unsigned columns) {
  const unsigned tile = row / 64 * (columns / 64) + column / 64;
  return tile * wide_tile_size + wide_swizzled(shuffled(row % 64), shuffled(column % 64));
}

OPKIT_INLINE int lane_channel() { return threadIdx.x % 4 * 8; }
OPKIT_INLINE int lane_token(int half) {
  return threadIdx.x % group_size / warp_size * 16 + threadIdx.x % warp_size / 4 + 8 * half;
}

template <int Count, class Step> OPKIT_INLINE void unrolled(Step step) {
#pragma unroll
  for (int i = 0; i < Count; ++i) step(i);
}

// The mean over the channels of `term(run, k)`.
template <int Width, class Term> OPKIT_INLINE float mean_of(Term term) {
  float totals[2] = {};
  unrolled<Width / 4>([&](int i) { totals[i % 2] += term(i / 8, i % 8); });
  return warp_sum<4>(totals[0] + totals[1]) * (1.f / Width);
}

template <class T, int Width> struct Packed {
  Pack<T, 8> runs[Width / 32][2];

  OPKIT_INLINE float operator()(int run, int half, int k) const { return runs[run][half][k]; }

  template <class Value> OPKIT_INLINE void fill(int run, int half, Value value) {
    float values[8];
    unrolled<8>([&](int k) { values[k] = value(k); });
    runs[run][half] = Pack<T, 8>::of(values);
  }

  OPKIT_INLINE void load(int half, const T* row, bool exists = true) {
    unrolled<Width / 32>([&](int run) {
      runs[run][half] = Pack<T, 8>{};
      if (exists) runs[run][half] = Pack<T, 8>::load(row + 32 * run + lane_channel());
    });
  }

  OPKIT_INLINE void store(int half, T* row) const {
    unrolled<Width / 32>([&](int run) { runs[run][half].store_global(row + 32 * run + lane_channel()); });
  }
};

template <int Width> struct Sums {
  float tiles[Width / 64][8][4];

  OPKIT_INLINE float operator()(int run, int half, int k) const {
    return tiles[run / 2][run % 2 * 4 + k / 2][2 * half + k % 2];
  }

  // Starts to multiply by a matrix of tiles whose rows are these channels, or with RowsAreDepths those of `a`.
  template <bool RowsAreDepths = false, class T, int Depth>
  OPKIT_INLINE void start(const Packed<T, Depth>& a, WideTile<T> weights, bool adds = false) {
    unsigned fragments[Depth / 32][2][4];
    unrolled<Depth / 4>([&](int i) { fragments[i / 8][i / 4 % 2][i % 4] = a.runs[i / 8][i % 2].words[i % 8 / 2]; });
    unrolled<Depth / 32>([&](int run) { pin(fragments[run]); });
    pin_all(), fence_registers();
    unrolled<Width / 64>([&](int n) {
      unrolled<Depth / 16>([&](int step) {
        const int tile = RowsAreDepths ? step / 4 * (Width / 64) + n : n * (Depth / 64) + step / 4;
        start_wide_product<RowsAreDepths>(tiles[n], fragments[step / 2][step % 2], weights + tile, step % 4,
                                          adds || step > 0);
      });
    });
    commit_products();
  }

  OPKIT_INLINE void finish() { wait_for_products(), pin_all(); }
  OPKIT_INLINE void pin_all() {
    unrolled<Width / 64>([&](int n) { pin(tiles[n]); });
  }
};

}  // namespace opkit::fragments
