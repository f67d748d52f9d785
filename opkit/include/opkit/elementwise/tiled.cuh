// The loop for any strides and any broadcast. The axes are columns (innermost), rows and the rest. A thread keeps
// its columns and walks down rows, so it divides indices once, and sums a broadcast gradient in registers.
#pragma once

#include <opkit/operand.cuh>

namespace opkit::elementwise {

// How a gradient is written. With `partial` it is a buffer of Real sums that the host adds up, which keeps the
// result deterministic where atomics would not.
enum Sum : int { partial = 1, over_columns = 2, over_rows = 4 };

template <int K> struct Tiled {
  int64 size[config::max_axes];  // columns, rows, then the rest
  int64 stride[K][config::max_axes];
  int64 rest_count;
  int axes, steps;
  int period;  // if not 0, short rows were joined so that packs fit, and this is the length that they had
  unsigned column_blocks, row_blocks;
  Kind kind[K];
  int sum[K];
};

// Packed: a thread's columns are neighbours, moved 16 bytes at a time. Else they lie a block's width apart, so
// that a warp's single-value accesses still fall side by side.
template <class Map, bool Packed> struct Tile {
  using Real = config::Real;
  static constexpr int V = pack_width, K = Map::slots;

  // What a thread holds of one operand between the load and its use.
  struct Loaded {
    Pack<Stored, V> pack;
    Stored values[Packed ? 1 : V];
    int64 offset;  // of one that is worked out
  };

  const Slots<K>& slots;
  const Tiled<K>& layout;
  int64 offset[K] = {};  // of each operand's next access
  int64 column;
  bool live;  // false past the end of the other axes
  int spacing, columns = 0, rows;  // this thread has `columns` columns, `spacing` apart, in `rows` rows

  OPKIT_INLINE Tile(const Slots<K>& slots, const Tiled<K>& layout) : slots(slots), layout(layout) {
    const unsigned column_block = blockIdx.x % layout.column_blocks, outer = blockIdx.x / layout.column_blocks;
    const unsigned row_block = outer % layout.row_blocks;
    int64 rest = int64(outer / layout.row_blocks) * blockDim.z + threadIdx.z;
    live = rest < layout.rest_count;
#pragma unroll 1
    for (int axis = 2; axis < layout.axes; ++axis) {
      const int64 next = rest / layout.size[axis], index = rest - next * layout.size[axis];
#pragma unroll
      for (int k = 0; k < K; ++k) offset[k] += index * layout.stride[k][axis];
      rest = next;
    }
    const int64 lane = int64(column_block) * blockDim.x + threadIdx.x;
    column = Packed ? lane * V : int64(column_block) * blockDim.x * V + threadIdx.x;
    const int64 row = int64(row_block) * layout.steps * blockDim.y + threadIdx.y;
    spacing = Packed ? 1 : blockDim.x;
    if (live) columns = Packed ? V * (column < layout.size[0]) : strides_within(layout.size[0] - column, spacing, V);
    rows = live ? strides_within(layout.size[1] - row, blockDim.y, layout.steps) : 0;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const int sum = Map::sums && k >= Map::reads ? layout.sum[k] : 0;
      offset[k] += (sum & over_columns ? lane / 32 : column) * layout.stride[k][0];
      offset[k] += (sum & over_rows ? row_block : row) * layout.stride[k][1];
    }
  }

  // How many of 0, stride, 2 stride, ... lie below `room`, up to `most`. The stride is a power of two.
  OPKIT_INLINE static int strides_within(int64 room, int stride, int most) {
    return room <= 0 ? 0 : int(min((room + stride - 1) >> (__ffs(stride) - 1), int64(most)));
  }

  OPKIT_INLINE Operand operand(int k) const { return {slots.slot[k], layout.kind[k], Map::role(k)}; }
  OPKIT_INLINE bool is_immediate(int k) const { return config::tensors > 1 && layout.kind[k] == Kind::immediate; }
  OPKIT_INLINE void next_row(int k) { offset[k] += blockDim.y * layout.stride[k][1]; }

  OPKIT_INLINE void load_first(int k, Loaded& loaded) {
    if (is_immediate(k)) return;
    if (!Packed || !layout.period || layout.stride[k][1] != 0 || layout.stride[k][0] == 0)
      return load(k, loaded);
    Real values[V];
    int at = unsigned(column) % layout.period;
#pragma unroll
    for (int i = 0; i < V; ++i, at = at + 1 == layout.period ? 0 : at + 1)
      values[i] = widen(operand(k).load_stored(offset[k] + (at - column) * layout.stride[k][0]));
    loaded.pack = Pack<Stored, V>::of(values);
  }

  // What is the same in every row, as a bias is, stays in registers.
  OPKIT_INLINE void load_next(int k, Loaded& loaded) {
    if (layout.stride[k][1] != 0) load(k, loaded);
  }

