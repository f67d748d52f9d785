// The loop for a leading axis, where it is the rows that lie side by side in memory: threadIdx.x counts rows, and
// the threads of threadIdx.y share one.
#pragma once

#include <opkit/rowwise/row.cuh>

namespace opkit::rowwise {

template <class Pass> struct Across {
  static constexpr bool splits = true;
  static constexpr int K = Pass::slots, R = Pass::row_reads, reads = R + Pass::column_reads, W = Pass::row_writes;
  static constexpr int batch = Pass::packs * 4 / (R + !R);  // single values are small, so many must be in flight

  const Call<Pass>& call;
  int64 offset[K], row;
  unsigned chunk;
  bool live;
  int exchanges = 0;

  OPKIT_INLINE int lane() const { return threadIdx.y; }
  OPKIT_INLINE int lanes() const { return blockDim.y; }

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
    const int64 end = live ? ::min((chunk + 1) * call.layout.span, call.layout.width) : 0;
    int64 column = chunk * call.layout.span + lane();
#pragma unroll 1
    for (; column + (batch - 1) * lanes() < end; column += batch * lanes()) use(load<batch>(column));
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

  // Short rows end before enough loads are in flight. Each lane asks L2 for one column of a later warp's rows.
  OPKIT_INLINE void prefetch_ahead() const {
    const auto& layout = call.layout;
    const int64 column = lane() + threadIdx.x % 32 * lanes();
    if (layout.lookahead == 0 || row + layout.lookahead >= layout.count || column >= layout.width) return;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (Pass::may_be_absent(r) && layout.kind[r] == Kind::immediate) continue;
      call.operand(r).typed([&](const auto* data) {
        prefetch(data + offset[r] + layout.lookahead * layout.stride[r][0] + column * layout.column_stride[r]);
      });
    }
  }

  OPKIT_INLINE static void run(const Call<Pass>& call) {
    Across loop{call};
    loop.chunk = blockIdx.x / call.layout.row_blocks;
    loop.row = int64(blockIdx.x % call.layout.row_blocks) * blockDim.x + threadIdx.x;
    loop.live = loop.row < call.layout.count;
    call.locate(loop.row, loop.offset);
    loop.prefetch_ahead();
    Row<Pass, Across>::run(call, loop);
  }
};

}  // namespace opkit::rowwise
