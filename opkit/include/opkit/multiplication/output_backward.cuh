// The fused kernel before the triangle product's backward.
#pragma once

#include <opkit/projections/outer.cuh>

#include "fused.cuh"

namespace triangle::fused {

// It gives the gradients of t and of g_out's result. Its two forms differ in what they do for the weights' gradients.
struct OutputBackward {
  static constexpr int groups = variant::out_groups, stages = variant::out_stages;
  static constexpr int held = out_size, pieces = 3 * parts, biases = 2 * width;
  static_assert(width == hidden || !(stages || wide || variant::sums));
  View<const Storage, 4> x;
  const Plane* t;
  View<const Storage, 4> grad_out;
  Plane* grad_t;
  Operand *grad_g, *grad_p, *normed;
  float* sums;
  Dropout dropout;
  float eps;

  OPKIT_INLINE static int first_weight() { return out_first; }
  OPKIT_INLINE static int first_bias() { return in_rows; }

  OPKIT_INLINE static void store(const Packed<Operand, 64>& values, Operand* scratch, Place place, int part) {
    unrolled<2>([&](int half) { values.store(half, Tiles::row(scratch, width, place.tile, half) + 64 * part); });
  }

  // For 64 channels. `keep` gets the gradient of p, and that of g is returned.
  template <class Shared, class Y, class Z, class Keep>
  OPKIT_INLINE static Packed<Operand, 64> through_gate(const Shared& shared, const Y& y, const Z& z, int part,
                                                       const Packed<Storage, 64>& gradient, const Kept& kept, Keep keep) {
    Sums<64> g, p;
    shared.multiply(g, y, part * out_part);
    Packed<Operand, 64> of_p, of_g;
    float by_p[2][2][8];  // what p is multiplied by for g's gradient
    unrolled<4>([&](int i) {
      const int run = i / 2, half = i % 2;
      const auto bias = shared.bias(64 * part + 32 * run);
      of_p.fill(run, half, [&](int k) {
        const float gate = gate_of(g(run, half, k), bias[k]);
        const float slope = kept(gradient(run, half, k) * gate, 2 * part + run, half, k);
        by_p[run][half][k] = slope * (1 - gate);
        return slope;
      });
    });
    keep(of_p);
    shared.multiply(p, z, part * out_part + y_piece);
    unrolled<4>([&](int i) {
      const int run = i / 2, half = i % 2;
      const auto bias = shared.bias(width + 64 * part + 32 * run);
      of_g.fill(run, half, [&](int k) { return by_p[run][half][k] * (p(run, half, k) + bias[k]); });
    });
    return of_g;
  }

  OPKIT_INLINE static void write(const Normed<hidden>& z, const Sums<hidden>& of_z, PlaneWriter writer, Plane* tile) {
    const auto of_t = z.gradient(of_z);
    unrolled<hidden / 32>([&](int run) {
      Packed<Plane, 32> values;
      unrolled<2>([&](int half) { values.fill(0, half, [&](int k) { return of_t(run, half, k); }); });
      writer.stage(values, run), writer.flush(values, tile, run);
    });
  }
};

// If they are wanted, it writes the gradient of p_out's result and its input, for cuBLAS to multiply.
struct OutputBackwardToScratch : OutputBackward {
  static constexpr int staged = PlaneReader<hidden>::size + PlaneWriter::size;

  template <class Shared> OPKIT_INLINE void operator()(const Shared& shared, const Tiles& tiles) const {
    const PlaneReader<hidden> reader{shared.staged, tiles.side * tiles.side};
    const Parked<Operand, width> parked{reinterpret_cast<Operand*>(shared.staged)};  // where t was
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
      const auto raw_t = reader.take(nullptr);
      if (!wide) start_reading(reader, t, tiles, next);
      const Normed<hidden> z(raw_t, tokens.of, eps);
      if (normed)
        unrolled<2>([&](int half) { z.store_with_one(half, tiles.row(normed, hidden + 32, place.tile, half)); });
      const Normed<width> y(raw, tokens.of, eps);

      const Kept kept(dropout, tiles, tokens);
      Packed<Operand, 64> of_p[parts];
      unrolled<parts>([&](int part) {
        if (wide) gradients[part] = tokens.load<64>(grad_out, 64 * part);
        const auto keep = [&](const Packed<Operand, 64>& values) {
          if constexpr (wide) parked.put(values, 2 * part);
          else of_p[part] = values;
          if (grad_p) store(values, grad_p, place, part);
        };
        store(through_gate(shared, y, z, part, gradients[part], kept, keep), grad_g, place, part);
      });
      if (wide) tiles.prefetch_rows(x, next);
      else raw = Tokens(tiles, next).load(x);

      Sums<hidden> of_z;
      unrolled<parts>([&](int part) {
        if constexpr (wide) parked.get(of_p[part], 2 * part);
        if (wide && part + 1 == parts) sync_group(), start_reading(reader, t, tiles, next);
        shared.template multiply<true>(of_z, of_p[part], part * out_part + y_piece, part > 0);
      });
      write(z, of_z, {shared.staged + reader.size, reader.plane}, tiles.in_planes(grad_t, place));
    }
  }
};

