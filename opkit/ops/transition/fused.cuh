// The kernels for 16-bit products at the widths 64, 128 and 256. A warpgroup keeps 64 tokens in its registers, and goes
// through the hidden channels 64 at a time.
//
// For each 64 of them the stream has one piece of out_weight, and one of up_weight. With a gate it has two of those,
// each with 32 rows of up_weight and then the 32 of gate_weight that belong to them.
#pragma once

#include "activation.cuh"
#include "stream.cuh"

namespace transition {

using namespace opkit::fragments;
using variant::gated;
using variant::width;

constexpr int pieces_of_64 = 2 + gated;
enum Vector { norm_weight_at = 0, norm_bias_at = width, out_bias_at = 2 * width, up_bias_at = 3 * width };

OPKIT_INLINE Pack<float, 8> own_values(const float* vectors, int first) {
  return Pack<float, 8>::load(vectors + first + lane_channel());
}

// A lane's two tokens.
struct Tokens {
  int64 first, rows;

  OPKIT_INLINE bool has(int half) const { return first + 8 * half < rows; }

  template <int Width, class T> OPKIT_INLINE Packed<T, Width> load(const T* matrix, int column = 0) const {
    Packed<T, Width> values;
    unrolled<2>([&](int half) { values.load(half, matrix + (first + 8 * half) * width + column, has(half)); });
    return values;
  }

  // 32 channels, from `value(half, k)`.
  template <class T, class Value> OPKIT_INLINE void store(T* matrix, int pitch, int column, Value value) const {
    unrolled<2>([&](int half) {
      Packed<T, 32> values;
      values.fill(0, half, [&](int k) { return value(half, k); });
      if (has(half)) values.store(half, matrix + (first + 8 * half) * pitch + column);
    });
  }
};

// Calls `work(stream, tokens)` for each of the block's tiles.
template <class Work> OPKIT_INLINE void each_tile(const Operand* weights, int64 rows, int hidden, Work work) {
  const unsigned tiles = (rows - 1) / (64 * groups) + 1, own = (tiles - 1 - blockIdx.x) / gridDim.x + 1;
  const unsigned pieces = hidden / 64 * pieces_of_64;
  Stream::run({weights, pieces, own * pieces}, [&](Stream& stream) {
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x)
      work(stream, Tokens{(int64(tile) * groups + group_index()) * 64 + lane_token(0), rows});
  });
}

template <bool RowsAreDepths = false, int Width, int Depth>
OPKIT_INLINE void multiply(Stream& stream, Sums<Width>& sums, const Packed<Operand, Depth>& a, bool adds = false) {
  sums.template start<RowsAreDepths>(a, stream.take(), adds);
  sums.finish();
  stream.release();
}

// Calls `use(run, up, gate)` for both halves of 64 hidden channels, with functions of (half, k).
template <class Use>
OPKIT_INLINE void project(Stream& stream, const Packed<Operand, width>& y, const float* up_bias, Use use) {
  Sums<64> both;
  unrolled<2>([&](int run) {
    if (gated || run == 0) multiply(stream, both, y);
    const auto bias = own_values(up_bias, 32 * run);
    use(
        run, [&](int half, int k) { return both(gated ? 0 : run, half, k) + bias[k]; },
        [&](int half, int k) { return both(1, half, k); });
  });
}

OPKIT_INLINE Packed<Operand, width> normalized(const Packed<Storage, width>& x, const float* vectors, float eps) {
  Packed<Operand, width> y;
  unrolled<2>([&](int half) {
    const float rough = mean_of<width>([&](int run, int k) { return x(run, half, k); });
    const float mean = rough + mean_of<width>([&](int run, int k) { return x(run, half, k) - rough; });
    const auto centred = [&](int run, int k) { return x(run, half, k) - mean; };
    const float scale = rsqrtf(mean_of<width>([&](int run, int k) { return centred(run, k) * centred(run, k); }) + eps);
    unrolled<width / 32>([&](int run) {
      const auto weight = own_values(vectors, norm_weight_at + 32 * run);
      const auto bias = own_values(vectors, norm_bias_at + 32 * run);
      y.fill(run, half, [&](int k) { return centred(run, k) * scale * weight[k] + bias[k]; });
    });
  });
  return y;
}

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

OPKIT_KERNEL(transition_forward, threads, 1)
(const Operand* weights, const float* vectors, int64 rows, int hidden, const Storage* x, Storage* out, float eps,
 int residual) {
  each_tile(weights, rows, hidden, [&](Stream& stream, Tokens tokens) {
    const auto y = normalized(tokens.load<width>(x), vectors, eps);
    Sums<width> total{};
    for (int first = 0; first < hidden; first += 64) {
      Packed<Operand, 64> activations;
      project(stream, y, vectors + up_bias_at + first, [&](int run, auto up, auto gate) {
        unrolled<2>([&](int half) {
          activations.fill(run, half, [&](int k) { return activation(gated, up(half, k), gate(half, k)); });
        });
      });
      multiply(stream, total, activations, true);
    }
    unrolled<width / 32>([&](int run) {
      const auto bias = own_values(vectors, out_bias_at + 32 * run);
      const auto kept = residual ? tokens.load<32>(x, 32 * run) : Packed<Storage, 32>{};  // again, to save registers
      tokens.store(out, width, 32 * run,
                   [&](int half, int k) { return total(run, half, k) + bias[k] + kept(0, half, k); });
    });
  });
}

// Works out the activations again. cuBLAS takes them, and the projections' gradients, from here.
OPKIT_KERNEL(transition_hidden_backward, threads, 1)
(const Operand* weights, const float* vectors, int64 rows, int hidden, const Operand* y, const Operand* grad,
 Operand* activations, Operand* grad_projected) {
  each_tile(weights, rows, hidden, [&](Stream& stream, Tokens tokens) {
    const auto own_y = tokens.load<width>(y), own_grad = tokens.load<width>(grad);
    for (int first = 0; first < hidden; first += 64) {
      Sums<64> grad_hidden;
      multiply<true>(stream, grad_hidden, own_grad);
      project(stream, own_y, vectors + up_bias_at + first, [&](int run, auto up, auto gate) {
        const int column = first + 32 * run, pitch = (1 + gated) * hidden;
        tokens.store(activations, hidden, column,
                     [&](int half, int k) { return activation(gated, up(half, k), gate(half, k)); });
        tokens.store(grad_projected, pitch, column, [&](int half, int k) {
          return grad_hidden(run, half, k) * up_slope(gated, up(half, k), gate(half, k));
        });
        if (gated)
          tokens.store(grad_projected, pitch, hidden + column, [&](int half, int k) {
            return grad_hidden(run, half, k) * gate_slope(up(half, k), gate(half, k));
          });
      });
    }
  });
}

}  // namespace transition
