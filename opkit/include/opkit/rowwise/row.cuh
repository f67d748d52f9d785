// What an op's code sees of a row. A Loop decides which thread holds which values; this is the same for all.
//
// A Pass is generated from mod.py. Its slots are, in order: rows read, columns read, rows written, column sums,
// and the per-row values.
#pragma once

#include <opkit/operand.cuh>
#include <opkit/rowwise/reducers.cuh>

namespace opkit::rowwise {

template <int K> struct Rows {
  int64 width, count;
  int64 span;       // the columns that one block covers
  int64 lookahead;  // if not 0, the row this much later is fetched into L2
  int64 size[config::max_axes];
  int64 stride[K][config::max_axes];  // over the axes that count rows, innermost first
  int64 column_stride[K];
  int axes;
  int interleave;  // a block's rows lie this far apart
  unsigned chunks, row_blocks;
  Kind result, kind[K];
};

// Everything that a launch passes.
template <class Pass> struct Call {
  static constexpr int K = Pass::slots;
  const Slots<K>& slots;
  const config::Scalars& scalars;
  const Rows<K>& layout;
  Real* scratch;
  int stage;

  OPKIT_INLINE Operand operand(int k) const { return {slots.slot[k], layout.kind[k], Pass::role(k)}; }

  OPKIT_INLINE void locate(int64 row, int64 (&offset)[K]) const {
#pragma unroll
    for (int k = 0; k < K; ++k) offset[k] = 0;
    int axis = 0;
#pragma unroll 1
    for (; axis < layout.axes - 1; ++axis) {
      const int64 next = row / layout.size[axis];
#pragma unroll
      for (int k = 0; k < K; ++k) offset[k] += (row - next * layout.size[axis]) * layout.stride[k][axis];
      row = next;
    }
#pragma unroll
    for (int k = 0; k < K; ++k) offset[k] += row * layout.stride[k][axis];
  }

  // A column operand is dense and aligned.
  OPKIT_INLINE const config::Column* columns(int k) const {
    return static_cast<const config::Column*>(slots.slot[k].data);
  }
};

// Reads and writes the per-row values for Pass::Values.
template <class Pass> struct PerRow {
  const Call<Pass>& call;
  const int64 (&offset)[Pass::slots];

  template <class T> OPKIT_INLINE T& at(int k) const { return static_cast<T*>(call.slots.slot[k].data)[offset[k]]; }
  OPKIT_INLINE Real load(int k) const { return call.operand(k).load(offset[k]); }
  OPKIT_INLINE void store(int k, Real value) const {
    if (call.layout.kind[k] != Kind::absent) call.operand(k).store(offset[k], value);
  }
};

struct Moments {
  Real mean, variance;
};

// The emulator quotes the line that traps.
OPKIT_INLINE void wrong_reduction_count() {
  __trap();  // the number of row reductions is not what REDUCTIONS in cuda_kernel.py says
}

// When a row is split among blocks, the kernel runs once for each reduction and once more. Run `stage` replays the
// earlier reductions from the partial results in `scratch`, adds its own there, and skips the rest.
template <class Pass, class Loop> class Row {
 public:
  template <class F> OPKIT_INLINE Real sum(F f) { return sums(f)[0]; }
  template <class F> OPKIT_INLINE Real mean(F f) { return means(f)[0]; }

  template <class... F> OPKIT_INLINE Sums<sizeof...(F)> sums(F... f) {
    using State = Sums<sizeof...(F)>;
    return reduce<State>([&](const auto& e) { return State{{Real(f(e))...}}; });
  }

  template <class... F> OPKIT_INLINE Sums<sizeof...(F)> means(F... f) {
    auto totals = sums(f...);
#pragma unroll
    for (int i = 0; i < int(sizeof...(F)); ++i) totals.values[i] /= Real(call_.layout.width);
    return totals;
  }

  template <class F> OPKIT_INLINE Real max(F f) { return reduce<Largest>(f).value; }
  template <class F> OPKIT_INLINE Real min(F f) {
    return -max([&](const auto& e) { return -Real(f(e)); });
  }

  template <class F> OPKIT_INLINE Moments moments(F f) {
    if constexpr (!Loop::splits) {  // from registers, two plain passes cost less than merging spreads
      const Real share = fast_reciprocal(Real(int(call_.layout.width))), guess = sum(f) * share;
      const auto gap = [&](const auto& e) { return f(e) - guess; };
      const auto totals = sums(gap, [&](const auto& e) { return gap(e) * gap(e); });
      --reductions_;
      const Spread spread = Spread::corrected(0, share, guess, totals[0], totals[1]);
      return {spread.mean, spread.squares * share};
    }
    const Spread spread = reduce<Spread>(f);
    return {spread.count == 0 ? not_a_number<Real>() : spread.mean, spread.squares / Real(call_.layout.width)};
  }

  // The largest value, and the sum of exp(value - top); of exp(value) itself if the top is infinite.
  template <class F> OPKIT_INLINE Exponentials exponentials(F f) {
    if constexpr (Loop::splits) return reduce<Exponentials>(f);
    const Real top = max(f), shift = Exponentials::shift(top);
    const Real total = sum([&](const auto& e) { return stored_exp(f(e) - shift); });
    --reductions_;
    return {top, total};
  }

  // Calls f(element) for each column, and stores what it sets.
  template <class F> OPKIT_INLINE void each(F f) {
    if (finishing()) loop_.each(f);
  }

  // The element in one column, read straight from memory: this is no reduction. Outside the row it holds zeros.
  OPKIT_INLINE auto at(int64 column) const {
    constexpr int R = Pass::row_reads, reads = R + Pass::column_reads;
    Real in[reads + !reads] = {};
    if (loop_.live && column >= 0 && column < call_.layout.width) {
      int64 offset[Pass::slots];
      call_.locate(loop_.row, offset);
#pragma unroll
      for (int k = 0; k < reads; ++k) {
        const bool is_loaded = k < R || call_.layout.kind[k] == Kind::immediate;
        in[k] = is_loaded ? call_.operand(k).load(offset[k] + column * call_.layout.column_stride[k])
                          : widen(call_.columns(k)[column]);
      }
    }
    return Pass::Element::of(in, column);
  }

  // To the dtype of the op's outputs.
  OPKIT_INLINE Real rounded(Real x) const {
    if constexpr (!converts) return round_to<Stored>(x);
    else if (call_.layout.result == Kind::bf16) return widen(narrow<bfloat16>(x));
    else return call_.layout.result == Kind::f16 ? widen(narrow<half>(x)) : x;
  }

  OPKIT_INLINE static void run(const Call<Pass>& call, Loop& loop) {
    Row row(call, loop);
    const PerRow<Pass> per_row{call, loop.offset};
    typename Pass::Values values = {};
    values.take(call.scalars, call.layout.width);
    if (loop.live) values.load(per_row);
    Pass::apply(row, values);
    if (row.reductions_ != Pass::reductions) wrong_reduction_count();
    if (row.finishing() && loop.live && loop.lane() == 0 && loop.chunk == 0) values.store(per_row);
  }

 private:
  const Call<Pass>& call_;
  Loop& loop_;
  int reductions_ = 0;

  OPKIT_INLINE Row(const Call<Pass>& call, Loop& loop) : call_(call), loop_(loop) {}
  OPKIT_INLINE bool split() const { return Loop::splits && call_.layout.chunks > 1; }
  OPKIT_INLINE bool finishing() const { return !split() || call_.stage == Pass::reductions; }

  template <class State, class F> OPKIT_INLINE State reduce(F f) {
    const int index = reductions_++;
    State state;
    if (split() && (index > call_.stage || index >= Pass::reductions)) return state;
    const auto partial = [&](unsigned chunk) -> Words<State>& {
      const int64 at = (int64(index) * call_.layout.chunks + chunk) * call_.layout.count + loop_.row;
      return *reinterpret_cast<Words<State>*>(call_.scratch + at * config::state_words);
    };
    if (split() && index < call_.stage) {
      if (loop_.live)
#pragma unroll 4
        for (unsigned chunk = loop_.lane(); chunk < call_.layout.chunks; chunk += loop_.lanes())
          state = State::merge(state, partial(chunk).state());
    } else {
      loop_.tiles([&](auto elements) {
        const State part = State::of([&](auto use) { elements([&](const auto& e) { use(f(e)); }); });
        state = Loop::splits ? State::merge(state, part) : part;
      });
    }
    state = loop_.combine(state);
    if (split() && index == call_.stage && loop_.live && loop_.lane() == 0)
      partial(loop_.chunk) = Words<State>::from(state);
    return state;
  }
};

}  // namespace opkit::rowwise
