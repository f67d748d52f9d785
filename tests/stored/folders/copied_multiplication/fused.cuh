// The kernels for 16-bit products at the widths 64 and 128, and forward at 256. A block keeps its weights in shared
// memory for the whole launch, and each of its warpgroups takes tiles on its own, so that one's loads overlap another's
// arithmetic. Where forward's weights do not fit, each block has those for a slice of the output channels.
//
// The folded weights are matrices of 64 x 64 tiles, in the order in, g_out, p_out. In `in`, 32 rows of p alternate
// with the 32 rows of g that gate them.
#pragma once

#include "parameters.cuh"
#include "tiles.cuh"

namespace triangle::fused {

constexpr int in_rows = 4 * hidden, in_size = in_rows * width, g_out_size = width * width;

OPKIT_INLINE void fold(const Parameters& all, Operand* weights, float* biases) {
  triangle::fold(all, width, hidden, [&](int row, int column, float value) {
    const bool last = row >= in_rows + width, is_gate = row < in_rows ? row / hidden % 2 : !last;
    if (row < in_rows) row = row / (2 * hidden) * 2 * hidden + row % hidden / 32 * 64 + is_gate * 32 + row % 32;
    const int columns = last ? hidden : width;
    if (column == columns) {
      const bool for_masked_gate = variant::forward && row < in_rows;
      biases[row] = is_gate ? value * (for_masked_gate ? 0.5f : float(-log2_e)) : value;
      return;
    }
    if (last) row -= in_rows + width;
    const int tile = (last ? in_size + g_out_size : 0) + (row / 64 * (columns / 64) + column / 64) * wide_tile_size;
    weights[tile + wide_swizzled(shuffled(row % 64), shuffled(column % 64))] = narrow<Operand>(value);
  });
}

// PTX promises a relative error of 2^-11.
OPKIT_INLINE float fast_tanh(float x) {
#ifdef OPKIT_EMULATOR
  return tanhf(x);
#else
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

// In these two, `bias` is as `fold` stores it.
OPKIT_INLINE float gate_of(float g, float bias) {
  return fast_reciprocal(1 + fast_exp2(fmaf(g, float(-log2_e), bias)));
}

// The mask times the gate. It saves the input kernel half its special functions, for an error of up to 4e-6.
OPKIT_INLINE float masked_gate(float g, float bias, float half_mask) {
  return fmaf(fast_tanh(fmaf(g, 0.5f, bias)), half_mask, half_mask);
}

// A block's shared memory: weights, then `GroupSize` staged values for each warpgroup, then biases.
template <int Weights, int Biases, int GroupSize, int First = Weights> struct Shared {
  WideTile<Operand> weights;
  Plane* staged;
  float* biases;

  // `first` has `First` of the weights, and `second` the rest.
  OPKIT_INLINE Shared(const float* all_biases, const Operand* first, const Operand* second = nullptr) {
    Operand* const values = dynamic_shared<Operand>();
    Plane* const groups = reinterpret_cast<Plane*>(values + Weights);
    weights = WideTile<Operand>::at(values);
    staged = groups + threadIdx.x / group_size * GroupSize;
    biases = reinterpret_cast<float*>(groups + blockDim.x / group_size * GroupSize);
    for (int i = 8 * threadIdx.x; i < Weights; i += 8 * blockDim.x)
      copy_async(values + i, i < First ? first + i : second + (i - First));
    for (int i = 4 * threadIdx.x; i < Biases; i += 4 * blockDim.x) copy_async(biases + i, all_biases + i);
    commit_copies();
  }

  // `Later` groups of copies were committed since.
  template <int Later> OPKIT_INLINE void wait() const { wait_for_copies<Later>(), fence_shared(), __syncthreads(); }

  OPKIT_INLINE Pack<float, 8> bias(int first) const { return Pack<float, 8>::load(biases + first + lane_channel()); }
};

// x to a and b.
OPKIT_INLINE void project_in(View<const Storage, 4> x, AnyView<3> mask, const Operand* weights, const float* biases,
                             Plane* a, Plane* b, Tiles tiles, float eps) {
  constexpr int rows = in_rows / variant::in_slices, runs = rows / 64, factor_runs = hidden / 32;
  const int first_run = variant::in_slices > 1 ? blockIdx.x * runs : 0;
  auto raw = Tokens(tiles, tiles.own()).load(x);
  Mask fetched(tiles, tiles.own(), mask);
  const Shared<rows * width, rows, PlaneWriter::size> shared(biases + 64 * first_run, weights + 64 * width * first_run);
  const PlaneWriter writer{{shared.staged, tiles.side * tiles.side}};
  // If there are several slices, each lies within one factor.
  Plane* const first_plane = (first_run < factor_runs ? a : b) + first_run % factor_runs * 32 * writer.plane;
  shared.wait<0>();
  for (Place place = tiles.own(), next; tiles.has(place); place = next) {
    next = tiles.after(place);
    const Normed<width> y(raw, Tokens(tiles, place).of, eps);
    Sums<64> both;
    both.start(y, shared.weights);
    tiles.prefetch_rows(x, next);
    Plane* const planes[2] = {tiles.in_planes(first_plane, place), tiles.in_planes(b, place)};
    const auto half_masks = fetched.times(0.5f, mask);
    fetched = Mask(tiles, next, mask);
    unrolled<runs>([&](int run) {
      const auto p_bias = shared.bias(64 * run), g_bias = shared.bias(64 * run + 32);
      both.finish();
      if (run + 1 == runs) raw = Tokens(tiles, next).load(x);
      Packed<Plane, 32> gated;
      unrolled<2>([&](int half) {
        gated.fill(0, half, [&](int k) {
          return masked_gate(both(1, half, k), g_bias[k], half_masks[half]) * (both(0, half, k) + p_bias[k]);
        });
      });
      writer.stage(gated.runs[0], run);  // its barrier keeps ptxas from spreading the gates between the products
      if (run + 1 < runs) both.start(y, shared.weights + (run + 1) * (width / 64));
      writer.flush(planes[run / factor_runs], run % factor_runs);
    });
  }
}

// What the last pass and its backward share: the norms of x and t, and their projections.
template <int MoreStaged> struct Output {
  using Reader = PlaneReader<hidden>;
  static constexpr int channels = width / variant::out_slices, g_size = channels * width, p_size = channels * hidden;
  Shared<g_size + p_size, 2 * width, Reader::size + MoreStaged, g_size> shared;
  Reader reader;
  const Plane* t;
  Tiles tiles;

  OPKIT_INLINE Output(const Operand* weights, const float* biases, const Plane* t, Tiles tiles)
      : shared(biases + in_rows, weights + in_size + first_channel() * width,
               weights + in_size + g_out_size + first_channel() * hidden),
        reader{{shared.staged, tiles.side * tiles.side}},
        t(t),
        tiles(tiles) {
    start(tiles.own());
  }

  OPKIT_INLINE static int first_channel() { return variant::out_slices > 1 ? blockIdx.x * channels : 0; }

  OPKIT_INLINE void start(Place place) const {
    if (tiles.has(place)) reader.start(tiles.in_planes(t, place));
    commit_copies();
  }

  OPKIT_INLINE Packed<Plane, hidden> take(Place next) const {
    Packed<Plane, hidden> raw;
    wait_for_copies(), sync_group();
    unrolled<hidden / 32>([&](int run) { reader.read(raw.runs[run], run); });
    sync_group();
    start(next);
    return raw;
  }

  OPKIT_INLINE WideTile<Operand> p_out() const { return shared.weights + g_size / wide_tile_size; }

  // `use(run, half, p, gate)` gets functions of k, for the 64 channels from `first` on.
  // `inputs_are_free()` comes before that, once the products have read y and z.
  template <class Free, class Use> OPKIT_INLINE void project(const Normed<width>& y, const Normed<hidden>& z, int first,
                                                             Free inputs_are_free, Use use) const {
    Sums<64> p, g;
    g.start(y, shared.weights + first * width / wide_tile_size);
    p.start(z, p_out() + first * hidden / wide_tile_size);
    g.finish(), p.finish();
    inputs_are_free();
    unrolled<2>([&](int run) {
      const int channel = first_channel() + first + 32 * run;
      const auto g_bias = shared.bias(channel), p_bias = shared.bias(width + channel);
      unrolled<2>([&](int half) {
        use(
            run, half, [&](int k) { return p(run, half, k) + p_bias[k]; },
            [&](int k) { return gate_of(g(run, half, k), g_bias[k]); });
      });
    });
  }
};

// x and t to the output.
OPKIT_INLINE void project_out(View<const Storage, 4> x, const Plane* t, const Operand* weights, const float* biases,
                              View<Storage, 4> out, Tiles tiles, float eps) {
  const Output<0> output(weights, biases, t, tiles);
  auto raw = Tokens(tiles, tiles.own()).load(x);
  output.shared.wait<1>();
  for (Place place = tiles.own(), next; tiles.has(place); place = next) {
    next = tiles.after(place);
    const Tokens tokens(tiles, place);
    const Normed<hidden> z(output.take(next), tokens.of, eps);
    tiles.prefetch_rows(x, next);
    const Normed<width> y(raw, tokens.of, eps);
    unrolled<Output<0>::channels / 64>([&](int part) {
      const auto load_next = [&] {
        if (part + 1 == Output<0>::channels / 64) raw = Tokens(tiles, next).load(x);
      };
      Packed<Storage, 64> result;
      output.project(y, z, 64 * part, load_next, [&](int run, int half, auto p, auto gate) {
        result.fill(run, half, [&](int k) { return p(k) * gate(k); });
      });
      tokens.store(result, out, output.first_channel() + 64 * part);
    });
  }
}

// The gradients of t and of g_out's result. For p_out's weight, if wanted: the gradient of its result, and its input.
OPKIT_INLINE void project_out_backward(View<const Storage, 4> x, const Plane* t, View<const Storage, 4> grad_out,
                                       const Operand* weights, const float* biases, Plane* grad_t, Operand* grad_g,
                                       Operand* grad_p, Operand* normed, Tiles tiles, float eps) {
  const Output<PlaneWriter::size> output(weights, biases, t, tiles);
  auto raw = Tokens(tiles, tiles.own()).load(x);
  output.shared.wait<1>();
  const PlaneWriter writer{{output.shared.staged + output.reader.size, output.reader.plane}};
  for (Place place = tiles.own(), next; tiles.has(place); place = next) {
    next = tiles.after(place);
    const Tokens tokens(tiles, place);
    const auto gradient = tokens.load(grad_out);
    const Normed<hidden> z(output.take(next), tokens.of, eps);
    if (normed)
      unrolled<2>([&](int half) { z.store_with_one(half, tiles.row(normed, hidden + 32, place.tile, half)); });
    const Normed<width> y(raw, tokens.of, eps);

    Packed<Operand, width> of_p;
    unrolled<width / 64>([&](int part) {
      Packed<Operand, 64> of_g;
      output.project(
          y, z, 64 * part, [] {},
          [&](int run, int half, auto p, auto gate) {
            const auto slopes = [&](int k) {
              return GatedSlopes::of(gradient(2 * part + run, half, k), p(k), gate(k));
            };
            of_p.fill(2 * part + run, half, [&](int k) { return slopes(k).p; });
            of_g.fill(run, half, [&](int k) { return slopes(k).g; });
          });
      unrolled<2>([&](int half) { of_g.store(half, tiles.row(grad_g, width, place.tile, half) + 64 * part); });
    });
    raw = Tokens(tiles, next).load(x);
    if (grad_p) unrolled<2>([&](int half) { of_p.store(half, tiles.row(grad_p, width, place.tile, half)); });

    Sums<hidden> of_z;
    of_z.start<true>(of_p, output.p_out()), of_z.finish();
    const auto of_t = z.gradient<Plane>(of_z);
    unrolled<hidden / 32>(
        [&](int run) { writer.stage(of_t.runs[run], run), writer.flush(tiles.in_planes(grad_t, place), run); });
  }
}

// The gradients of x and the mask. For the weights, if wanted: the gradients of all projections of y, and y
// itself, in scratch that starts at the first tile.
OPKIT_INLINE void project_in_backward(View<const Storage, 4> x, AnyView<3> mask, const Plane* grad_a,
                                      const Plane* grad_b, const Operand* grad_g_out, const Operand* weights,
                                      const float* biases, View<Storage, 4> grad_x, float* grad_mask,
                                      Operand* grad_projected, Operand* normed, Tiles tiles, float eps) {
  using Reader = PlaneReader<hidden>;
  const Shared<in_size + g_out_size, in_rows, 2 * Reader::size> shared(biases, weights);
  const auto reader = [&](int factor) {
    return Reader{{shared.staged + factor * Reader::size, tiles.side * tiles.side}};
  };
  const auto start = [&](int factor, Place place) {
    if (tiles.has(place)) reader(factor).start(tiles.in_planes(factor ? grad_b : grad_a, place));
    commit_copies();
  };
  start(0, tiles.own()), start(1, tiles.own());
  auto raw = Tokens(tiles, tiles.own()).load(x);
  Mask fetched(tiles, tiles.own(), mask);
  shared.wait<2>();

  for (Place place = tiles.own(), next; tiles.has(place); place = next) {
    next = tiles.after(place);
    const Tokens tokens(tiles, place);
    Packed<Operand, width> of_g_out;
    unrolled<2>([&](int half) { of_g_out.load(half, tiles.row(grad_g_out, width, place.tile, half)); });
    const Normed<width> y(raw, tokens.of, eps);
    const auto projected = [&](int half) {
      return tiles.row(grad_projected, in_rows + width, place.tile - tiles.first, half);
    };
    if (normed)
      unrolled<2>([&](int half) {
        y.store_with_one(half, tiles.row(normed, width + 32, place.tile - tiles.first, half));
        of_g_out.store(half, projected(half) + in_rows);
      });

    Sums<width> of_y;
    of_y.start<true>(of_g_out, shared.weights + in_size / wide_tile_size), of_y.finish();
    const auto masks = fetched.times(1, mask);
    fetched = Mask(tiles, next, mask);
    float of_mask[2] = {};
#pragma unroll 1
    for (int factor = 0; factor < 2; ++factor) {
      wait_for_copies<1>(), sync_group();
#pragma unroll 1
      for (int run = 0; run < hidden / 32; ++run) {
        const int row = 2 * hidden * factor + 64 * run;
        // Not earlier: this kernel's own writes would push it out of L2.
        if (row == in_rows - 64 && tiles.has(next))
          tiles.prefetch_row(tiles.row(grad_g_out, width, next.tile, fetching_half()));
        const auto own_weights = shared.weights + row / 64 * (width / 64);
        Sums<64> both;
        both.start(y, own_weights);
        Packed<Plane, 32> gradient;
        reader(factor).read(gradient.runs[0], run);
        const auto p_bias = shared.bias(row), g_bias = shared.bias(row + 32);
        both.finish();
        Packed<Operand, 64> of_both;
        unrolled<2>([&](int half) {
          const auto p = [&](int k) { return both(0, half, k) + p_bias[k]; };
          const auto slopes = [&](int k) {
            return GatedSlopes::of(gradient(0, half, k), p(k), gate_of(both(1, half, k), g_bias[k]));
          };
          unrolled<8>([&](int k) { of_mask[half] += slopes(k).p * p(k); });
          of_both.fill(0, half, [&](int k) { return masks[half] * slopes(k).p; });
          of_both.fill(1, half, [&](int k) { return masks[half] * slopes(k).g; });
        });
        of_y.start<true>(of_both, own_weights, true);
        if (grad_projected)
          unrolled<2>([&](int half) {
            Operand* const place = projected(half) + 2 * hidden * factor + 32 * run + lane_channel();
            of_both.runs[0][half].store_global(place), of_both.runs[1][half].store_global(place + hidden);
          });
        of_y.finish();
      }
      sync_group();
      start(factor, next);
    }
    raw = Tokens(tiles, next).load(x);
    if (grad_x) tokens.store(y.gradient<Storage>(of_y), grad_x);
    if (grad_mask)
      unrolled<2>([&](int half) {
        const float total = warp_sum<4>(of_mask[half]);
        if (lane_channel() == 0) *tiles.row(grad_mask, 1, place.tile, half) = total;
      });
  }
}

}  // namespace triangle::fused
