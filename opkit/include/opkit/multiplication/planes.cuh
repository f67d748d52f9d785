// How a tile's channels go between a warpgroup's registers and the planes.
#pragma once

#include <opkit/fragment_products.cuh>
#include <opkit/async_copy.cuh>

#include "problem.cuh"

namespace triangle::fused {

using namespace opkit::fragments;

// 16-bit planes pass through shared memory, where a channel's 64 tokens are one row. The rows lie in the order of
// `shuffled`, as the weights do. A run of 32 channels is two packs a thread.
struct Staging {
  using Plane = bfloat16;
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

template <int Width> struct StagedReader : Staging {
  static constexpr int size = Width * tile_tokens;

  OPKIT_INLINE void start(const Plane* tile) const {
    unrolled<Width / 16>([&](int i) { copy_async(own_pack(i / 2, i % 2), own_place(tile, i / 2, i % 2)); });
  }

  OPKIT_INLINE void read(Pack<Plane, 8> (&halves)[2], int run) const {
    unrolled<2>([&](int half) { load_matrices<true>(halves[half].words, matrix_row(run, half)); });
  }

  // All that `start` was given. The buffer is then free.
  OPKIT_INLINE Packed<Plane, Width> take(const Plane*) const {
    Packed<Plane, Width> values;
    wait_for_copies(), sync_group();
    unrolled<Width / 32>([&](int run) { read(values.runs[run], run); });
    sync_group();
    return values;
  }
};

// Runs must come in the order even, odd: with two buffers, one barrier a run is enough.
struct StagedWriter : Staging {
  static constexpr int size = 2 * run_size;

  OPKIT_INLINE void stage(const Packed<Plane, 32>& values, int run) const {
    unrolled<2>([&](int half) { store_matrices_transposed(matrix_row(run % 2, half), values.runs[0][half].words); });
    sync_group();
  }

  OPKIT_INLINE void flush(const Packed<Plane, 32>&, Plane* tile, int run) const {
    unrolled<2>([&](int i) { Pack<Plane>::load(own_pack(run % 2, i)).store_global(own_place(tile, run, i)); });
  }
};

// In fp32 the eight tokens that a warp has of a channel fill a sector, so they need no staging.
template <int Width> struct DirectPlanes {
  static constexpr int size = 0;
  void* shared;
  int64 plane;

  template <class T> OPKIT_INLINE T* own_place(T* tile, int run, int half, int k) const {
    return tile + (lane_channel() * plane + lane_token(0)) + (32 * run + k) * plane + 8 * half;
  }

  OPKIT_INLINE void start(const float* tile) const {
    const float* const own = tile + threadIdx.x % group_size / 4 * plane + threadIdx.x % 4 * 16;
    unrolled<Width / 32>([&](int run) { prefetch(own + 32 * run * plane); });
  }

  OPKIT_INLINE Packed<float, Width> take(const float* tile) const {
    Packed<float, Width> values;
    unrolled<Width / 16>(
        [&](int i) { values.fill(i / 2, i % 2, [&](int k) { return *own_place(tile, i / 2, i % 2, k); }); });
    return values;
  }

  OPKIT_INLINE void stage(const Packed<float, 32>&, int) const {}

  OPKIT_INLINE void flush(const Packed<float, 32>& values, float* tile, int run) const {
    unrolled<16>([&](int i) { *own_place(tile, run, i % 2, i / 2) = values(0, i % 2, i / 2); });
  }
};

template <int Width> using PlaneReader = select_type<variant::narrow, StagedReader<Width>, DirectPlanes<Width>>;
using PlaneWriter = select_type<variant::narrow, StagedWriter, DirectPlanes<32>>;

}  // namespace triangle::fused
