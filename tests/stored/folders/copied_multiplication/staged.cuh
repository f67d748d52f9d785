// The kernels for any widths and precision, between which cuBLAS does the projections. Normalised values have a 1 after
// their last channel, which meets the folded bias, and then zeros up to the pitch.
#pragma once

#include "parameters.cuh"

namespace triangle::staged {

constexpr int threads = 256;

// A warp's token, for tensors that hold a token's channels side by side.
struct Warp {
  int64 index;
  Token token;
  int width;
  bool packed;

  OPKIT_INLINE Warp(int tokens, int side, int width)
      : index(int64(blockIdx.x) * (threads / warp_size) + threadIdx.x / warp_size),
        token(Tile(index / tile_tokens, side).token(index % tile_tokens, tokens, side)),
        width(width),
        packed(width % 8 == 0) {}

  // `step(channel, run)` gets this lane's runs of channels. Rows are aligned if their width allows.
  template <int N> struct Run {
    static constexpr int size = N;
    template <class T> OPKIT_INLINE static Pack<T, N> load(const T* address) { return Pack<T, N>::load(address); }
    template <class T, class Value> OPKIT_INLINE static void store(T* address, Value value) {
      Real values[N];
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] = value(k);
      Pack<T, N>::of(values).store_global(address);
    }
  };

  template <class Step> OPKIT_INLINE void each(Step step) const {
    const int lane = threadIdx.x % warp_size;
    if (packed) {
      for (int channel = 4 * lane; channel < width; channel += 4 * warp_size) step(channel, Run<4>{});
    } else {
      for (int channel = lane; channel < width; channel += warp_size) step(channel, Run<1>{});
    }
  }

  template <class A, class B, class Term> OPKIT_INLINE Real mean(const A* a, const B* b, Term term) const {
    Real total = 0;
    each([&](int channel, auto run) {
      const auto left = run.load(a + channel);
      const auto right = run.load(b + channel);
#pragma unroll
      for (int k = 0; k < run.size; ++k) total += term(left[k], right[k]);
    });
    return warp_sum(total) / width;
  }

  // Measured from the first value, the mean of a constant row is exact.
  OPKIT_INLINE Moments moments(const Storage* x, Real eps) const {
    const Real first = widen(x[0]), center = first + mean(x, x, [&](Real value, Real) { return value - first; });
    return {center, rsqrt(mean(x, x, [&](Real value, Real) { return (value - center) * (value - center); }) + eps)};
  }

  OPKIT_INLINE void clear(Operand* row) const {
    each([&](int channel, auto run) { run.store(row + channel, [](int) { return 0; }); });
  }
};

OPKIT_INLINE void normalize_rows(View<const Storage, 4> x, View<Operand, 2> normed, Warp warp, Real eps) {
  Operand* const row = &normed(warp.index, 0);
  for (int channel = warp.width + threadIdx.x % warp_size; channel < normed.strides[0]; channel += warp_size)
    row[channel] = narrow<Operand>(Real(channel == warp.width));
  if (!warp.token.exists) return warp.clear(row);
  const Storage* const values = warp.token.in(x);
  const Moments moments = warp.moments(values, eps);
  warp.each([&](int channel, auto run) {
    const auto pack = run.load(values + channel);
    run.store(row + channel, [&](int k) { return moments(pack[k]); });
  });
}

OPKIT_INLINE void normalize_rows_backward(View<const Storage, 4> x, View<const Operand, 2> grad_normed,
                                          View<Storage, 4> grad_x, Warp warp, Real eps) {
  if (!warp.token.exists) return;
  const Storage* const values = warp.token.in(x);
  const Operand* const gradients = &grad_normed(warp.index, 0);
  const Moments moments = warp.moments(values, eps);
  const NormSlope slope{moments.scale, warp.mean(gradients, values, [](Real g, Real) { return g; }),
                        warp.mean(gradients, values, [&](Real g, Real value) { return g * moments(value); })};
  warp.each([&](int channel, auto run) {
    const auto pack = run.load(values + channel);
    const auto gradient = run.load(gradients + channel);
    run.store(warp.token.in(grad_x) + channel, [&](int k) { return slope(gradient[k], moments(pack[k])); });
  });
}