  OPKIT_INLINE void load(int k, Loaded& loaded) {
    if (operand(k).is_worked_out()) {
      loaded.offset = offset[k];
    } else if constexpr (Packed) {
      if (layout.stride[k][0] == 0) loaded.values[0] = operand(k).load_stored(offset[k]);
      else loaded.pack = operand(k).load_pack(offset[k]);
    } else {
      each_column(k, [&](int i, int64 at) { loaded.values[i] = operand(k).load_stored(at); });
    }
    next_row(k);
  }

  OPKIT_INLINE void unpack(int k, const Loaded& loaded, Real (&values)[V]) const {
    if (operand(k).is_worked_out()) return operand(k).work_out(loaded.offset, spacing * layout.stride[k][0], values);
    const bool constant = Packed ? layout.stride[k][0] == 0 : is_immediate(k);
    const Real value = is_immediate(k) ? Real(slots.slot[k].value) : widen(loaded.values[0]);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if constexpr (Packed) values[i] = constant ? value : loaded.pack[i];
      else values[i] = constant ? value : widen(loaded.values[i]);
    }
  }

  OPKIT_INLINE void store(int k, const Real (&values)[V]) {
    if constexpr (Packed) operand(k).store_pack(offset[k], values);
    else each_column(k, [&](int i, int64 at) { operand(k).store(at, values[i]); });
    next_row(k);
  }

  template <class Visit> OPKIT_INLINE void each_column(int k, Visit visit) const {
    const bool dense = k >= Map::reads && !config::mutates;  // as every new tensor is
    const int64 step = dense ? spacing : spacing * layout.stride[k][0];
    int64 at = offset[k];
#pragma unroll
    for (int i = 0; i < V; ++i, at += step)
      if (i < columns) visit(i, at);
  }

  // Whole warps call this, since it may shuffle. Only `writing` threads store.
  OPKIT_INLINE void store_partial(int k, const Real (&values)[V], bool writing) {
    Real* const partials = static_cast<Real*>(slots.slot[k].data);
    if (layout.sum[k] & over_columns) {
      Real total = 0;
#pragma unroll
      for (int i = 0; i < V; ++i) total += writing && i < columns ? values[i] : 0;
#pragma unroll 1
      for (int distance = min(int(blockDim.x), 32) / 2; distance > 0; distance /= 2)
        total += __shfl_xor_sync(~0u, total, distance);
      if (writing && threadIdx.x % 32 == 0) partials[offset[k]] = total;
    } else if (writing) {
      each_column(k, [&](int i, int64 at) { partials[at] = values[i]; });
    }
    next_row(k);
  }

  // Adds up the block's rows, which leaves one row of partial sums per block.
  OPKIT_INLINE void store_row_sums(int k, Real (&sums)[V]) {
    __shared__ Real staged[V][config::threads];
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < V; ++i) staged[i][thread] = sums[i];
    __syncthreads();
    if (threadIdx.y == 0) {
#pragma unroll 1
      for (int y = 1; y < int(blockDim.y); ++y) {
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i] += staged[i][thread + y * blockDim.x];
      }
    }
    store_partial(k, sums, threadIdx.y == 0 && live);
  }
};

template <class Map, bool Packed, int K>
OPKIT_INLINE void tiled(const Slots<K>& slots, const config::Scalars& scalars, const Tiled<K>& layout) {
  using Real = config::Real;
  constexpr int R = Map::reads, W = Map::writes, V = pack_width;
  Tile<Map, Packed> tile(slots, layout);
  typename Tile<Map, Packed>::Loaded loaded[R] = {};
  const int rows = tile.columns > 0 ? tile.rows : 0;
  Real sums[W][V] = {};
#pragma unroll
  for (int r = 0; r < R; ++r)
    if (rows > 0) tile.load_first(r, loaded[r]);
  // A thread that has run out of rows stays if its warp may shuffle.
#pragma unroll 1
  for (int step = 0; step < (Map::sums ? layout.steps : rows); ++step) {
    Real in[R][V], out[W][V];
#pragma unroll
    for (int r = 0; r < R; ++r) tile.unpack(r, loaded[r], in[r]);
#pragma unroll
    for (int r = 0; r < R; ++r)
      if (step + 1 < rows) tile.load_next(r, loaded[r]);  // the next row travels while this one is computed
    Map::apply(scalars, in, out);
    const bool live = step < rows;
#pragma unroll
    for (int w = 0; w < W; ++w) {
      const int sum = Map::sums ? layout.sum[R + w] : 0;
      if (sum & over_rows) {
#pragma unroll
        for (int i = 0; i < V; ++i)
          if (live) sums[w][i] += out[w][i];
      } else if (sum) {
        tile.store_partial(R + w, out[w], step < tile.rows);  // a warp with no columns still owes its zero
      } else if (live && (W == 1 || layout.kind[R + w] != Kind::absent)) {
        tile.store(R + w, out[w]);
      }
    }
  }
  if constexpr (Map::sums) {
#pragma unroll
    for (int w = 0; w < W; ++w)
      if (layout.sum[R + w] & over_rows) tile.store_row_sums(R + w, sums[w]);
  }
}

}  // namespace opkit::elementwise
