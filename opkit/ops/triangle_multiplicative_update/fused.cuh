// The kernels for 16-bit products at the widths 64 and 128. A block keeps its weights in shared memory for the whole
// launch, and each of its warpgroups takes tiles on its own, so that one's loads overlap another's arithmetic.
//
// The folded weights are matrices of 64 x 64 tiles, in the order in, g_out, p_out. In `in`, 32 rows of p alternate
// with the 32 rows of g that gate them.
#pragma once

#include "fragments.cuh"
#include "parameters.cuh"

namespace triangle::fused {

constexpr int width = variant::width, hidden = variant::hidden;
constexpr int in_rows = 4 * hidden, in_size = in_rows * width, g_out_size = width * width, p_out_size = width * hidden;

OPKIT_INLINE void fold(const Parameters& all, Operand* weights, float* biases) {
  triangle::fold(all, width, hidden, [&](int row, int column, float value) {
    const bool last = row >= in_rows + width, is_gate = row < in_rows ? row / hidden % 2 : !last;
    if (row < in_rows) row = row / (2 * hidden) * 2 * hidden + row % hidden / 32 * 64 + is_gate * 32 + row % 32;
    const int columns = last ? hidden : width;
    if (column == columns) {
      biases[row] = is_gate ? value * float(-log2_e) : value;
      return;
    }
    if (last) row -= in_rows + width;
    const int tile = (last ? in_size + g_out_size : 0) + (row / 64 * (columns / 64) + column / 64) * wide_tile_size;
    weights[tile + wide_swizzled(shuffled(row % 64), shuffled(column % 64))] = narrow<Operand>(value);
  });
}

// `bias` is as `fold` stores it.
OPKIT_INLINE float gate_of(float g, float bias) {
  return fast_reciprocal(1 + fast_exp2(fmaf(g, float(-log2_e), bias)));
}

// The tiles `first` to `end`, and this warpgroup's share of them.
struct Tiles {
  int first, end, tokens, side;

  OPKIT_INLINE int own() const { return first + blockIdx.x + gridDim.x * (warp_index() / 4); }
  OPKIT_INLINE int step() const { return gridDim.x * (blockDim.x / group_size); }

  template <class T> OPKIT_INLINE T* in_planes(T* planes, int index) const {
    return planes + Tile(index, side).in_planes(hidden, side);
  }

  // The scratch row of a lane's token.
  template <class T> OPKIT_INLINE static T* row(T* scratch, int pitch, int index, int half) {
    return scratch + (int64(index) * tile_tokens + lane_token(half)) * pitch;
  }

  template <class T> OPKIT_INLINE static void prefetch_row(const T* row) {
    for (int byte = threadIdx.x % 2 * 128; byte < width * sizeof(T); byte += 256)
      prefetch(reinterpret_cast<const char*>(row) + byte);
  }

  OPKIT_INLINE void prefetch_rows(const View<const Storage, 4>& rows, int index) const {
    const Token token = Tile(index, side).token(threadIdx.x % group_size / 2, tokens, side);
    if (index < end && token.exists) prefetch_row(token.in(rows));
  }
};

// A lane's two tokens.
struct Tokens {
  Token of[2];

  OPKIT_INLINE Tokens(const Tiles& tiles, int index) {
    const Tile tile(index, tiles.side);
    unrolled<2>([&](int half) {
      of[half] = tile.token(lane_token(half), tiles.tokens, tiles.side);
      of[half].exists &= index < tiles.end;
    });
  }

  OPKIT_INLINE Packed<Storage, width> load(const View<const Storage, 4>& rows) const {
    Packed<Storage, width> values;
    unrolled<2>([&](int half) { values.load(half, of[half].in(rows), of[half].exists); });
    return values;
  }

  template <int Width>
  OPKIT_INLINE void store(const Packed<Storage, Width>& values, const View<Storage, 4>& rows, int from = 0) const {
    unrolled<2>([&](int half) {
      if (of[half].exists) values.store(half, of[half].in(rows) + from);
    });
  }
};

// A tile's x and mask. Each kernel starts these loads as soon as the tile before has registers to spare.
struct Input {
  Tokens tokens;
  Packed<Storage, width> x;
  Fetched masks[2];

