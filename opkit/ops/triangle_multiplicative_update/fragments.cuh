// The norm of a tile's channels in a warpgroup's registers, and their way to and from the planes. The rows of staged
// planes lie in the order of `shuffled`, as the weights do.
#pragma once

#include <opkit/async_copy.cuh>
#include <opkit/fragments.cuh>

#include "problem.cuh"

namespace triangle::fused {

using namespace opkit::fragments;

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