OPKIT_INLINE void gate_rows(const Operand* p, const Operand* g, View<Storage, 4> out, Warp warp) {
  if (!warp.token.exists) return;
  const int64 row = warp.index * warp.width;
  warp.each([&](int channel, auto run) {
    const auto value = run.load(p + row + channel), gate = run.load(g + row + channel);
    run.store(warp.token.in(out) + channel, [&](int k) { return value[k] * sigmoid(gate[k]); });
  });
}

// The gradients replace p and g.
OPKIT_INLINE void gate_rows_backward(Operand* p, Operand* g, View<const Storage, 4> grad_out, Warp warp) {
  p += warp.index * warp.width, g += warp.index * warp.width;
  if (!warp.token.exists) return warp.clear(p), warp.clear(g);
  warp.each([&](int channel, auto run) {
    const auto value = run.load(p + channel), gate = run.load(g + channel);
    const auto gradient = run.load(warp.token.in(grad_out) + channel);
    const auto slopes = [&](int k) { return GatedSlopes::of(gradient[k], value[k], sigmoid(gate[k])); };
    run.store(p + channel, [&](int k) { return slopes(k).p; });
    run.store(g + channel, [&](int k) { return slopes(k).g; });
  });
}

// A block's tile, for tensors that hold a channel's tokens side by side: planes, and scratch [channels, all tokens].
// A thread has four tokens, and every sixteenth channel.
struct Columns {
  static constexpr int count = 4, lanes = tile_tokens / count, slices = threads / lanes;
  using Run = Warp::Run<count>;
  Token tokens[count];
  int64 in_planes, in_scratch, plane, all;
  int hidden;

  OPKIT_INLINE Columns(int real_tokens, int side, int hidden)
      : plane(side * side), all(int64(gridDim.x) * tile_tokens), hidden(hidden) {
    const Tile tile(blockIdx.x, side);
    const int offset = threadIdx.x % lanes * count;
#pragma unroll
    for (int k = 0; k < count; ++k) tokens[k] = tile.token(offset + k, real_tokens, side);
    in_planes = tile.in_planes(hidden, side) + offset, in_scratch = int64(blockIdx.x) * tile_tokens + offset;
  }

  template <class T> OPKIT_INLINE T* of_planes(T* data, int channel) const {
    return data + in_planes + channel * plane;
  }
  template <class T> OPKIT_INLINE T* of_scratch(T* data, int channel) const {
    return data + in_scratch + channel * all;
  }

  template <class Step> OPKIT_INLINE void each(Step step) const {
#pragma unroll 4
    for (int channel = threadIdx.x / lanes; channel < hidden; channel += slices) step(channel);
  }

  // `add(channel, totals)` adds one channel's terms.
  template <class Add> OPKIT_INLINE Pack<Real, count> sum(Add add) const {
    __shared__ Pack<Real, count> partial[slices][lanes];
    Real totals[count] = {};
    each([&](int channel) { add(channel, totals); });
    partial[threadIdx.x / lanes][threadIdx.x % lanes] = Pack<Real, count>::of(totals);
    __syncthreads();
    Pack<Real, count> total = partial[0][threadIdx.x % lanes];
    for (int slice = 1; slice < slices; ++slice) {
#pragma unroll
      for (int k = 0; k < count; ++k) total.words[k] += partial[slice][threadIdx.x % lanes][k];
    }
    __syncthreads();
    return total;
  }

  template <class Load, class Term> OPKIT_INLINE Pack<Real, count> sum(Load load, Term term) const {
    return sum([&](int channel, Real(&totals)[count]) {
      const auto loaded = load(channel);
#pragma unroll
      for (int k = 0; k < count; ++k) totals[k] += term(loaded, k);
    });
  }

  OPKIT_INLINE void measure(Moments (&moments)[count], const Plane* t, Real eps) const {
    const auto load = [&](int channel) { return Run::load(of_planes(t, channel)); };
    const auto first = load(0);
    const auto offsets = sum(load, [&](const auto& values, int k) { return values[k] - first[k]; });
#pragma unroll
    for (int k = 0; k < count; ++k) moments[k] = {first[k] + offsets[k] / hidden, 1};
    const auto squares =
        sum(load, [&](const auto& values, int k) { return moments[k](values[k]) * moments[k](values[k]); });
#pragma unroll
    for (int k = 0; k < count; ++k) moments[k].scale = tokens[k].exists ? rsqrt(squares[k] / hidden + eps) : 0;
  }

