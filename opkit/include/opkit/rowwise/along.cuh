// The loops in which the threads of threadIdx.x share a row, in packs of 16 bytes; threadIdx.y counts rows.
//   Held:  rows that fit the registers, and are read once. Where packs would not be aligned, each is one value.
//   else:  any width, stride and alignment. Each reduction reads the row again, mostly from a cache.
#pragma once

#include <opkit/rowwise/row.cuh>

namespace opkit::rowwise {

using opkit::prefetch;

template <class Pass, bool Held> struct Along {
  static constexpr bool splits = !Held;
  static constexpr int K = Pass::slots, V = config::single ? 1 : pack_width, P = Pass::packs, full = (1 << V) - 1;
  static constexpr int R = Pass::row_reads, reads = R + Pass::column_reads;
  static constexpr int W = Pass::row_writes, S = Pass::column_sums;

  const Call<Pass>& call;
  int64 offset[K], row;
  unsigned chunk, row_block;
  bool live;
  // Places count from the column `begin`, which is negative by as much as aligns the packs of an odd-width row.
  // Those from `low` up to `high` exist.
  int64 begin;
  int low, high;
  bool aligned;  // in this row, every row operand's packs are
  int loaded;    // the tile in `packs`
  bool again;    // this pass is not the row's first
  int exchanges = 0;
  using Kept = select_type<config::single, Real, Stored>;  // a single value fills a register anyway
  Pack<Kept, V> packs[P][R + !R];
  Real sums[S + !S][P][V] = {};
  // Where registers allow, single values keep their columns too. Else each reduction loads them again, and repeats all
  // that it computes from them.
  static constexpr bool keeps_columns = config::single && S == 0 && reads > R && reads * P * sizeof(Real) <= 320;
  Pack<Real, V> columns[keeps_columns ? P : 1][reads - R + (reads == R)];

  OPKIT_INLINE int lane() const { return threadIdx.x; }
  OPKIT_INLINE int lanes() const { return blockDim.x; }
  OPKIT_INLINE int place_of(int tile, int p) const { return place_of(tile, p, lane()); }
  // With single values a warp takes one run of the row, so that a thread's addresses differ by constants.
  OPKIT_INLINE int place_of(int tile, int p, int lane) const {
    return config::single ? lane / 32 * 32 * P + lane % 32 + 32 * p : tile + (p * lanes() + lane) * V;
  }
  OPKIT_INLINE int64 stride(int k) const { return Held ? 1 : call.layout.column_stride[k]; }

  // A pack's columns that exist. For a whole pack this is a constant, which takes every test out of its code.
  struct Whole {
    static constexpr bool whole = true;
    static constexpr int mask = full;
    OPKIT_INLINE static constexpr bool has(int) { return true; }
  };
  struct Part {
    static constexpr bool whole = false;
    int mask;
    OPKIT_INLINE bool has(int i) const { return V == 1 ? mask : mask >> i & 1; }
  };

  // The lanes of a warp all take one path, so a warp at a row's end does not run both.
  template <class Use> OPKIT_INLINE void if_any(int place, Use use) const {
    if constexpr (config::single) return use(Part{place < (live ? high : 0)});  // too little work for a branch
    else if (!live || place >= high) return;
    else if constexpr (Held) use(Whole{});
    else if (const int first = place - lane() % 32 * V;
             aligned && first >= low && first + ::min(lanes(), 32) * V <= high)
      use(Whole{});
    else use(Part{full << ::max(low - place, 0) & full >> ::max(place + V - high, 0)});
  }

  template <class T> OPKIT_INLINE static bool is_aligned(const T* address) {
    return reinterpret_cast<unsigned long long>(address) % alignof(Pack<T, V>) == 0;
  }

  template <class T, class Mask> OPKIT_INLINE static Pack<T, V> gather(const T* address, int64 stride, Mask mask) {
    T values[V] = {};
#pragma unroll
    for (int i = 0; i < V; ++i, address += stride)
      if (mask.has(i)) values[i] = *address;
    return Pack<T, V>::of_stored(values);
  }

  // Held rows are faster past L1, unless a single warp turns one row into another.
  template <class T> OPKIT_INLINE Pack<T, V> load(const T* address) const {
    if (!Held && again) return Pack<T, V>::load_last(address);
    const bool through_l1 = !Held || (R == 1 && W > 0 && lanes() <= 32);
    return through_l1 ? Pack<T, V>::load(address) : Pack<T, V>::load_once(address);
  }

  template <class Mask> OPKIT_INLINE bool moves_whole(Mask mask) const {
    return Mask::whole || (!Held && aligned && mask.mask == full);
  }

  OPKIT_INLINE bool is_absent(int k) const { return Pass::may_be_absent(k) && call.layout.kind[k] == Kind::immediate; }

  OPKIT_INLINE void load_tile(int tile) {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (Pass::is_unread(r) || is_absent(r)) {
#pragma unroll
        for (int p = 0; p < P; ++p) packs[p][r] = Pack<Kept, V>::filled(Pass::when_absent(r));
        continue;
      }
      call.operand(r).typed([&](const auto* data) {
#pragma unroll
        for (int p = 0; p < P; ++p) {
          const int place = place_of(tile, p);
          if_any(place, [&](auto mask) {
            if (moves_whole(mask)) packs[p][r] = load(data + offset[r] + place).template as<Kept>();
            else packs[p][r] = gather(data + offset[r] + place * stride(r), stride(r), mask).template as<Kept>();
          });
        }
      });
    }
  }

