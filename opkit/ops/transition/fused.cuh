// The kernels for 16-bit products at the widths 64, 128 and 256. A warpgroup keeps 64 tokens in its registers, and goes
// through the hidden channels 64 at a time.
//
// For each 64 of them the stream has one piece of out_weight, and one of up_weight. With a gate it has two of those,
// each with 32 rows of up_weight and then the 32 of gate_weight that belong to them.
#pragma once

#include <opkit/fragment_products.cuh>
#include <opkit/projections/tiles.cuh>
#include <opkit/weight_stream.cuh>

#include "activation.cuh"

namespace transition {

using variant::gated;
using variant::width;

constexpr int pieces_of_64 = 2 + gated, piece_size = 64 * width;
template <int Groups> using Stream = WeightStream<Operand, piece_size, variant::stages, Groups>;
using ForwardStream = Stream<variant::groups>;
enum Vector { norm_weight_at = 0, norm_bias_at = width, out_bias_at = 2 * width, up_bias_at = 3 * width };

// 32 channels, from `value(half, k)`.
template <class T, class Value> OPKIT_INLINE Packed<T, 32> run_of(Value value) {
  Packed<T, 32> values;
  unrolled<2>([&](int half) { values.fill(0, half, [&](int k) { return value(half, k); }); });
  return values;
}

// Calls `work(stream, tokens)` for each of the block's tiles.
template <int Groups, class Work>
OPKIT_INLINE void each_tile(const Operand* weights, int rows, int hidden, Work work) {
  const unsigned pieces = hidden / 64 * pieces_of_64;
  Stream<Groups>::run({weights, pieces, Tokens::of_group(rows, Groups).rounds() * pieces}, [&](Stream<Groups>& stream) {
    for (Tokens tokens = Tokens::of_group(rows, Groups); tokens.block_has_any(); tokens = tokens.next()) work(stream, tokens);
  });
}

template <bool RowsAreDepths = false, int Width, class Rows>
OPKIT_INLINE void multiply(Sums<Width>& sums, const Rows& a, WideTile<Operand> piece, bool adds) {
  start_product<RowsAreDepths>(sums, a, piece, adds), sums.finish();
}

// Beside the sums of a wide row, the registers have no room for the row itself. It then waits behind the stream.
template <int Width> OPKIT_INLINE auto held(const Packed<Operand, Width>& rows) {
  if constexpr (variant::parks) {
    const Parked<Operand, Width> parked{dynamic_shared<Operand>() + (variant::stages + group_index()) * piece_size};
    sync_group(), parked.put(rows), fence_shared(), sync_group();
    return parked;
  } else {
    return rows;
  }
}

// The projections of one piece: those of 32 hidden channels with a gate, and else of 64.
struct Projected {
  static constexpr int runs = gated ? 1 : 2;
  Sums<64> both;
  const float* up_bias;

  OPKIT_INLINE explicit Projected(const float* up_bias) : up_bias(up_bias) {}
  OPKIT_INLINE float up(int run, int half, int k) const { return both(run, half, k) + own_values(up_bias + 32 * run)[k]; }
  OPKIT_INLINE float gate(int half, int k) const { return both(1, half, k); }
  OPKIT_INLINE Activation at(int run, int half, int k) const {
    // The result is rounded to 16 bits, which hides the error of the short form.
    return {gated, up(run, half, k), gate(half, k), fast_reciprocal(1 + fast_exp(-gate(half, k)))};
  }
};

// A thread has one hidden channel and one of x. Backward reads each 64's piece of out_weight first, and forward last.
OPKIT_KERNEL(transition_arrange)
(AnyView<1> norm_weight, AnyView<1> norm_bias, AnyView<1> out_bias, AnyView<1> up_bias, AnyView<2> up_weight,
 AnyView<2> gate_weight, AnyView<2> out_weight, Operand* weights, float* vectors, int hidden, int out_first) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, h = index / width, c = index % width;
  Operand* const pieces = weights + h / 64 * pieces_of_64 * piece_size;
  Operand* const in = pieces + out_first * piece_size;
  const int row = gated ? h % 64 / 32 * 64 + h % 32 : h % 64;
  in[tiled_place(row, c, width)] = narrow<Operand>(up_weight.load(h, c));
  if (gated) in[tiled_place(row + 32, c, width)] = narrow<Operand>(gate_weight.load(h, c));
  Operand* const out = pieces + (out_first ? 0 : pieces_of_64 - 1) * piece_size;
  out[tiled_place(c, h % 64, 64)] = narrow<Operand>(out_weight.load(c, h));
  if (c == 0) vectors[up_bias_at + h] = value_or(up_bias, h, 0);
  if (h == 0) {
    vectors[norm_weight_at + c] = value_or(norm_weight, c, 1);
    vectors[norm_bias_at + c] = value_or(norm_bias, c, 0);
    vectors[out_bias_at + c] = value_or(out_bias, c, 0);
  }
}

OPKIT_KERNEL(transition_forward, ForwardStream::threads, 1)
(const Operand* weights, const float* vectors, int rows, int hidden, const Storage* x, Storage* out, float eps,
 int residual) {
  each_tile<variant::groups>(weights, rows, hidden, [&](ForwardStream& stream, Tokens tokens) {
    const auto own_x = tokens.load<width>(x, width);
    const auto y = held(Norms(own_x, eps).applied(own_x, vectors));
    Sums<width> total{};
    for (int first = 0; first < hidden; first += 64) {
      Packed<Operand, 64> activations;
      unrolled<1 + gated>([&](int part) {
        Projected projected(vectors + up_bias_at + first + 32 * part);
        multiply(projected.both, y, stream.take(), false), stream.release();
        unrolled<2 * Projected::runs>([&](int i) {
          activations.fill(part + i / 2, i % 2, [&](int k) { return projected.at(i / 2, i % 2, k).value(); });
        });
      });
      multiply(total, activations, stream.take(), true), stream.release();
    }
    unrolled<width / 32>([&](int run) {
      const auto bias = own_values(vectors + out_bias_at + 32 * run);
      const auto kept = residual ? tokens.load<32>(x + 32 * run, width) : Packed<Storage, 32>{};  // again, for registers
      const auto value = [&](int half, int k) { return total(run, half, k) + bias[k] + kept(0, half, k); };
      tokens.store(run_of<Storage>(value), out + 32 * run, width);
    });
  });
}

}  // namespace transition