  OPKIT_INLINE Pack<Real, count> masks(AnyView<3> mask) const {
    Pack<Real, count> values;
#pragma unroll
    for (int k = 0; k < count; ++k) {
      const Token own = tokens[k];
      values.words[k] = own.exists && mask ? mask.load(own.example, own.i, own.j) : own.exists;
    }
    return values;
  }
};

// `projected` has the rows of p, and then those of g.
OPKIT_INLINE void gate_columns(const Operand* projected, AnyView<3> mask, Plane* planes, const Columns& tile) {
  const auto masks = tile.masks(mask);
  tile.each([&](int channel) {
    const auto p = Columns::Run::load(tile.of_scratch(projected, channel));
    const auto g = Columns::Run::load(tile.of_scratch(projected, tile.hidden + channel));
    Columns::Run::store(tile.of_planes(planes, channel), [&](int k) { return masks[k] * sigmoid(g[k]) * p[k]; });
  });
}

// The gradients replace `projected`. That of the mask is added.
OPKIT_INLINE void gate_columns_backward(Operand* projected, AnyView<3> mask, const Plane* grad_planes, Real* grad_mask,
                                        const Columns& tile) {
  const auto masks = tile.masks(mask);
  const auto of_mask = tile.sum([&](int channel, Real(&totals)[Columns::count]) {
    Operand *const p_at = tile.of_scratch(projected, channel), *const g_at =
                                                                   tile.of_scratch(projected, tile.hidden + channel);
    const auto p = Columns::Run::load(p_at), g = Columns::Run::load(g_at);
    const auto gradient = Columns::Run::load(tile.of_planes(grad_planes, channel));
    GatedSlopes slopes[Columns::count];
#pragma unroll
    for (int k = 0; k < Columns::count; ++k) {
      slopes[k] = GatedSlopes::of(gradient[k], p[k], sigmoid(g[k]));
      totals[k] += slopes[k].p * p[k];
    }
    Columns::Run::store(p_at, [&](int k) { return masks[k] * slopes[k].p; });
    Columns::Run::store(g_at, [&](int k) { return masks[k] * slopes[k].g; });
  });
  if (!grad_mask || threadIdx.x >= Columns::lanes) return;
  Real* const total = tile.of_scratch(grad_mask, 0);
  Columns::Run::store(total, [&](int k) { return total[k] + of_mask[k]; });
}

OPKIT_INLINE void normalize_columns(const Plane* t, Operand* normed, int pitch, const Columns& tile, Real eps) {
  Moments moments[Columns::count];
  tile.measure(moments, t, eps);
  tile.each([&](int channel) {
    const auto values = Columns::Run::load(tile.of_planes(t, channel));
    Columns::Run::store(tile.of_scratch(normed, channel), [&](int k) { return moments[k](values[k]); });
  });
  for (int channel = tile.hidden + threadIdx.x / Columns::lanes; channel < pitch; channel += Columns::slices)
    Columns::Run::store(tile.of_scratch(normed, channel), [&](int) { return channel == tile.hidden; });
}

OPKIT_INLINE void normalize_columns_backward(const Plane* t, const Operand* grad_normed, Plane* grad_t,
                                             const Columns& tile, Real eps) {
  struct Both {
    Pack<Plane, Columns::count> values;
    Pack<Operand, Columns::count> gradients;
  };
  const auto load = [&](int channel) {
    return Both{Columns::Run::load(tile.of_planes(t, channel)),
                Columns::Run::load(tile.of_scratch(grad_normed, channel))};
  };
  Moments moments[Columns::count];
  tile.measure(moments, t, eps);
  const auto totals = tile.sum(load, [](const Both& both, int k) { return both.gradients[k]; });
  const auto along =
      tile.sum(load, [&](const Both& both, int k) { return both.gradients[k] * moments[k](both.values[k]); });
  NormSlope slopes[Columns::count];
#pragma unroll
  for (int k = 0; k < Columns::count; ++k)
    slopes[k] = {moments[k].scale, totals[k] / tile.hidden, along[k] / tile.hidden};
  tile.each([&](int channel) {
    const Both both = load(channel);
    Columns::Run::store(tile.of_planes(grad_t, channel),
                        [&](int k) { return slopes[k](both.gradients[k], moments[k](both.values[k])); });
  });
}

}  // namespace triangle::staged
