// A tile's channels in a warpgroup's registers, and their ways to and from memory and the tensor cores.
//
// A lane holds the tokens g and g + 8 of its warp's 16, and of every 32 channels the eight from 8t on: one 16-byte
// access. The tensor cores number those eight 2t, 2t + 1, 2t + 8, ..., so the weights and the rows of staged planes are
// stored in the order of `shuffled`, and no value ever moves between lanes.
#pragma once

#include <opkit/async_copy.cuh>
#include <opkit/warpgroup.cuh>

#include "problem.cuh"

namespace triangle::fused {

// It is its own inverse.
OPKIT_INLINE constexpr unsigned shuffled(unsigned channel) {
  return (channel & ~0x1eu) | (channel & 0x6) << 2 | (channel & 0x18) >> 2;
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
  template <bool RowsAreDepths = false, int Depth>
  OPKIT_INLINE void start(const Packed<Operand, Depth>& a, WideTile<Operand> weights, bool adds = false) {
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

template <int Width> struct Normed : Packed<Operand, Width> {
  float scales[2];

  template <class T> OPKIT_INLINE Normed(const Packed<T, Width>& raw, const Token (&tokens)[2], float eps) {
    unrolled<2>([&](int half) {
      const float mean = mean_of<Width>([&](int run, int k) { return raw(run, half, k); });
      const auto centered = [&](int run, int k) { return raw(run, half, k) - mean; };
      const float variance = mean_of<Width>([&](int run, int k) { return centered(run, k) * centered(run, k); });
      scales[half] = tokens[half].exists ? rsqrtf(variance + eps) : 0;
      unrolled<Width / 32>(
          [&](int run) { this->fill(run, half, [&](int k) { return centered(run, k) * scales[half]; }); });
    });
  }

  // Of the raw values, from that of the normalised ones.
  template <class T> OPKIT_INLINE Packed<T, Width> gradient(const Sums<Width>& of_normed) const {
    Packed<T, Width> result;
    unrolled<2>([&](int half) {
      const NormSlope slope{
          scales[half], mean_of<Width>([&](int run, int k) { return of_normed(run, half, k); }),
          mean_of<Width>([&](int run, int k) { return of_normed(run, half, k) * (*this)(run, half, k); })};
      unrolled<Width / 32>([&](int run) {
        result.fill(run, half, [&](int k) { return slope(of_normed(run, half, k), (*this)(run, half, k)); });
      });
    });
    return result;
  }

  // With 32 more channels, of which the first is 1: a product with them also sums the gradient of a bias.
  OPKIT_INLINE void store_with_one(int half, Operand* row) const {
    Packed<Operand, 32> one;
    one.fill(0, half, [](int k) { return lane_channel() + k == 0; });
    this->store(half, row), one.store(half, row + Width);
  }
};

// Planes pass through shared memory, where a channel's 64 tokens are one row. A run of 32 channels is two packs a
// thread.
struct Staging {
  static constexpr int run_size = 32 * tile_tokens;
  Plane* shared;
  int64 plane;

  OPKIT_INLINE static unsigned own_row() { return threadIdx.x % group_size / 8; }
  OPKIT_INLINE Plane* own_pack(int run, int i) const {
    return shared + run * run_size + i * (run_size / 2) + wide_swizzled(own_row(), threadIdx.x % 8 * 8);
  }
  template <class T> OPKIT_INLINE T* own_place(T* tile, int run, int i) const {
    return tile + (shuffled(own_row()) * plane + threadIdx.x % 8 * 8) + (32 * run + shuffled(16 * i)) * plane;
  }
  OPKIT_INLINE Plane* matrix_row(int run, int half) const {
    return shared + run * run_size + wide_swizzled(threadIdx.x % warp_size, lane_token(half) / 8 * 8);
  }
};

template <int Width> struct PlaneReader : Staging {
  static constexpr int size = Width * tile_tokens;

  OPKIT_INLINE void start(const Plane* tile) const {
    unrolled<Width / 16>([&](int i) { copy_async(own_pack(i / 2, i % 2), own_place(tile, i / 2, i % 2)); });
  }

  OPKIT_INLINE void read(Pack<Plane, 8> (&halves)[2], int run) const {
    unrolled<2>([&](int half) { load_matrices<true>(halves[half].words, matrix_row(run, half)); });
  }
};

// Runs must come in the order even, odd: with two buffers, one barrier a run is enough.
struct PlaneWriter : Staging {
  static constexpr int size = 2 * run_size;

  OPKIT_INLINE void stage(const Pack<Plane, 8> (&halves)[2], int run) const {
    unrolled<2>([&](int half) { store_matrices_transposed(matrix_row(run % 2, half), halves[half].words); });
    sync_group();
  }

  OPKIT_INLINE void flush(Plane* tile, int run) const {
    unrolled<2>([&](int i) { Pack<Plane>::load(own_pack(run % 2, i)).store_global(own_place(tile, run, i)); });
  }
};

}  // namespace triangle::fused