  OPKIT_INLINE Input(const Tiles& tiles, int index, const View<const Storage, 4>& rows, const AnyView<3>& mask = {})
      : tokens(tiles, index), x(tokens.load(rows)), masks{tokens.of[0].mask_in(mask), tokens.of[1].mask_in(mask)} {}
};

// A block's shared memory: weights, then `GroupSize` staged values for each warpgroup, then biases.
template <int Weights, int Biases, int GroupSize> struct Shared {
  WideTile<Operand> weights;
  Plane* staged;
  float* biases;

  OPKIT_INLINE Shared(const Operand* all_weights, const float* all_biases) {
    Operand* const values = dynamic_shared<Operand>();
    Plane* const groups = reinterpret_cast<Plane*>(values + Weights);
    weights = WideTile<Operand>::at(values);
    staged = groups + threadIdx.x / group_size * GroupSize;
    biases = reinterpret_cast<float*>(groups + blockDim.x / group_size * GroupSize);
    for (int i = 8 * threadIdx.x; i < Weights; i += 8 * blockDim.x) copy_async(values + i, all_weights + i);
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
  const Shared<in_size, in_rows, PlaneWriter::size> shared(weights, biases);
  Input input(tiles, tiles.own(), x, mask);
  const PlaneWriter writer{{shared.staged, tiles.side * tiles.side}};
  shared.wait<0>();
  for (int index = tiles.own(); index < tiles.end; index += tiles.step()) {
    const Normed<width> y(input.x, input.tokens.of, eps);
    Plane* const planes[2] = {tiles.in_planes(a, index), tiles.in_planes(b, index)};
    constexpr int runs = hidden / 32;
    Sums<64> both;
    both.start(y, shared.weights);
    tiles.prefetch_rows(x, index + tiles.step());
    const float masks[2] = {input.masks[0].value(), input.masks[1].value()};
    unrolled<2 * runs>([&](int run) {
      const auto p_bias = shared.bias(64 * run), g_bias = shared.bias(64 * run + 32);
      both.finish();
      if (run + 1 == 2 * runs) input = Input(tiles, index + tiles.step(), x, mask);
      Packed<Plane, 32> gated;
      unrolled<2>([&](int half) {
        gated.fill(0, half, [&](int k) {
          return masks[half] * gate_of(both(1, half, k), g_bias[k]) * (both(0, half, k) + p_bias[k]);
        });
      });
      if (run + 1 < 2 * runs) both.start(y, shared.weights + (run + 1) * (width / 64));
      writer.write(gated.runs[0], planes[run / runs], run % runs);
    });
  }
}

// What the last pass and its backward share: the norms of x and t, and their projections.
template <int MoreStaged> struct Output {
  using Reader = PlaneReader<hidden>;
  Shared<g_out_size + p_out_size, 2 * width, Reader::size + MoreStaged> shared;
  Reader reader;
  const Plane* t;
  Tiles tiles;

  OPKIT_INLINE Output(const Operand* weights, const float* biases, const Plane* t, Tiles tiles)
      : shared(weights + in_size, biases + in_rows),
        reader{{shared.staged, tiles.side * tiles.side}},
        t(t),
        tiles(tiles) {
    start(tiles.own());
  }

  OPKIT_INLINE void start(int index) const {
    if (index < tiles.end) reader.start(tiles.in_planes(t, index));
    commit_copies();
  }

  OPKIT_INLINE Packed<Plane, hidden> take(int index) const {
    Packed<Plane, hidden> raw;
    wait_for_copies(), sync_group();
    unrolled<hidden / 32>([&](int run) { reader.read(raw.runs[run], run); });
    sync_group();
    start(index + tiles.step());
    return raw;
  }

  OPKIT_INLINE WideTile<Operand> p_out() const { return shared.weights + g_out_size / wide_tile_size; }

  // `use(run, half, p, gate)` gets functions of k, for the 64 channels from `first` on.
  // `inputs_are_free()` comes before that, once the products have read y and z.
  template <class Free, class Use> OPKIT_INLINE void project(const Normed<width>& y, const Normed<hidden>& z, int first,
                                                             Free inputs_are_free, Use use) const {
    Sums<64> p, g;
    g.start(y, shared.weights + first * width / wide_tile_size), p.start(z, p_out() + first * hidden / wide_tile_size);
    g.finish(), p.finish();
    inputs_are_free();
    unrolled<2>([&](int run) {
      const auto g_bias = shared.bias(first + 32 * run), p_bias = shared.bias(width + first + 32 * run);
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
  Input input(tiles, tiles.own(), x);
  output.shared.wait<1>();
  for (int index = tiles.own(); index < tiles.end; index += tiles.step()) {
    const Tokens tokens = input.tokens;
    const Normed<hidden> z(output.take(index), tokens.of, eps);
    tiles.prefetch_rows(x, index + tiles.step());
    const Normed<width> y(input.x, tokens.of, eps);
    unrolled<width / 64>([&](int part) {
      const auto load_next = [&] {
        if (part + 1 == width / 64) input = Input(tiles, index + tiles.step(), x);
      };
      Packed<Storage, 64> result;
      output.project(y, z, 64 * part, load_next, [&](int run, int half, auto p, auto gate) {
        result.fill(run, half, [&](int k) { return p(k) * gate(k); });
      });
      tokens.store(result, out, 64 * part);
    });
  }
}

// The gradients of t and of g_out's result. For p_out's weight, if wanted: the gradient of its result, and its input.
OPKIT_INLINE void project_out_backward(View<const Storage, 4> x, const Plane* t, View<const Storage, 4> grad_out,
                                       const Operand* weights, const float* biases, Plane* grad_t, Operand* grad_g,
                                       Operand* grad_p, Operand* normed, Tiles tiles, float eps) {
  const Output<PlaneWriter::size> output(weights, biases, t, tiles);
  Input input(tiles, tiles.own(), x);
  output.shared.wait<1>();
  const PlaneWriter writer{{output.shared.staged + output.reader.size, output.reader.plane}};
  for (int index = tiles.own(); index < tiles.end; index += tiles.step()) {
    const Tokens tokens = input.tokens;
    const auto gradient = tokens.load(grad_out);
    const Normed<hidden> z(output.take(index), tokens.of, eps);
    if (normed) unrolled<2>([&](int half) { z.store_with_one(half, tiles.row(normed, hidden + 32, index, half)); });
    const Normed<width> y(input.x, tokens.of, eps);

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
      unrolled<2>([&](int half) { of_g.store(half, tiles.row(grad_g, width, index, half) + 64 * part); });
    });
    input = Input(tiles, index + tiles.step(), x);
    if (grad_p) unrolled<2>([&](int half) { of_p.store(half, tiles.row(grad_p, width, index, half)); });

    Sums<hidden> of_z;
    of_z.start<true>(of_p, output.p_out()), of_z.finish();
    const auto of_t = z.gradient<Plane>(of_z);
    unrolled<hidden / 32>([&](int run) { writer.write(of_t.runs[run], tiles.in_planes(grad_t, index), run); });
  }
}

// The gradients of x and the mask. For the weights, if wanted: the gradients of all projections of y, and y
// itself, in scratch that starts at the first tile.
OPKIT_INLINE void project_in_backward(View<const Storage, 4> x, AnyView<3> mask, const Plane* grad_a,
                                      const Plane* grad_b, const Operand* grad_g_out, const Operand* weights,
                                      const float* biases, View<Storage, 4> grad_x, float* grad_mask,
                                      Operand* grad_projected, Operand* normed, Tiles tiles, float eps) {
  using Reader = PlaneReader<hidden>;
  const Shared<in_size + g_out_size, in_rows, 2 * Reader::size> shared(weights, biases);
  const auto reader = [&](int factor) {
    return Reader{{shared.staged + factor * Reader::size, tiles.side * tiles.side}};
  };
  const auto start = [&](int factor, int index) {
    if (index < tiles.end) reader(factor).start(tiles.in_planes(factor ? grad_b : grad_a, index));
    commit_copies();
  };
  start(0, tiles.own()), start(1, tiles.own());
  Input input(tiles, tiles.own(), x, mask);
  shared.wait<2>();

  for (int index = tiles.own(); index < tiles.end; index += tiles.step()) {
    const Tokens tokens = input.tokens;
    Packed<Operand, width> of_g_out;
    unrolled<2>([&](int half) { of_g_out.load(half, tiles.row(grad_g_out, width, index, half)); });
    const Normed<width> y(input.x, tokens.of, eps);
    const auto projected = [&](int half) {
      return tiles.row(grad_projected, in_rows + width, index - tiles.first, half);
    };
    if (normed)
      unrolled<2>([&](int half) {
        y.store_with_one(half, tiles.row(normed, width + 32, index - tiles.first, half));
        of_g_out.store(half, projected(half) + in_rows);
      });

    Sums<width> of_y;
    of_y.start<true>(of_g_out, shared.weights + in_size / wide_tile_size), of_y.finish();
    const float masks[2] = {input.masks[0].value(), input.masks[1].value()};
    float of_mask[2] = {};
#pragma unroll 1
    for (int factor = 0; factor < 2; ++factor) {
      wait_for_copies<1>(), sync_group();
#pragma unroll 1
      for (int run = 0; run < hidden / 32; ++run) {
        const int row = 2 * hidden * factor + 64 * run;
        // Not earlier: this kernel's own writes would push it out of L2.
        if (row == in_rows - 64 && index + tiles.step() < tiles.end)
          tiles.prefetch_row(grad_g_out +
                             (int64(index + tiles.step()) * tile_tokens + threadIdx.x % group_size / 2) * width);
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
      start(factor, index + tiles.step());
    }
    input = Input(tiles, index + tiles.step(), x, mask);
    if (grad_x) tokens.store(y.gradient<Storage>(of_y), grad_x);
    if (grad_mask)
      unrolled<2>([&](int half) {
        const float total = warp_sum<4>(of_mask[half]);
        if (lane_channel() == 0) *tiles.row(grad_mask, 1, index, half) = total;
      });
  }
}

}  // namespace triangle::fused
