// The gradients of p_in's and g_in's folded weights, on Hopper. Working the projections out again is faster than writing
// their gradients for cuBLAS to read. Here channels are the rows of the sums and tokens their columns, as in the planes.
//
// A block has one factor, and each of its warpgroups a run of 32 channels, whose p are a lane's first half and whose g
// are its second.
#pragma once

#include "fused.cuh"

namespace triangle::fused {

struct InputSums {
  static constexpr int groups = hidden / 32, threads = groups * group_size, stages = 5;
  struct Stage {
    Operand y[y_piece];
    Plane gradients[z_piece];
  };
  struct Memory {
    Operand weights[groups][y_piece];
    Stage ring[stages];
    float masks[stages][tile_tokens];
  };
  const Plane *grad_a, *grad_b;
  const Operand* normed;
  const float* masks;
  int tiles, side;

  // The channel of the run whose p and g a lane has.
  OPKIT_INLINE static int own_channel() { return shuffled(threadIdx.x % group_size / 4); }

  // Copies the run's piece with its rows in that order, and its columns in the order of y's.
  OPKIT_INLINE static void arrange(const Operand* piece, Operand* arranged) {
    unrolled<width / 16>([&](int i) {
      const int run = i / 2, half = i % 2, column = 32 * run + lane_channel();
      Pack<Operand, 8> values;
      unrolled<4>([&](int j) {
        const unsigned place = tiled_place(32 * half + own_channel(), column + 2 * j, width);
        values.words[j] = Pack<Operand, 2>::load(piece + place).words[0];
      });
      values.store(arranged + column / 64 * wide_tile_size + wide_swizzled(lane_token(half), column % 64));
    });
  }

  OPKIT_INLINE StagedReader<32> reader(Stage& stage) const {
    return {stage.gradients + threadIdx.x / group_size * Staging::run_size, side * side};
  }

  // The last tiles come first, since they may still be in L2.
  OPKIT_INLINE void fetch(Memory& memory, int turn) const {
    if (const int tile = tiles - 1 - int(blockIdx.y + turn * gridDim.y); tile >= 0) {
      Stage& stage = memory.ring[turn % stages];
      unrolled<y_piece / 8 / threads>([&](int i) {
        const int place = 8 * (threadIdx.x + i * threads), token = place / width, column = place % width;
        copy_async(stage.y + column / 64 * wide_tile_size + wide_swizzled(token, column % 64),
                   normed + int64(tile) * y_piece + place);
      });
      const Plane* const planes = (blockIdx.x ? grad_b : grad_a) + Tile(tile, side).in_planes(hidden, side);
      reader(stage).start(planes + threadIdx.x / group_size * 32 * reader(stage).plane);
      if (threadIdx.x < tile_tokens / 4)
        copy_async(memory.masks[turn % stages] + 4 * threadIdx.x, masks + int64(tile) * tile_tokens + 4 * threadIdx.x);
    }
    commit_copies();
  }

  OPKIT_INLINE void operator()(const Operand* weights, const float* biases, float* sums) const {
    Memory& memory = *dynamic_shared<Memory>();
    const int group = warp_index() / 4, piece = blockIdx.x * groups + group;
    for (int turn = 0; turn < stages - 1; ++turn) fetch(memory, turn);
    const Parked<Operand, width> own{memory.weights[group]};
    arrange(weights + in_first + piece * y_piece, own.tiles);
    const float p_bias = biases[64 * piece + own_channel()], g_bias = biases[64 * piece + 32 + own_channel()];
    Sums<width> of_weights{};
    float of_biases[2] = {};
    for (int turn = 0; blockIdx.y + turn * gridDim.y < tiles; ++turn) {
      wait_for_copies<stages - 2>(), fence_shared(), __syncthreads();  // this tile has landed, and the last is done with
      fetch(memory, turn + stages - 1);
      Stage& stage = memory.ring[turn % stages];
      const auto y = WideTile<Operand>::at(stage.y);
      Sums<64> both;
      start_product(both, own, y), both.finish();
      Packed<Operand, 64> of_both;
      unrolled<2>([&](int run) {
        Pack<Plane, 8> gradient;
        const int row = threadIdx.x % group_size / warp_size * 8 + lane_index() % 8;
        load_matrices(gradient.words, reader(stage).shared + wide_swizzled(row, 32 * run + lane_index() / 8 * 8));
        const auto mask = Pack<float, 8>::load(memory.masks[turn % stages] + 32 * run + lane_channel());
        const auto slopes = [&](int k) {
          return GatedSlopes::of(mask[k] * gradient[k], both(run, 0, k) + p_bias, gate_of(both(run, 1, k), g_bias));
        };
        of_both.fill(run, 0, [&](int k) { return of_biases[0] += slopes(k).p, slopes(k).p; });
        of_both.fill(run, 1, [&](int k) { return of_biases[1] += slopes(k).g, slopes(k).g; });
      });
      of_weights.start<true>(of_both, y, true), of_weights.finish();
    }
    unrolled<2>([&](int half) {
      const int index = (2 * blockIdx.x + half) * hidden + 32 * group + own_channel();
      float* const row = sums + (blockIdx.y * in_rows + index) * sums_pitch + threadIdx.x % 4 * 2;
      unrolled<width / 8>([&](int n) {
        const float(&c)[4] = of_weights.tiles[n / 8][n % 8];
        Pack<float, 2>{c[2 * half], c[2 * half + 1]}.store_global(row + 8 * n);
      });
      Pack<float, 2>::filled(warp_sum<4>(of_biases[half])).store_global(row + width);
    });
  }
};

}  // namespace triangle::fused