  template <class Mask> OPKIT_INLINE Pack<Real, V> load_columns(int k, int place, Mask mask) const {
    using Columns = Pack<config::Column, V>;
    const config::Column* const data = call.columns(k) + (begin + place);
    if constexpr (config::single) {
      config::Column value = narrow<config::Column>(Pass::when_absent(k));
      if (mask.has(0) & !is_absent(k)) value = *data;
      return {{widen(value)}};
    }
    const int shift = int(begin) & (V - 1);
    Columns values;
    if (is_absent(k)) values = Columns::filled(Pass::when_absent(k));
    else if constexpr (Held) values = Columns::load(data);
    else if (mask.mask != full || begin + place - shift + 2 * V > call.layout.width) values = gather(data, 1, mask);
    else values = Columns::straddling(Columns::load(data - shift), Columns::load(data - shift + V), shift);
    return values.template as<Real>();
  }

  // Calls use(p, place, mask, inputs) for each pack that exists. The compiler drops the loads that go unused.
  template <class Use> OPKIT_INLINE void each_pack(int tile, Use use) {
#pragma unroll
    for (int p = 0; p < P; ++p) {
      const int place = place_of(tile, p);
      if_any(place, [&](auto mask) {
        Real in[V][reads + !reads];
#pragma unroll
        for (int k = 0; k < reads; ++k) {
          auto values = k < R           ? packs[p][k < R ? k : 0].template as<Real>()
                        : keeps_columns ? columns[keeps_columns ? p : 0][k < R ? 0 : k - R]
                                        : load_columns(k, place, mask);
          if (call.operand(k).is_worked_out())
            call.operand(k).work_out(offset[k] + place * stride(k), stride(k), values.words);
#pragma unroll
          for (int i = 0; i < V; ++i) in[i][k] = values[i];
        }
        use(p, place, mask, in);
      });
    }
  }

  template <class Use> OPKIT_INLINE void each_tile(Use use) {
    if constexpr (Held) {
      use(0);
    } else {
      // A later pass starts where the last one ended, and so meets what the registers and caches still hold.
      const int step = loaded > 0 ? -P * V * lanes() : P * V * lanes();
      again = loaded >= 0;
#pragma unroll 1
      for (int tile = step < 0 ? loaded : 0; tile >= 0 && tile < high; tile += step) {
        if (tile != loaded) load_tile(loaded = tile);
        use(tile);
      }
    }
  }

