// The kernels for 16-bit products at the widths 64, 128 and 256. The weights are pieces of 64 output channels: those of
// q, k, v and the gate in turn, and then one that starts with the pair bias's.
#pragma once

#include <opkit/projections/outer.cuh>
#include <opkit/projections/tiles.cuh>
#include <opkit/weight_stream.cuh>

namespace attention_inputs {

using namespace opkit;
using namespace opkit::projections;
using variant::width;

constexpr int piece_size = 64 * width;

// q, k, v and the gate, or their gradients, as pieces.
template <class T> struct Parts {
  T *q, *k, *v, *gate;
  int hidden;

  OPKIT_INLINE int pieces() const { return hidden / 16; }

  // Without a division. Beyond the last piece, the address is not used.
  OPKIT_INLINE T* at(int piece) const {
    const int column = 64 * piece, part = (column >= hidden) + (column >= 2 * hidden) + (column >= 3 * hidden);
    return picked(part, q, k, v, gate) + (column - part * hidden);
  }
};

#define EACH_PART(name) q_##name, k_##name, v_##name, gate_##name, pair_##name
#define EACH_PART_AS(Type, name) Type q_##name, Type k_##name, Type v_##name, Type gate_##name, Type pair_##name

// A block keeps a slice of the pieces in shared memory, and its warpgroups go their own ways.
OPKIT_KERNEL(attention_inputs_forward, group_size* variant::forward_groups, 1)
(int rows, int hidden, int pairs, const Storage* x, Operand* q, Operand* k, Operand* v, Operand* gate, Operand* pair,
 float eps, AnyView<1> norm_weight, AnyView<1> norm_bias, EACH_PART_AS(AnyView<2>, weight),
 EACH_PART_AS(AnyView<1>, bias)) {
  const Parts<Operand> parts{q, k, v, gate, hidden};
  const int all = parts.pieces() + (pairs > 0), first = all * blockIdx.x / gridDim.x;
  const int end = all * (blockIdx.x + 1) / gridDim.x;
  Tokens tokens = Tokens::of_group(rows, variant::forward_groups);
  tokens.prefetch<width>(x, width);

  float* const norm = dynamic_shared<float>() + (end - first) * piece_size / 2, * const biases = norm + 2 * width;
  for (int c = threadIdx.x; c < width; c += blockDim.x)
    norm[c] = value_or(norm_weight, c, 1), norm[width + c] = value_or(norm_bias, c, 0);
  for (int i = threadIdx.x; i < 64 * (end - first); i += blockDim.x) {
    const int row = 64 * first + i;
    biases[i] = row < 4 * hidden + pairs ? value_or(picked(row / hidden, EACH_PART(bias)), row % hidden, 0) : 0;
  }
#pragma unroll 1
  for (int piece = first + threadIdx.x / group_size; piece < end; piece += variant::forward_groups) {
    const int part = 64 * piece / hidden;
    arrange<width>(dynamic_shared<Operand>() + (piece - first) * piece_size, picked(part, EACH_PART(weight)),
                   64 * piece % hidden, 0, part < 4 ? hidden : pairs);
  }
  fence_shared(), __syncthreads();

  for (; tokens.group_has_any(); tokens = tokens.next()) {
    const auto raw = tokens.load<width>(x, width);
    const auto y = Norms(raw, eps).applied(raw, norm);
#pragma unroll 1
    for (int piece = first; piece < end; ++piece) {
      Sums<64> sums;
      sums.start(y, WideTile<Operand>::at(dynamic_shared<Operand>()) + (piece - first) * (width / 64));
      if (piece == max(first, end - 3)) tokens.next().prefetch<width>(x, width);  // earlier, stores would push it out
      const Pack<float, 8> bias[2] = {own_values(biases + 64 * (piece - first)), own_values(biases + 64 * (piece - first) + 32)};
      sums.finish();
      if (piece < parts.pieces()) {
        Packed<Operand, 64> result;
        unrolled<4>([&](int j) { result.fill(j / 2, j % 2, [&](int i) { return sums(j / 2, j % 2, i) + bias[j / 2][i]; }); });
        tokens.store(result, parts.at(piece), hidden);
      } else {
        unrolled<16>([&](int j) {
          const int half = j / 8, i = j % 8, column = lane_channel() + i;
          if (tokens.has(half) && column < pairs)
            tokens.row(pair, pairs, half)[column] = narrow<Operand>(sums(0, half, i) + bias[0][i]);
        });
      }
    }
  }
}

// For backward, with the norm's weight folded in. A block has one output channel.
OPKIT_KERNEL(attention_inputs_arrange)
(AnyView<1> norm_weight, EACH_PART_AS(AnyView<2>, weight), int hidden, int pairs, Operand* weights) {
  const int row = blockIdx.x, c = threadIdx.x;
  const auto weight = picked(row / hidden, EACH_PART(weight));
  const float value = row < 4 * hidden + pairs ? weight.load(row % hidden, c) * value_or(norm_weight, c, 1) : 0;
  weights[tiled_place(row, c, width)] = narrow<Operand>(value);
}

// Backward needs every piece for each tile. Where they do not all fit, the block's warpgroups keep step, and stream them.
struct OwnPieces {
  static constexpr int stages = 3;
  const Operand* weights;
  int count;
  bool streamed;
  unsigned turn = 0;

