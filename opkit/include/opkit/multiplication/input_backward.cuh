// The fused kernel after the triangle product's backward.
#pragma once

#include "fused.cuh"

namespace triangle::fused {

// The gradients of the mask and of x, to which the residual's is `passed`. For the weights, if wanted, it writes
// y to scratch that starts at the first tile. Beside that go the gradients of y's projections for cuBLAS, or the mask
// for InputSums.
struct ProjectInBackward {
  static constexpr int groups = variant::in_groups, stages = variant::in_stages;
  static constexpr int held = out_first, pieces = held / y_piece, biases = in_rows;
  // The gradients of a and b come through two buffers of so many channels.
  static constexpr int chunk = stages ? 64 : hidden, chunks = 2 * hidden / chunk;
  using Reader = StagedReader<chunk>;
  static constexpr int staged = 2 * Reader::size + wide * y_piece;
  View<const Storage, 4> x;
  AnyView<3> mask;
  const Plane *grad_a, *grad_b;
  const Operand* grad_g_out;
  View<const Storage, 4> passed;
  View<Storage, 4> grad_x;
  float* grad_mask;
  Operand *grad_projected, *normed;
  float* dense_mask;
  float eps;

  OPKIT_INLINE static int first_weight() { return 0; }
  OPKIT_INLINE static int first_bias() { return 0; }

  template <class Shared> OPKIT_INLINE void operator()(const Shared& shared, const Tiles& tiles) const {
    const auto reader = [&](int index) { return Reader{shared.staged + index % 2 * Reader::size, tiles.side * tiles.side}; };
    const auto start = [&](int index, Place place) {
      start_reading(reader(index), index < chunks / 2 ? grad_a : grad_b, tiles, place, index * chunk % hidden);
    };
    const Parked<Operand, width> parked{reinterpret_cast<Operand*>(shared.staged + 2 * Reader::size)};
    start(0, tiles.own()), start(1, tiles.own());
    Packed<Storage, width> raw;
    if (!wide) raw = Tokens(tiles, tiles.own()).load(x);
    Mask fetched(tiles, tiles.own(), mask);
    shared.template wait<2>();

    for (Place place = tiles.own(), next; tiles.has(place); place = next) {
      next = tiles.after(place);
      const Tokens tokens(tiles, place);
      const auto projected = [&](int half) {
        return tiles.row(grad_projected, in_rows + width, place.tile - tiles.first, half);
      };
      if (wide) raw = tokens.load(x);
      Packed<Operand, 64> of_g_out[parts];
      unrolled<2 * parts>([&](int i) {
        of_g_out[i / 2].load(i % 2, tiles.row(grad_g_out, width, place.tile, i % 2) + i / 2 * 64);
      });
      Normed<width> y(raw, tokens.of, eps);
      if constexpr (wide) parked.put(y), fence_shared();
      const auto masks = fetched.times(1, mask);
      fetched = Mask(tiles, next, mask);
      if (normed)
        unrolled<2>([&](int half) {
          if constexpr (variant::sums) {
            if (lane_channel() == 0) dense_mask[int64(place.tile) * tile_tokens + shuffled(lane_token(half))] = masks[half];
            return y.store(half, tiles.row(normed, width, place.tile, half));
          }
          y.store_with_one(half, tiles.row(normed, width + 32, place.tile - tiles.first, half));
          unrolled<parts>([&](int part) { of_g_out[part].store(half, projected(half) + in_rows + 64 * part); });
        });

      Sums<width> of_y;
      unrolled<parts>([&](int part) { shared.template multiply<true>(of_y, of_g_out[part], part * y_piece, part > 0); });
      float of_mask[2] = {};
#pragma unroll 1
      for (int index = 0; index < chunks; ++index) {
        wait_for_copies<1>(), sync_group();
#pragma unroll 1
        for (int own_run = 0; own_run < chunk / 32; ++own_run) {
          const int run = index * (chunk / 32) + own_run;
          if (run == 2 * hidden / 32 - 1) prefetch_next(tiles, place, next);
          const auto weights = shared.take(in_first + run * y_piece);
          Sums<64> both;
          if constexpr (wide) start_product(both, parked, weights);
          else start_product(both, y, weights);
          Packed<Plane, 32> gradient;
          reader(index).read(gradient.runs[0], own_run);
          const auto p_bias = shared.bias(64 * run), g_bias = shared.bias(64 * run + 32);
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
          of_y.template start<true>(of_both, weights, true);
          if (!variant::sums && grad_projected)
            unrolled<2>([&](int half) {
              Operand* const own = projected(half) + 32 * run + (index >= chunks / 2) * hidden + lane_channel();
              of_both.runs[0][half].store_global(own), of_both.runs[1][half].store_global(own + hidden);
            });
          of_y.finish(), shared.release();
        }
        sync_group();
        if (index + 2 < chunks) start(index + 2, place);
        else start(index + 2 - chunks, next);
      }
      if (!wide) raw = Tokens(tiles, next).load(x);
      if (grad_x) store_grad_x(tokens, y, parked, of_y);
      if (grad_mask)
        unrolled<2>([&](int half) {
          const float total = warp_sum<4>(of_mask[half]);
          if (lane_channel() == 0) *tiles.row(grad_mask, 1, place.tile, half) = total;
        });
    }
  }

  // Not before a tile's last run: this kernel's own writes would push it out of L2.
  OPKIT_INLINE void prefetch_next(const Tiles& tiles, Place place, Place next) const {
    if (passed) tiles.prefetch_rows(passed, place);
    if (wide) tiles.prefetch_rows(x, next);
    if (tiles.has(next)) tiles.prefetch_row(tiles.row(grad_g_out, width, next.tile, fetching_half()));
  }

  // `passed` is loaded as far ahead as there are registers for.
  OPKIT_INLINE void store_grad_x(const Tokens& tokens, Normed<width>& y, const Parked<Operand, width>& parked,
                                 const Sums<width>& of_y) const {
    constexpr int runs = width / 32, ahead = wide ? 8 / sizeof(Storage) : runs;
    Packed<Storage, 32> more[runs];
    const auto load = [&](int run) { more[run] = tokens.load<32>(passed, 32 * run, bool(passed)); };
    if constexpr (wide) parked.get(y);
    else unrolled<ahead>(load);
    const auto of_x = y.gradient(of_y);
    if (wide) unrolled<ahead>(load);
    unrolled<runs>([&](int run) {
      if constexpr (wide) parked.get(y.runs[run], run);
      Packed<Storage, 32> result;
      unrolled<2>([&](int half) {
        result.fill(0, half, [&](int k) { return of_x(run, half, k) + more[run](0, half, k); });
      });
      if (run + ahead < runs) load(run + ahead);
      tokens.store(result, grad_x, 32 * run);
    });
  }
};

}  // namespace triangle::fused