  template <class Use> OPKIT_INLINE void tiles(Use use) {
    each_tile([&](int tile) {
      use([&](auto visit) {
        each_pack(tile, [&](int, int place, auto mask, const auto& in) {
#pragma unroll
          for (int i = 0; i < V; ++i)
            if (mask.has(i)) visit(Pass::Element::of(in[i], begin + place + i));
        });
      });
    });
  }

  template <class F> OPKIT_INLINE void each(F f) {
    each_tile([&](int tile) {
      each_pack(tile, [&](int p, int place, auto mask, const auto& in) {
        Real out[W + S + 1][V];
#pragma unroll
        for (int i = 0; i < V; ++i) {
          auto element = Pass::Element::of(in[i], begin + place + i);
          f(element);
          element.give(out, i);
#pragma unroll
          for (int s = 0; s < S; ++s)
            if (mask.has(i)) sums[s][p][i] += out[W + s][i];
        }
#pragma unroll
        for (int w = 0, k = reads; w < W; ++w, ++k) {
          const bool wanted = !Pass::backward || call.layout.kind[k] != Kind::absent;
          if (wanted & (!config::single || mask.has(0)))
            call.operand(k).typed([&](auto* data) { store(data + offset[k], place, stride(k), mask, out[w]); });
        }
      });
    });
  }

  template <class T, class Mask>
  OPKIT_INLINE void store(T* address, int place, int64 stride, Mask mask, const Real (&values)[V]) const {
    if (!Held && moves_whole(mask)) return Pack<T, V>::of(values).store_streaming(address + place);
    if (config::single || moves_whole(mask)) return Pack<T, V>::of(values).store(address + place);
    address += place * stride;
#pragma unroll
    for (int i = 0; i < V; ++i, address += stride)
      if (mask.has(i)) *address = narrow<T>(values[i]);
  }

  OPKIT_INLINE void start_row() {
    live = row < call.layout.count;
    call.locate(row, offset);
    aligned = true;
    loaded = -1;
#pragma unroll
    for (int k = 0; k < (Held ? 0 : reads + W); ++k) {
      if ((k >= R && k < reads) || call.layout.kind[k] >= Kind::immediate) continue;
      offset[k] += begin * stride(k);
      call.operand(k).typed([&](const auto* data) { aligned &= stride(k) == 1 && is_aligned(data + offset[k]); });
    }
    if constexpr (Held) load_tile(0);
    if constexpr (keeps_columns) {
#pragma unroll
      for (int i = 0; i < P * (reads - R); ++i)
        if_any(place_of(0, i % P),
               [&](auto mask) { columns[i % P][i / P] = load_columns(R + i / P, place_of(0, i % P), mask); });
    }
  }

  template <class State> OPKIT_INLINE State combine(State state) {
    state = across_lanes(state, ::min(lanes(), 32));
    if (lanes() <= 32) return state;
    // Two buffers in turn need one barrier a reduction, where one would need two.
    __shared__ Words<State> of_warp[2][32];
    Words<State>* const mine = of_warp[exchanges++ % 2] + threadIdx.y * (lanes() / 32);
    if (lane() % 32 == 0) mine[lane() / 32] = Words<State>::from(state);
    __syncthreads();
    const int warps = lanes() / 32, group = 1 << (32 - __clz(warps - 1)), from = lane() % 32 & (group - 1);
    return across_lanes(from < warps ? mine[from].state() : State{}, group);
  }

