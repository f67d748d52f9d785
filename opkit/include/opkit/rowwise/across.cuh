// The loop for a leading axis, where it is the rows that lie side by side in memory: threadIdx.x counts rows, and
// the threads of threadIdx.y share one. A `Short` row takes less work than finding it does, so a thread takes several.
#pragma once

#include <opkit/rowwise/row.cuh>

namespace opkit::rowwise {

template <class Pass, bool Short = false> struct Across {
  static constexpr bool splits = true;
  static constexpr int K = Pass::slots, R = Pass::row_reads, reads = R + Pass::column_reads, W = Pass::row_writes;
  static constexpr int batch = Pass::packs * 4 / (R + !R);  // single values are small, so many must be in flight

  const Call<Pass>& call;
  int64 offset[K], row;
  unsigned chunk;
  bool live;
  int exchanges = 0;

  OPKIT_INLINE int lane() const { return Short ? 0 : threadIdx.y; }
  OPKIT_INLINE int lanes() const { return Short ? 1 : blockDim.y; }

  template <int N> struct Batch {
    static constexpr int size = N;
    int64 first;
    int spacing;
    Stored rows[N][R + !R];
  };

  template <int N> OPKIT_INLINE Batch<N> load(int64 first) const {
    Batch<N> loaded{first, lanes()};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (Pass::may_be_absent(r) && call.layout.kind[r] == Kind::immediate) {
#pragma unroll
        for (int i = 0; i < N; ++i) loaded.rows[i][r] = narrow<Stored>(Pass::when_absent(r));
        continue;
      }
      const int64 stride = call.layout.column_stride[r];
      call.operand(r).typed([&](const auto* data) {
        data += offset[r] + first * stride;
#pragma unroll
        for (int i = 0; i < N; ++i, data += lanes() * stride) loaded.rows[i][r] = convert<Stored>(*data);
      });
    }
    return loaded;
  }

  template <int N> OPKIT_INLINE auto element(const Batch<N>& loaded, int i) const {
    const int64 column = loaded.first + i * loaded.spacing;
    Real in[reads + !reads];
#pragma unroll
    for (int k = 0; k < reads; ++k) {
      if (call.operand(k).is_worked_out())
        in[k] = call.operand(k).load(offset[k] + column * call.layout.column_stride[k]);
      else if (k < R) in[k] = widen(loaded.rows[i][k < R ? k : 0]);
      else if (Pass::may_be_absent(k) && call.layout.kind[k] == Kind::immediate) in[k] = Pass::when_absent(k);
      else in[k] = widen(call.columns(k)[column]);
    }
    return Pass::Element::of(in, column);
  }

  template <class Use> OPKIT_INLINE void each_batch(Use use) const {
    using Column = select_type<Short, int, int64>;
    const Column end = Short ? call.layout.width : live ? ::min((chunk + 1) * call.layout.span, call.layout.width) : 0;
    Column column = Short ? 0 : chunk * call.layout.span + lane();
    if constexpr (!Short) {
#pragma unroll 1
      for (; column + (batch - 1) * lanes() < end; column += batch * lanes()) use(load<batch>(column));
    }
#pragma unroll 1
    for (; column + 3 * lanes() < end; column += 4 * lanes()) use(load<4>(column));
#pragma unroll 1
    for (; column < end; column += lanes()) use(load<1>(column));
  }

  template <class Use> OPKIT_INLINE void tiles(Use use) const {
    each_batch([&](const auto& loaded) {
      use([&](auto visit) {
#pragma unroll
        for (int i = 0; i < loaded.size; ++i) visit(element(loaded, i));
      });
    });
  }

  template <class F> OPKIT_INLINE void each(F f) const {
    each_batch([&](const auto& loaded) {
      Real out[W + 1][sizeof(loaded.rows) / sizeof(loaded.rows[0])];
#pragma unroll
      for (int i = 0; i < loaded.size; ++i) {
        auto one = element(loaded, i);
        f(one);
        one.give(out, i);
      }
#pragma unroll
      for (int w = 0; w < W; ++w) {
        if (call.layout.kind[reads + w] == Kind::absent) continue;
        const int64 stride = call.layout.column_stride[reads + w];
        call.operand(reads + w).typed([&](auto* data) {
          data += offset[reads + w] + loaded.first * stride;
#pragma unroll
          for (int i = 0; i < loaded.size; ++i, data += lanes() * stride) put(data, out[w][i]);
        });
      }
    });
  }

  template <class T> OPKIT_INLINE static void put(T* address, Real value) { *address = narrow<T>(value); }

  template <class State> OPKIT_INLINE State combine(State state) {
    if (lanes() == 1) return state;
    __shared__ Words<State> of_thread[2][Pass::most_threads];
    Words<State>* const mine = of_thread[exchanges++ % 2] + threadIdx.x;
    mine[lane() * blockDim.x] = Words<State>::from(state);
    __syncthreads();
    state = mine[0].state();
    for (int y = 1; y < lanes(); ++y) state = State::merge(state, mine[y * blockDim.x].state());
    return state;
  }

  // Rows of few columns end before enough loads are in flight, so this asks L2 for one column of a later row.
  OPKIT_INLINE void prefetch_ahead(int64 ahead, int64 column) const {
    const auto& layout = call.layout;
    if (layout.lookahead == 0 || row + ahead >= layout.count || column >= layout.width) return;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (Pass::is_unread(r) || (Pass::may_be_absent(r) && layout.kind[r] == Kind::immediate)) continue;
      call.operand(r).typed([&](const auto* data) {
        prefetch(data + offset[r] + ahead * layout.stride[r][0] + column * layout.column_stride[r]);
      });
    }
  }

  // The rows lie along one axis, and a block has `short_turns` of them for each thread.
  OPKIT_INLINE static void run_short(const Call<Pass>& call) {
    constexpr int turns = config::short_turns, threads = Pass::most_threads;
    const auto& layout = call.layout;
    Across loop{call};
    loop.live = true;
    loop.row = int64(blockIdx.x) * turns * threads + threadIdx.x;
#pragma unroll
    for (int k = 0; k < K; ++k) loop.offset[k] = loop.row * layout.stride[k][0];
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < turns * int(layout.width); i += 32)
      loop.prefetch_ahead(layout.lookahead + i % turns * threads, i / turns);
#pragma unroll 1
    for (int turn = 0; turn < turns && loop.row < layout.count; ++turn, loop.row += threads) {
      Row<Pass, Across>::run(call, loop);
#pragma unroll
      for (int k = 0; k < K; ++k) loop.offset[k] += threads * layout.stride[k][0];
    }
  }

  OPKIT_INLINE static void run(const Call<Pass>& call) {
    if (int64(call.layout.row_blocks) * blockDim.x < call.layout.count) return Across<Pass, true>::run_short(call);
    Across loop{call};
    loop.chunk = blockIdx.x / call.layout.row_blocks;
    loop.row = int64(blockIdx.x % call.layout.row_blocks) * blockDim.x + threadIdx.x;
    loop.live = loop.row < call.layout.count;
    call.locate(loop.row, loop.offset);
    loop.prefetch_ahead(call.layout.lookahead, loop.lane() + threadIdx.x % 32 * loop.lanes());
    Row<Pass, Across>::run(call, loop);
  }
};

}  // namespace opkit::rowwise
