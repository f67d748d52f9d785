// The kernels for 16-bit products. The weight is a piece for each 64 hidden channels, with a row for each output channel.
// A block keeps a slice of it in shared memory, and its warpgroups go their own ways.
#pragma once

#include <opkit/projections/outer.cuh>
#include <opkit/projections/tiles.cuh>

#include "dropout.cuh"

namespace gated_linear {

using variant::width;

OPKIT_INLINE float opened(float gate) { return fast_reciprocal(1 + fast_exp(-gate)); }

// The mask of a lane's tokens, for `Width` channels from `first` on.
template <int Width> struct Kept {
  unsigned bytes[Width / 32][2];

  OPKIT_INLINE Kept(Dropout<unsigned> dropout, Tokens tokens, int first, int channels) {
    unrolled<2>([&](int half) {
      unrolled<Width / 32>([&](int run) { bytes[run][half] = ~0u; });
      if (!dropout.bits || !tokens.has(half)) return;
      const unsigned char* const own = dropout.at(tokens.first + 8 * half, first + lane_channel(), channels);
      unrolled<Width / 32>([&](int run) { bytes[run][half] = own[4 * run]; });
    });
  }
};

// A slice is `width` of the output channels.
OPKIT_KERNEL(gated_linear_forward, group_size* variant::forward_groups, 1)
(AnyView<2> weight, int rows, int hidden, const unsigned char* bits, int64 inner, int64 span, float scale,
 const Operand* gate, const Operand* values, AnyView<1> bias, const Storage* residual, Storage* out) {
  const Dropout<unsigned> dropout{bits, unsigned(inner), unsigned(span), scale};
  const int channels = width * gridDim.x, first = width * blockIdx.x;
  Tokens tokens = Tokens::of_group(rows, variant::forward_groups);
  auto own_gate = tokens.load<64>(gate, hidden), own_values = tokens.load<64>(values, hidden);
  float* const biases = dynamic_shared<float>() + hidden * width / 2;
  for (int c = threadIdx.x; c < width; c += blockDim.x) biases[c] = value_or(bias, first + c, 0);
#pragma unroll 1
  for (int tile = threadIdx.x / group_size; tile < hidden * width / wide_tile_size; tile += variant::forward_groups)
    arrange<64>(dynamic_shared<Operand>() + tile * wide_tile_size, weight, first + 64 * tile % width, 64 * tile / width * 64, channels);
  fence_shared(), __syncthreads();

  for (; tokens.group_has_any(); tokens = tokens.next()) {
    Sums<width> sums{};
#pragma unroll 1
    for (int h = 0; h < hidden; h += 64) {
      Packed<Operand, 64> gated;
      unrolled<4>([&](int j) {
        gated.fill(j / 2, j % 2, [&](int i) { return opened(own_gate(j / 2, j % 2, i)) * own_values(j / 2, j % 2, i); });
      });
      const bool last = h + 64 == hidden;
      const Tokens later = last ? tokens.next() : tokens;
      const int column = last ? 0 : h + 64;
      own_gate = later.load<64>(gate + column, hidden), own_values = later.load<64>(values + column, hidden);
      if (residual && h == max(hidden - 128, 0)) tokens.prefetch<width>(residual + first, channels);
      sums.start(gated, WideTile<Operand>::at(dynamic_shared<Operand>() + h * width), true), sums.finish();
    }
    constexpr int step = width == 64 || sizeof(Storage) == 4 ? 64 : 128;  // as many as the registers hold
    unrolled<width / step>([&](int part) {
      const int column = first + step * part;
      const Kept<step> kept(dropout, tokens, column, channels);
      auto result = Tokens{tokens.first, residual ? rows : 0}.load<step>(residual + column, channels);
      unrolled<step / 32>([&](int run) {
        const auto own_bias = projections::own_values(biases + step * part + 32 * run);
        unrolled<2>([&](int half) {
          result.fill(run, half, [&](int i) {
            const float update = sums(step / 32 * part + run, half, i) + own_bias[i];
            return dropout(update, kept.bytes[run][half], i) + result(run, half, i);
          });
        });
      });
      tokens.store(result, out + column, channels);
    });
  }
}

// As OuterSums takes it.
template <int Width> OPKIT_INLINE void stage(const Packed<Operand, Width>& values, Operand* chunks) {
  unrolled<Width / 16>([&](int j) {
    const int run = j / 2, half = j % 2;
    const unsigned place = wide_swizzled(lane_token(half), run % 2 * 32 + lane_channel());
    values.runs[run][half].store(chunks + run / 2 * wide_tile_size + place);
  });
}

// A slice is one piece. Each warpgroup leaves its share of the sums for the parameters' gradients, if they are wanted.
OPKIT_KERNEL(gated_linear_backward, group_size* variant::backward_groups, 1)
(AnyView<2> weight, int rows, int hidden, const unsigned char* bits, int64 inner, int64 span, float scale,
 const Operand* gate, const Operand* values, const Storage* grad_out, Operand* grad_gate, Operand* grad_values,
 View<float, 3> sums) {
  const Dropout<unsigned> dropout{bits, unsigned(inner), unsigned(span), scale};
  const int first = 64 * blockIdx.x, group = threadIdx.x / group_size, groups = blockDim.x / group_size;
  Operand* const staged_grad = dynamic_shared<Operand>() + 64 * (width + group * (width + 64));
  Operand* const staged_gated = staged_grad + 64 * width;
  const auto fetch = [&](Tokens tokens) {
    tokens.prefetch<width>(grad_out, width);
    tokens.prefetch<64>(gate + first, hidden), tokens.prefetch<64>(values + first, hidden);
  };
  fetch(Tokens::of_group(rows, groups));
#pragma unroll 1
  for (int tile = group; tile < width / 64; tile += groups)
    arrange<64>(dynamic_shared<Operand>() + tile * wide_tile_size, weight, 64 * tile, first, width);
  fence_shared(), __syncthreads();

  OuterSums<width, 64> outer;
  for (Tokens tokens = Tokens::of_group(rows, groups); tokens.group_has_any(); tokens = tokens.next()) {
    constexpr int step = width == 128 ? 128 : 64;  // as many as the registers hold
    Sums<64> of_gated;
    Packed<Operand, 64> own_gate, own_values;
    unrolled<width / step>([&](int part) {
      const Kept<step> kept(dropout, tokens, step * part, width);
      const auto raw = tokens.load<step>(grad_out + step * part, width);
      if (part == 0) sync_group();  // all have finished with the last tile's chunks
      Packed<Operand, step> grad;
      unrolled<step / 16>([&](int j) {
        grad.fill(j / 2, j % 2, [&](int i) { return dropout(raw(j / 2, j % 2, i), kept.bytes[j / 2][j % 2], i); });
      });
      if (part + 1 == width / step)
        own_gate = tokens.load<64>(gate + first, hidden), own_values = tokens.load<64>(values + first, hidden);
      stage(grad, staged_grad + 64 * step * part);
      of_gated.start<true>(grad, WideTile<Operand>::at(dynamic_shared<Operand>()) + step / 64 * part, part > 0);
      of_gated.finish();
    });
    fetch(tokens.next());

    Packed<Operand, 64> gated, of_gate, of_values;
    unrolled<4>([&](int j) {
      const int run = j / 2, half = j % 2;
      const auto share = [&](int i) { return opened(own_gate(run, half, i)); };
      const auto product = [&](int i) { return share(i) * own_values(run, half, i); };
      gated.fill(run, half, product);
      of_values.fill(run, half, [&](int i) { return of_gated(run, half, i) * share(i); });
      of_gate.fill(run, half, [&](int i) { return of_gated(run, half, i) * product(i) * (1 - share(i)); });
    });
    stage(gated, staged_gated);
    if (grad_gate) tokens.store(of_gate, grad_gate + first, hidden);
    if (grad_values) tokens.store(of_values, grad_values + first, hidden);
    fence_shared(), sync_group();
    if (sums) outer.add<64>(staged_grad, staged_gated);
  }
  float* const corner = &sums(blockIdx.y * groups + group, 0, 0);
  if (sums) outer.store(corner + first, first == 0 ? corner + hidden : nullptr, sums.strides[1]);
}

}  // namespace gated_linear
