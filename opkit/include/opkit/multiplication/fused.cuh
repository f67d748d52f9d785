// What the fused kernels share: the folded weights, and how a block gets them. Each warpgroup takes tiles on its own, so
// that one's loads overlap another's arithmetic.
//
// The weights lie in pieces of 64 rows, in the order in which the kernels use them:
//   g_out, for the input's backward
//   in: in each piece, 32 rows of p and then the 32 rows of g that gate them
//   out: a piece of g_out and a piece of p_out in turn
//   p_out again, for the output's backward
#pragma once

#include <opkit/weight_stream.cuh>

#include "norm.cuh"
#include "parameters.cuh"
#include "planes.cuh"
#include "tiles.cuh"

namespace triangle::fused {

constexpr int in_rows = 4 * hidden, parts = width / 64;
constexpr int y_piece = 64 * width, z_piece = 64 * hidden, out_part = y_piece + z_piece;
constexpr int in_first = parts * y_piece, out_first = in_first + in_rows * width, out_size = parts * out_part;

// At this width the sums of a norm's gradient take half the registers. So in backward other values wait in shared
// memory, and the next tile's come only as far as L2.
constexpr bool wide = width > 128;

// A row of a block's share of a weight's gradient. Each of the last 8 values is that of the bias.
constexpr int sums_pitch = width + 8;

// Whether 16-bit products take the gates of a and b from tanh. It saves the input kernel half its special functions,
// for an error of up to 4e-6.
constexpr bool by_tanh = variant::forward && variant::narrow;

OPKIT_INLINE void fold(const Parameters& all, Operand* weights, float* biases) {
  triangle::fold(all, width, hidden, [&](int row, int column, float value) {
    const bool inner = row < in_rows, last = row >= in_rows + width, is_gate = inner ? row / hidden % 2 : !last;
    if (inner) row = row / (2 * hidden) * 2 * hidden + row % hidden / 32 * 64 + is_gate * 32 + row % 32;
    if (column == (last ? hidden : width)) {
      biases[row] = is_gate ? value * (by_tanh && inner ? 0.5f : float(-log2_e)) : value;
      return;
    }
    const Operand weight = narrow<Operand>(as_operand<Operand>(value));
    Operand* const own = weights + place_in_piece<Operand>(row % 64, column);
    const int piece = (inner ? row : (row - in_rows) % width) / 64;
    own[inner ? in_first + piece * y_piece : out_first + piece * out_part + last * y_piece] = weight;
    if (!variant::forward && !inner) own[last ? out_first + out_size + piece * z_piece : piece * y_piece] = weight;
  });
}

// `bias` is as `fold` stores it.
OPKIT_INLINE float gate_of(float g, float bias) {
  return fast_reciprocal(1 + fast_exp2(fmaf(g, float(-log2_e), bias)));
}

// The weights of a block that keeps them for the whole launch.
struct Held {
  WideTile<Operand> weights;

  OPKIT_INLINE WideTile<Operand> take(int first) const { return weights + first * int(sizeof(Operand)) / 8192; }
  OPKIT_INLINE void release() const {}

  // `Later` groups of copies were committed since the block began.
  template <int Later> OPKIT_INLINE void wait() const { wait_for_copies<Later>(), fence_shared(), __syncthreads(); }
};

template <class Stream> struct Streamed {
  Stream& stream;

  OPKIT_INLINE WideTile<Operand> take(int) const { return stream.take(); }
  OPKIT_INLINE void release() const { stream.release(); }
  template <int Later> OPKIT_INLINE void wait() const {}
};

// A block's shared memory: weights, then staged values for each warpgroup, then biases. `take` gets a piece's place
// among the block's weights, and pieces must be taken and released in the stream's order.
template <class Weights> struct Shared : Weights {
  bfloat16* staged;
  const float* biases;

  OPKIT_INLINE Pack<float, 8> bias(int first) const { return Pack<float, 8>::load(biases + first + lane_channel()); }

  template <bool RowsAreDepths = false, int Width, class Rows>
  OPKIT_INLINE void multiply(Sums<Width>& sums, const Rows& a, int piece, bool adds = false) const {
    start_product<RowsAreDepths>(sums, a, this->take(piece), adds);
    sums.finish(), this->release();
  }
};

template <class Pass> using StreamOf = WeightStream<Operand, y_piece, Pass::stages, Pass::groups>;
template <class Pass> constexpr int threads = group_size * (Pass::groups + (Pass::stages && variant::hopper));

// A pass is a kernel's arguments and its loop. It has these constants, which fused.py knows too:
//   groups, stages   its most warpgroups, and its stream's buffers, or 0 if it holds its weights
//   held, pieces     how many weights it would hold, and how many pieces of a stream a tile takes
//   biases, staged   how many biases it reads, and a warpgroup's staged values
template <class Pass> OPKIT_INLINE void run(const Pass& pass, const Operand* weights, const float* biases, int first,
                                            int end, int tokens, int side) {
  const int groups = Pass::stages ? Pass::groups : blockDim.x / group_size;
  const Tiles tiles(first, end, tokens, side, groups);
  Operand* const values = dynamic_shared<Operand>();
  bfloat16* const all_staged = reinterpret_cast<bfloat16*>(values + (Pass::stages ? Pass::stages * y_piece : Pass::held));
  bfloat16* const staged = all_staged + group_index() * Pass::staged;
  float* const own_biases = reinterpret_cast<float*>(all_staged + groups * Pass::staged);
  weights += Pass::first_weight(), biases += Pass::first_bias();
  if constexpr (Pass::stages) {
    for (int i = threadIdx.x; i < Pass::biases; i += blockDim.x) own_biases[i] = biases[i];
    const unsigned turns = tiles.rounds() * Pass::pieces;
    StreamOf<Pass>::run({weights, Pass::pieces, turns}, [&](auto& stream) {
      pass(Shared<Streamed<StreamOf<Pass>>>{{stream}, staged, own_biases}, tiles);
      while (stream.turn < turns) stream.take(), stream.release();  // for the warpgroups that have one more tile
    });
  } else {
    constexpr int pack = pack_size<Operand>;
    for (int i = pack * threadIdx.x; i < Pass::held; i += pack * blockDim.x) copy_async(values + i, weights + i);
    for (int i = 4 * threadIdx.x; i < Pass::biases; i += 4 * blockDim.x) copy_async(own_biases + i, biases + i);
    commit_copies();
    pass(Shared<Held>{{WideTile<Operand>::at(values)}, staged, own_biases}, tiles);
  }
}

// Starts to read a tile of some planes, from the channel `from` on.
template <class Reader> OPKIT_INLINE void start_reading(const Reader& reader, const Plane* planes, const Tiles& tiles,
                                                        Place place, int from = 0) {
  if (tiles.has(place)) reader.start(tiles.in_planes(planes, place) + from * reader.plane);
  commit_copies();
}

}  // namespace triangle::fused