  OPKIT_INLINE OwnPieces(const Operand* weights, int count, bool streamed)
      : weights(weights), count(count), streamed(streamed) {
    copy_weights(buffer(0), weights, (streamed ? 1 : count) * piece_size), commit_copies();
    if (streamed) fetch(1, 1);
    else wait_for_tiles();
  }
  OPKIT_INLINE ~OwnPieces() { wait_for_copies(); }

  OPKIT_INLINE static Operand* buffer(unsigned index) { return dynamic_shared<Operand>() + index * piece_size; }

  OPKIT_INLINE void fetch(unsigned later, int piece) const {
    copy_weights(buffer(later % stages), weights + (piece < count ? piece : piece - count) * piece_size, piece_size);
    commit_copies();
  }

  int next = 0;
  OPKIT_INLINE void release() { next = next + 1 == count ? 0 : next + 1; }
  OPKIT_INLINE WideTile<Operand> take() {
    const int piece = next;
    if (streamed) {
      wait_for_tiles<1>();  // this piece has landed, and all have finished with the one before
      fetch(turn + 2, piece + 2);
    }
    return WideTile<Operand>::at(buffer(streamed ? turn++ % stages : piece));
  }
};

#if OPKIT_VARIANT_stages
using Stream = WeightStream<Operand, piece_size, variant::stages, variant::backward_groups>;
constexpr int backward_threads = Stream::threads;
#else
constexpr int backward_threads = group_size * variant::backward_groups;
#endif

// The gradient of x. For the weights' gradients, if they are wanted: the normalised x, and the pair bias's gradient in
// rows of whole packs.
OPKIT_KERNEL(attention_inputs_backward, backward_threads, 1)
(const Operand* weights, int rows, int hidden, int pairs, const Storage* x, const Operand* q,
 const Operand* k, const Operand* v, const Operand* gate, OperandView<2> pair, const Storage* carried,
 Storage* grad_x, Operand* normed_x, Operand* packed_pair, float eps, int streamed) {
  const Parts<const Operand> grads{q, k, v, gate, hidden};
  const unsigned count = grads.pieces() + (pairs > 0);
#if OPKIT_VARIANT_stages
  const unsigned tiles = Tokens::of_group(rows, variant::backward_groups).rounds();
  Stream::run({weights, count, count * tiles}, [&](Stream& pieces) {
#else
  OwnPieces pieces(weights, count, streamed);
#endif
  for (Tokens tokens = Tokens::of_group(rows, variant::backward_groups); tokens.block_has_any(); tokens = tokens.next()) {
    Packed<Operand, 64> ahead[4];
    unrolled<4>([&](int i) { ahead[i] = tokens.load<64>(grads.at(i), hidden); });
    Sums<width> of_y{};
#pragma unroll 1
    for (int first = 0; first < grads.pieces(); first += 4) {
      const bool last = first + 4 == grads.pieces();
      if (last) {
        tokens.prefetch<width>(x, width);
        if (carried) tokens.prefetch<width>(carried, width);
        if (pairs > 0 && tokens.has(threadIdx.x % 2)) prefetch(&pair(tokens.first + threadIdx.x % 2 * 8, 0));
      }
      unrolled<4>([&](int i) {
        of_y.start<true>(ahead[i], pieces.take(), true), of_y.finish(), pieces.release();
        if (!last) ahead[i] = tokens.load<64>(grads.at(first + 4 + i), hidden);
      });
    }
    if (streamed) unrolled<2>([&](int i) { tokens.next().prefetch<64>(grads.at(i), hidden); });
    if (pairs > 0) {
      Packed<Operand, 32> grad;
      unrolled<2>([&](int half) {
        grad.fill(0, half, [&](int i) {
          const int column = lane_channel() + i;
          return tokens.has(half) && column < pairs ? widen(pair(tokens.first + 8 * half, column)) : 0;
        });
      });
      if (packed_pair && lane_channel() < pairs) tokens.store(grad, packed_pair, (pairs + 7) / 8 * 8);
      of_y.start<true>(grad, pieces.take(), true), of_y.finish(), pieces.release();
    }

    unrolled<2>([&](int half) {
      Packed<Storage, width> raw, result;
      raw.load(half, tokens.row(x, width, half), tokens.has(half));
      const Norm norm(raw, half, eps);
      const auto normed = [&](int run, int i) { return norm(raw(run, half, i)); };
      if (normed_x) {
        Packed<Operand, width> rounded;
        unrolled<width / 32>([&](int run) { rounded.fill(run, half, [&](int i) { return normed(run, i); }); });
        if (tokens.has(half)) rounded.store(half, tokens.row(normed_x, width, half));
      }
      const auto scaled = [&](int run, int i) { return of_y(run, half, i); };
      const float mean = mean_of<width>(scaled);
      const float along = mean_of<width>([&](int run, int i) { return scaled(run, i) * normed(run, i); });
      result.load(half, tokens.row(carried, width, half), carried && tokens.has(half));
      unrolled<width / 32>([&](int run) {
        result.fill(run, half, [&](int i) {
          return norm.scale * (scaled(run, i) - mean - normed(run, i) * along) + result(run, half, i);
        });
      });
      if (grad_x && tokens.has(half)) result.store(half, tokens.row(grad_x, width, half));
    });
  }
#if OPKIT_VARIANT_stages
  });
#endif
}

// A block's share of the tokens, in the sums for the weights' gradients. Each warpgroup has one piece. A stage holds 32
// tokens: the normalised x, and then each warpgroup's gradients.
OPKIT_KERNEL(attention_inputs_sums, group_size* variant::sum_groups, 1)
(int rows, int hidden, int pairs, const Operand* normed_x, const Operand* q, const Operand* k, const Operand* v,
 const Operand* gate, const Operand* packed_pair, View<float, 3> sums) {
  constexpr int stages = variant::sum_stages, groups = variant::sum_groups, chunk = 32 * 64;
  const Parts<const Operand> grads{q, k, v, gate, hidden};
  const int group = threadIdx.x / group_size, piece = blockIdx.x * groups + group, column = threadIdx.x % 8 * 8;
  const bool wide = piece < grads.pieces();
  const int pitch = wide ? hidden : piece == grads.pieces() ? (pairs + 7) / 8 * 8 : 0;
  const Operand* const grad = wide ? grads.at(piece) : packed_pair;

  const auto stage = [](unsigned turn) { return dynamic_shared<Operand>() + turn % stages * (width / 64 + groups) * chunk; };
  const auto first_token = [](unsigned turn) { return int(turn * gridDim.y + blockIdx.y) * 32; };
  const auto fetch = [&](unsigned turn) {
    const auto copy = [&](int index, const Operand* matrix, int pitch) {
      unrolled<2>([&](int i) {
        const int row = threadIdx.x % group_size / 8 + 16 * i, token = first_token(turn) + row;
        const bool exists = token < rows && column < pitch;
        copy_async(stage(turn) + index * chunk + wide_swizzled(row, column),
                   exists ? matrix + int64(token) * pitch + column : normed_x, exists);
      });
    };
    for (int index = group; index < width / 64; index += groups) copy(index, normed_x + 64 * index, width);
    copy(width / 64 + group, grad, pitch);
    commit_copies();
  };

  OuterSums<64, width> outer;
  for (unsigned turn = 0; turn + 1 < stages; ++turn) fetch(turn);
  for (unsigned turn = 0; first_token(turn) < rows; ++turn) {
    wait_for_tiles<stages - 2>();  // this stage has landed, and all have finished with the one before
    fetch(turn + stages - 1);
    outer.add<32>(stage(turn) + (width / 64 + group) * chunk, stage(turn));
  }
  wait_for_copies();
  float* const corner = &sums(blockIdx.y, 64 * piece, 0);
  if (pitch > 0) outer.store(corner, corner + width, sums.strides[1]);
}

}  // namespace attention_inputs
