// Backward works out the activations again. It writes them, y and the projections' gradients, of which cuBLAS makes
// the weights' gradients. The last are in the order of the pieces' rows.
#pragma once

#include "fused.cuh"

namespace transition {

constexpr int backward_groups = 2;  // each needs more registers than in forward
using BackwardStream = Stream<backward_groups>;

// In a wider row, y's gradient does not fit in the registers too, and takes a second kernel.
constexpr bool in_one_kernel = width <= 128;

// The sum over a warp's 16 tokens, of which `value` holds a lane's two.
OPKIT_INLINE float over_tokens(float value) {
  unrolled<3>([&](int i) { value += __shfl_xor_sync(~0u, value, 4 << i); });
  return value;
}

// Each warp has its own row of `norm_sums`, with the weight's sums and then the bias's, so their order is fixed.
OPKIT_INLINE void norm_backward(const Sums<width>& grad_y, Tokens tokens, Norms norms, const float* vectors,
                                const Storage* x, const Storage* residual, Storage* grad_x, float* norm_sums) {
  // Beside grad_y the registers hold only a run of x, so both passes read it again.
  const auto each_run = [&](auto use) {
    unrolled<width / 32>([&](int run) {
      const auto own_x = tokens.load<32>(x + 32 * run, width);
      const auto weight = own_values(vectors + norm_weight_at + 32 * run);
      use(
          run, [&](int half, int k) { return norms.of[half](own_x(0, half, k)); },
          [&](int half, int k) { return grad_y(run, half, k) * weight[k]; });
    });
  };
  float mean[2] = {}, along[2] = {};
  each_run([&](int, auto normed, auto scaled) {
    unrolled<16>([&](int i) {
      mean[i % 2] += scaled(i % 2, i / 2), along[i % 2] += scaled(i % 2, i / 2) * normed(i % 2, i / 2);
    });
  });
  unrolled<2>([&](int half) {
    mean[half] = warp_sum<4>(mean[half]) / width, along[half] = warp_sum<4>(along[half]) / width;
  });
  __syncwarp();  // or the compiler keeps the first pass's values for the second
  float* const sums = norm_sums + (blockIdx.y * backward_groups * 4 + warp_index()) * 2 * width;
  each_run([&](int run, auto normed, auto scaled) {
    const auto kept = residual ? tokens.load<32>(residual + 32 * run, width) : Packed<Storage, 32>{};
    const auto value = [&](int half, int k) {
      return norms.of[half].scale * (scaled(half, k) - mean[half] - normed(half, k) * along[half]) + kept(0, half, k);
    };
    if (grad_x) tokens.store(run_of<Storage>(value), grad_x + 32 * run, width);
    float of_weight = 0, of_bias = 0;  // of the 8 lanes that share 8 channels, each keeps one
    unrolled<8>([&](int k) {
      const auto term = [&](int half) { return tokens.has(half) ? grad_y(run, half, k) * normed(half, k) : 0; };
      const float weight = over_tokens(term(0) + term(1)), bias = over_tokens(grad_y(run, 0, k) + grad_y(run, 1, k));
      if (lane_index() / 4 == k) of_weight = weight, of_bias = bias;
    });
    float* const own = sums + 32 * run + lane_channel() + lane_index() / 4;
    own[0] += of_weight, own[width] += of_bias;
  });
}

OPKIT_KERNEL(transition_hidden_backward, BackwardStream::threads, 1)
(const Operand* weights, const float* vectors, int rows, int hidden, const Storage* x, const Storage* residual,
 Storage* grad_x, float* norm_sums, Operand* grad_projected, float eps, const Operand* grad, Operand* y,
 Operand* activations) {
  each_tile<backward_groups>(weights, rows, hidden, [&](BackwardStream& stream, Tokens tokens) {
    const auto own_grad = tokens.load<width>(grad, width);
    const auto own_x = tokens.load<width>(x, width);
    const Norms norms(own_x, eps);
    const auto rows_of_y = norms.applied(own_x, vectors);
    tokens.store(rows_of_y, y, width);
    const auto own_y = held(rows_of_y);
    Sums<width> grad_y{};
    for (int first = 0; first < hidden; first += 64) {
      Sums<64> grad_hidden;
      multiply<true>(grad_hidden, own_grad, stream.take(), false), stream.release();
      unrolled<1 + gated>([&](int part) {
        const auto piece = stream.take();
        Projected projected(vectors + up_bias_at + first + 32 * part);
        multiply(projected.both, own_y, piece, false);
        Packed<Operand, 32 * Projected::runs> own_activations;
        Packed<Operand, 64> grads;
        unrolled<2 * Projected::runs>([&](int i) {
          const int run = i / 2, half = i % 2;
          const auto at = [&](int k) { return projected.at(run, half, k); };
          own_activations.fill(run, half, [&](int k) { return at(k).value(); });
          grads.fill(run, half, [&](int k) { return grad_hidden(part + run, half, k) * at(k).up_slope(); });
          if (gated) grads.fill(1, half, [&](int k) { return grad_hidden(part, half, k) * at(k).gate_slope(); });
        });
        tokens.store(own_activations, activations + first + 32 * part, hidden);
        tokens.store(grads, grad_projected + (1 + gated) * first + 64 * part, (1 + gated) * hidden);
        if constexpr (in_one_kernel) multiply<true>(grad_y, grads, piece, true);
        stream.release();
      });
    }
    if constexpr (in_one_kernel) norm_backward(grad_y, tokens, norms, vectors, x, residual, grad_x, norm_sums);
  });
}

OPKIT_KERNEL(transition_norm_backward, BackwardStream::threads, 1)
(const Operand* weights, const float* vectors, int rows, int hidden, const Storage* x, const Storage* residual,
 Storage* grad_x, float* norm_sums, const Operand* grad_projected, float eps) {
  if constexpr (!in_one_kernel) {
    each_tile<backward_groups>(weights, rows, hidden, [&](BackwardStream& stream, Tokens tokens) {
      const int pitch = (1 + gated) * hidden;
      auto ahead = tokens.load<64>(grad_projected, pitch);
      const Norms norms(tokens.load<width>(x, width), eps);
      Sums<width> grad_y{};
      for (int first = 0; first < pitch; first += 64) {
        const auto grads = ahead;
        if (first + 64 < pitch) ahead = tokens.load<64>(grad_projected + first + 64, pitch);
        if (first + 256 < pitch) tokens.prefetch<64>(grad_projected + first + 256, pitch);
        if (first % (64 + 64 * gated) == 0) stream.take(), stream.release();  // out_weight's piece
        multiply<true>(grad_y, grads, stream.take(), true), stream.release();
      }
      norm_backward(grad_y, tokens, norms, vectors, x, residual, grad_x, norm_sums);
    });
  }
}

}  // namespace transition