// It sums them itself, if they are wanted. The first warpgroup has p_out's and the second g_out's, each for the tiles of
// both. Those sums take half the registers, so all else waits in shared memory.
struct OutputBackwardWithSums : OutputBackward {
  enum Slot { of_t_at, z_at, y_at, of_p_at, of_g_at, slots };
  static constexpr int staged = slots * y_piece;

  template <class Shared> OPKIT_INLINE void operator()(const Shared& shared, const Tiles& tiles) const {
    const int group = warp_index() / 4;
    const auto slot = [&](int index) {
      return Parked<Operand, width>{reinterpret_cast<Operand*>(shared.staged) + index * y_piece};
    };
    const PlaneReader<hidden> reader{shared.staged, tiles.side * tiles.side};
    start_reading(reader, t, tiles, tiles.own());
    tiles.prefetch_rows(x, tiles.own()), tiles.prefetch_rows(grad_out, tiles.own());
    shared.template wait<1>();
    projections::OuterSums<width, width> outer;
    Place place = tiles.own();
    for (int first = tiles.first + blockIdx.y; first < tiles.end; first += tiles.step.tile) {
      float scales[2];
      if (tiles.has(place)) {
        const Tokens tokens(tiles, place);
        const auto raw = tokens.load(x);
        const auto raw_t = reader.take(nullptr);
        start_reading(reader, t, tiles, tiles.after(place));
        const Normed<hidden> z(raw_t, tokens.of, eps);
        slot(z_at).put(z), scales[0] = z.scales[0], scales[1] = z.scales[1];
        slot(y_at).put(Normed<width>(raw, tokens.of, eps));
        const Kept kept(dropout, tiles, tokens);
        auto gradient = tokens.load<64>(grad_out);
        tiles.prefetch_rows(x, tiles.after(place)), tiles.prefetch_rows(grad_out, tiles.after(place));
        fence_shared(), sync_group();
        unrolled<parts>([&](int part) {
          const auto keep = [&](const Packed<Operand, 64>& of_p) {
            slot(of_p_at).put(of_p, 2 * part);
            if (part + 1 < parts) gradient = tokens.load<64>(grad_out, 64 * (part + 1));
          };
          const auto of_g = through_gate(shared, slot(y_at), slot(z_at), part, gradient, kept, keep);
          slot(of_g_at).put(of_g, 2 * part), store(of_g, grad_g, place, part);
        });
      }
      __syncthreads();
#pragma unroll 1
      for (int owner = 0; sums && owner < 2 && first + owner * gridDim.y < tiles.end; ++owner) {
        const int shift = (owner - group) * slots + group;
        outer.add<tile_tokens>(slot(of_p_at + shift).tiles, slot(z_at + shift).tiles);
      }
      __syncthreads();
      if (tiles.has(place)) {
        Sums<hidden> of_z;
        unrolled<parts>([&](int part) {
          Packed<Operand, 64> of_p;
          slot(of_p_at).get(of_p, 2 * part);
          shared.template multiply<true>(of_z, of_p, part * out_part + y_piece, part > 0);
        });
        Normed<hidden> z(scales);
        slot(z_at).get(z);
        write(z, of_z, {shared.staged + of_g_at * y_piece, reader.plane}, tiles.in_planes(grad_t, place));
      }
      place = tiles.after(place);
    }
    if (sums) store_sums(outer, sums + (2 * blockIdx.y + group) * (width * sums_pitch));
  }

  // Parked channels lie in the order of `shuffled`.
  OPKIT_INLINE static void store_sums(const projections::OuterSums<width, width>& outer, float* corner) {
    unrolled<width / 32>([&](int i) {
      const int part = i / 2, half = i % 2;
      float* const row = corner + (64 * part + shuffled(lane_token(half))) * sums_pitch;
      Packed<float, width> values;
      unrolled<width / 32>([&](int run) { values.fill(run, half, [&](int k) { return outer.sums[part](run, half, k); }); });
      values.store(half, row);
      if (lane_channel() == 0) Pack<float, 8>::filled(outer.totals[2 * half + part]).store_global(row + width);
    });
  }
};

using ProjectOutBackward = select_type<variant::sums, OutputBackwardWithSums, OutputBackwardToScratch>;

}  // namespace triangle::fused