  // Asking L2 for what comes next keeps the memory busy, and costs no registers.
  OPKIT_INLINE void prefetch_ahead() const {
    const auto& layout = call.layout;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (Pass::is_unread(r) || is_absent(r) || stride(r) != 1) continue;
      const bool next_row = layout.lookahead > 0 && row + layout.lookahead < layout.count;
      const bool later_tiles = !Held && S == 0 && Pass::reductions + (W > 0) > 1 && live;
      call.operand(r).typed([&](const auto* data) {
        constexpr int line = 64 / sizeof(*data);  // DRAM is read in pairs of sectors
        data += offset[r] + (next_row ? layout.lookahead * layout.stride[r][0] : 0);
        if (next_row || later_tiles)
#pragma unroll 1
          for (int place = (next_row ? low : P * V * lanes()) + lane() * line; place < ::min(high, 1 << 16);
               place += lanes() * line)
            prefetch(data + place);
      });
    }
  }

  // Adds up the block's rows, which leaves it one row of partial sums for each column gradient.
  OPKIT_INLINE void store_column_sums() {
    __shared__ Real staged[V][Pass::most_threads + 4];
    const int thread = threadIdx.y * lanes() + lane();
#pragma unroll
    for (int s = 0; s < S; ++s) {
      if (call.layout.kind[reads + W + s] == Kind::absent) continue;
      Real* const partials = static_cast<Real*>(call.slots.slot[reads + W + s].data) + row_block * call.layout.width;
#pragma unroll
      for (int p = 0; p < P; ++p) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < V; ++i) staged[i][thread] = sums[s][p][i];
        __syncthreads();
#pragma unroll 1
        for (int at = thread; at < lanes() * V; at += lanes() * blockDim.y) {
          Real total = 0;
#pragma unroll 2
          for (int y = 0; y < int(blockDim.y); ++y) total += staged[at % V][y * lanes() + at / V];
          const int place = place_of(0, p, at / V) + at % V;
          if (place >= low && place < high) partials[begin + place] = total;
        }
      }
    }
  }

  OPKIT_INLINE static void run(const Call<Pass>& call) {
    const auto& layout = call.layout;
    Along loop{call};
    loop.chunk = Held ? 0 : blockIdx.x / layout.row_blocks;
    loop.row_block = Held ? blockIdx.x : blockIdx.x % layout.row_blocks;
    // Rows V apart are aligned alike, so a thread keeps its columns from row to row.
    const bool interleaved = !Held && layout.interleave > 1;
    const int residue = interleaved ? loop.row_block % V : 0;
    loop.begin = Held ? 0 : loop.chunk * layout.span - residue * layout.width % V;
    loop.low = int(::max(-loop.begin, 0ll));
    loop.high = int(Held ? layout.width : ::min(layout.span, layout.width - loop.begin));
    const int64 step = int64(layout.row_blocks) * blockDim.y;
#pragma unroll 1
    for (int64 first = int64(loop.row_block - residue) * blockDim.y + residue; first < layout.count; first += step) {
      loop.row = first + threadIdx.y * (interleaved ? V : 1);
      loop.start_row();
      loop.prefetch_ahead();
      Row<Pass, Along>::run(call, loop);
    }
    if constexpr (S > 0)
      if (Held || layout.chunks == 1 || call.stage == Pass::reductions) loop.store_column_sums();
  }
};

// Adds the blocks' partial sums, in a fixed order. blockIdx.y picks the gradient.
template <int S> struct ColumnSums {
  int64 width;
  unsigned row_blocks;
  Kind kind[S];
};

template <int S> OPKIT_INLINE void finish_columns(const Slots<2 * S>& slots, const ColumnSums<S>& layout) {
  if (layout.kind[blockIdx.y] == Kind::absent) return;
  __shared__ Real staged[1024];
  const int64 column = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  const Real* const partials = static_cast<const Real*>(slots.slot[blockIdx.y].data) + column;
  Real total = 0;
  if (column < layout.width)
#pragma unroll 8
    for (unsigned block = threadIdx.y; block < layout.row_blocks; block += blockDim.y)
      total += partials[block * layout.width];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  staged[thread] = total;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if (int(threadIdx.y) < half) staged[thread] = total += staged[thread + half * blockDim.x];
  }
  if (threadIdx.y != 0 || column >= layout.width) return;
  void* const gradient = slots.slot[S + blockIdx.y].data;
  if (layout.kind[blockIdx.y] >= Kind::f32) static_cast<Real*>(gradient)[column] = total;
  else static_cast<Stored*>(gradient)[column] = narrow<Stored>(total);
}

}  // namespace opkit::rowwise
