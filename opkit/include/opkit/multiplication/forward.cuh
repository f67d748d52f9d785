// The fused kernels before and after the triangle product. Where their weights do not fit, they are streamed, or each
// block holds those for a slice of the output channels.
#pragma once

#include "fused.cuh"

namespace triangle::fused {

// PTX promises a relative error of 2^-11.
OPKIT_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The mask times the gate.
OPKIT_INLINE float masked_gate(float g, float bias, float half_mask) {
  if constexpr (by_tanh) return fmaf(fast_tanh(fmaf(g, 0.5f, bias)), half_mask, half_mask);
  return 2 * half_mask * gate_of(g, bias);
}

// x to a and b.
struct ProjectIn {
  static constexpr int groups = variant::in_groups, stages = variant::in_stages, slices = variant::in_slices;
  static constexpr int biases = in_rows / slices, pieces = biases / 64, held = pieces * y_piece;
  static constexpr int staged = PlaneWriter::size;
  View<const Storage, 4> x;
  AnyView<3> mask;
  Plane *a, *b;
  float eps;

  OPKIT_INLINE static int first_run() { return slices > 1 ? blockIdx.x * pieces : 0; }
  OPKIT_INLINE static int first_weight() { return in_first + first_run() * y_piece; }
  OPKIT_INLINE static int first_bias() { return 64 * first_run(); }

  template <class Shared> OPKIT_INLINE void operator()(const Shared& shared, const Tiles& tiles) const {
    constexpr int factor_runs = hidden / 32;
    auto raw = Tokens(tiles, tiles.own()).load(x);
    Mask fetched(tiles, tiles.own(), mask);
    const PlaneWriter writer{shared.staged, tiles.side * tiles.side};
    // If there are several slices, each lies within one factor.
    Plane* const first_plane = (first_run() < factor_runs ? a : b) + first_run() % factor_runs * 32 * writer.plane;
    shared.template wait<0>();
    for (Place place = tiles.own(), next; tiles.has(place); place = next) {
      next = tiles.after(place);
      const Normed<width> y(raw, Tokens(tiles, place).of, eps);
      Sums<64> both;
      start_product(both, y, shared.take(0));
      tiles.prefetch_rows(x, next);
      Plane* const planes[2] = {tiles.in_planes(first_plane, place), tiles.in_planes(b, place)};
      const auto half_masks = fetched.times(0.5f, mask);
      fetched = Mask(tiles, next, mask);
      unrolled<pieces>([&](int run) {
        const auto p_bias = shared.bias(64 * run), g_bias = shared.bias(64 * run + 32);
        both.finish(), shared.release();
        if (run + 1 == pieces) raw = Tokens(tiles, next).load(x);
        Packed<Plane, 32> gated;
        unrolled<2>([&](int half) {
          gated.fill(0, half, [&](int k) {
            return masked_gate(both(1, half, k), g_bias[k], half_masks[half]) * (both(0, half, k) + p_bias[k]);
          });
        });
        writer.stage(gated, run);  // its barrier keeps ptxas from spreading the gates between the products
        if (run + 1 < pieces) start_product(both, y, shared.take((run + 1) * y_piece));
        writer.flush(gated, planes[run / factor_runs], run % factor_runs);
      });
    }
  }
};

// x and t to the output.
struct ProjectOut {
  static constexpr int groups = variant::out_groups, stages = variant::out_stages, slices = variant::out_slices;
  static constexpr int own_parts = parts / slices, held = own_parts * out_part, pieces = 2 * own_parts;
  static constexpr int biases = 2 * width, staged = PlaneReader<hidden>::size;
  View<const Storage, 4> x;
  const Plane* t;
  View<Storage, 4> out;
  bool residual;
  Dropout dropout;
  float eps;

  OPKIT_INLINE static int first_part() { return slices > 1 ? blockIdx.x * own_parts : 0; }
  OPKIT_INLINE static int first_weight() { return out_first + first_part() * out_part; }
  OPKIT_INLINE static int first_bias() { return in_rows; }

  template <class Shared> OPKIT_INLINE void operator()(const Shared& shared, const Tiles& tiles) const {
    const PlaneReader<hidden> reader{shared.staged, tiles.side * tiles.side};
    start_reading(reader, t, tiles, tiles.own());
    auto raw = Tokens(tiles, tiles.own()).load(x);
    shared.template wait<1>();
    for (Place place = tiles.own(), next; tiles.has(place); place = next) {
      next = tiles.after(place);
      const Tokens tokens(tiles, place);
      Kept kept(dropout, tiles, tokens);
      const auto raw_t = reader.take(tiles.in_planes(t, place));
      start_reading(reader, t, tiles, next);
      tiles.prefetch_rows(x, next);
      const Normed<width> y(raw, tokens.of, eps);
      const Normed<hidden> z(raw_t, tokens.of, eps);
      kept.skip(2 * first_part());
      unrolled<own_parts>([&](int part) {
        const int from = 64 * (first_part() + part);
        Sums<64> g, p;
        start_product(g, y, shared.take(part * out_part));
        if (stages) g.finish(), shared.release();
        const auto sum = tokens.load<64>(x, from, residual);  // again, from the cache, to save registers
        shared.multiply(p, z, part * out_part + y_piece), g.pin_all();
        if (part + 1 == own_parts) raw = Tokens(tiles, next).load(x);
        unrolled<2>([&](int run) {
          const auto g_bias = shared.bias(from + 32 * run), p_bias = shared.bias(width + from + 32 * run);
          Packed<Storage, 32> result;
          unrolled<2>([&](int half) {
            result.fill(0, half, [&](int k) {
              const float update = (p(run, half, k) + p_bias[k]) * gate_of(g(run, half, k), g_bias[k]);
              return kept(update, 2 * part + run, half, k, sum(run, half, k));
            });
          });
          tokens.store(result, out, from + 32 * run);
        });
      });
    }
  }
};

}  // namespace triangle::fused
