// The fused kernels before and after the triangle product's backward. Where their weights do not fit, they are streamed.
#pragma once

#include "fused.cuh"

namespace triangle::fused {

// At this width the sums of a norm's gradient take half the registers. So other values wait in shared memory, and the
// next tile's come only as far as L2.
constexpr bool wide = width > 128;

// The gradients of t and of g_out's result. For p_out's weight, if wanted: the gradient of its result, and its input.
struct ProjectOutBackward {
  static constexpr int groups = variant::out_groups, stages = variant::out_stages;
  static constexpr int held = out_size, pieces = 3 * parts, biases = 2 * width;
  static constexpr int staged = PlaneReader<hidden>::size + PlaneWriter::size;
  static_assert(width == hidden || !(stages || wide));
  View<const Storage, 4> x;
  const Plane* t;
  View<const Storage, 4> grad_out;
  Plane* grad_t;
  Operand *grad_g, *grad_p, *normed;
  Dropout dropout;
  float eps;

  OPKIT_INLINE static int first_weight() { return out_first; }
  OPKIT_INLINE static int first_bias() { return in_rows; }

  template <class Shared> OPKIT_INLINE void operator()(const Shared& shared, const Tiles& tiles) const {
    const PlaneReader<hidden> reader{shared.staged, tiles.side * tiles.side};
    const PlaneWriter writer{shared.staged + reader.size, reader.plane};
    const auto parked = [&](int part, int i) {  // where t was
      return reinterpret_cast<Operand*>(shared.staged) + 8 * ((4 * part + i) * group_size + threadIdx.x % group_size);
    };
    start_reading(reader, t, tiles, tiles.own());
    Packed<Storage, width> raw;
    if (!wide) raw = Tokens(tiles, tiles.own()).load(x);
    shared.template wait<1>();
    for (Place place = tiles.own(), next; tiles.has(place); place = next) {
      next = tiles.after(place);
      const Tokens tokens(tiles, place);
      Packed<Storage, 64> gradients[parts];
      if (wide) raw = tokens.load(x), tiles.prefetch_rows(grad_out, place);
      else unrolled<parts>([&](int part) { gradients[part] = tokens.load<64>(grad_out, 64 * part); });
      const Normed<width> y(raw, tokens.of, eps);
      const auto raw_t = reader.take(tiles.in_planes(t, place));
      if (!wide) start_reading(reader, t, tiles, next);
      const Normed<hidden> z(raw_t, tokens.of, eps);
      if (normed)
        unrolled<2>([&](int half) { z.store_with_one(half, tiles.row(normed, hidden + 32, place.tile, half)); });

      Packed<Operand, 64> of_p[parts];
      unrolled<parts>([&](int part) {
        const auto store = [&](const Packed<Operand, 64>& values, Operand* scratch) {
          unrolled<2>([&](int half) { values.store(half, tiles.row(scratch, width, place.tile, half) + 64 * part); });
        };
        if (wide) gradients[part] = tokens.load<64>(grad_out, 64 * part);
        const Kept kept(dropout, tiles, tokens, 64 * part);
        Sums<64> g, p;
        shared.multiply(g, y, part * out_part);
        float by_p[2][2][8];  // what p is multiplied by for g's gradient
        unrolled<4>([&](int i) {
          const int run = i / 2, half = i % 2;
          const auto bias = shared.bias(64 * part + 32 * run);
          of_p[part].fill(run, half, [&](int k) {
            const float gradient = kept(gradients[part](run, half, k), run, half, k);
            const auto slopes = GatedSlopes::of(gradient, 1, gate_of(g(run, half, k), bias[k]));
            by_p[run][half][k] = slopes.g;
            return slopes.p;
          });
          if (wide) of_p[part].runs[run][half].store(parked(part, i));
        });
        if (grad_p) store(of_p[part], grad_p);
        shared.multiply(p, z, part * out_part + y_piece);
        Packed<Operand, 64> of_g;
        unrolled<4>([&](int i) {
          const int run = i / 2, half = i % 2;
          const auto bias = shared.bias(width + 64 * part + 32 * run);
          of_g.fill(run, half, [&](int k) { return by_p[run][half][k] * (p(run, half, k) + bias[k]); });
        });
        store(of_g, grad_g);
      });
      if (wide) tiles.prefetch_rows(x, next);
      else raw = Tokens(tiles, next).load(x);

      Sums<hidden> of_z;
      unrolled<parts>([&](int part) {
        if (wide) unrolled<4>([&](int i) { of_p[part].runs[i / 2][i % 2] = Pack<Operand>::load(parked(part, i)); });
        if (wide && part + 1 == parts) sync_group(), start_reading(reader, t, tiles, next);
        shared.template multiply<true>(of_z, of_p[part], part * out_part + y_piece, part > 0);
      });
      const auto of_t = z.gradient(of_z);
      unrolled<hidden / 32>([&](int run) {
        Packed<Plane, 32> values;
        unrolled<2>([&](int half) { values.fill(0, half, [&](int k) { return of_t(run, half, k); }); });
        writer.stage(values, run), writer.flush(values, tiles.in_planes(grad_t, place), run);
      });
    }
  }
};

// The gradients of the mask and of x, to which the residual's is `passed`. For the weights, if wanted: the gradients of
// all projections of y, and y itself, in scratch that starts at the first tile.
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
      if constexpr (wide) parked.put(y);
      if (normed)
        unrolled<2>([&](int half) {
          y.store_with_one(half, tiles.row(normed, width + 32, place.tile - tiles.first, half));
          unrolled<parts>([&](int part) { of_g_out[part].store(half, projected(half) + in_rows + 64 * part); });
        });

      Sums<width> of_y;
      unrolled<parts>([&](int part) { shared.template multiply<true>(of_y, of_g_out[part], part * y_piece, part > 0); });
      const auto masks = fetched.times(1, mask);
      fetched = Mask(tiles, next, mask);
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
          if constexpr (wide) parked.start(both, weights);
          else both.start(y, weights);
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
          if (grad_projected)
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
    if constexpr (wide) unrolled<runs>([&](int run) { parked.get(y, run); });
    else unrolled<ahead>(load);
    const auto of_x = y.gradient(of_y);
    if (wide) unrolled<ahead>(load);
    unrolled<runs>([&](int run) {
      if constexpr (wide) parked.get(y, run);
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
