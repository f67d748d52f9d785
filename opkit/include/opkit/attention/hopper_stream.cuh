// The loop of the Hopper kernels' working warpgroups, for 16-bit types and one bias of tiles.
// One load of the bias into registers serves all of a warpgroup's rows, and its gradient is summed over them there.
#pragma once

#include <opkit/attention/hopper_loads.cuh>

namespace opkit::attention::hopper {

// So many rows step together, and share their branches, votes and waits. Each takes registers for its own scores.
constexpr int together = variant::together;

template <class Step> OPKIT_INLINE void each_together(Step step) {
#pragma unroll
  for (int i = 0; i < together; ++i) step(i);
}

using Scores = Real[1][4][4];  // a warp's 16 x 32, in the form that `each` takes
using Weights = unsigned[2][4];
using Tile = SharedTile<T, panel>;

struct LaneValues {
  Pack<Real, 4> packs[2];

  OPKIT_INLINE explicit LaneValues(const Real* of_tokens) {
#pragma unroll
    for (int i = 0; i < 2; ++i) packs[i] = Pack<Real, 4>::load(of_tokens + int(lane_index() % 4 * 8) + 4 * i);
  }
  OPKIT_INLINE Real operator()(int n, int i) const { return packs[n / 2][n % 2 * 2 + i % 2]; }
};

OPKIT_INLINE void round_weights(Weights& rounded, const Scores& weights) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    rounded[i / 4][i % 4] = narrow_pair<T>(weights[0][i / 2][i % 2 * 2], weights[0][i / 2][i % 2 * 2 + 1]);
}

// What a kernel is given for one row and one stage.
struct Item {
  int r, token;
  Tile streamed[2];
  const Real* values;
  unsigned kept;  // a bit for each key, where keys are streamed
  const Scores& bias;

  // The biases are added in their order. key_bias(n, i) is the one that each key has, if there is one.
  template <class P, class KeyBias>
  OPKIT_INLINE void to_logits(const P& p, Scores& logits, const Scores& products, KeyBias key_bias) const {
    const auto fill = [&](auto logit) {
      each(logits, [&](Real& s, int, int n, int i) { s = logit(products[0][n][i], bias[0][n][i], key_bias(n, i)); });
    };
    if (p.kind(0) == per_key) fill([&](Real s, Real tile, Real key) { return fma(s, p.scale, key) + tile; });
    else if (p.kind(1) == per_key) fill([&](Real s, Real tile, Real key) { return fma(s, p.scale, tile) + key; });
    else fill([&](Real s, Real tile, Real) { return fma(s, p.scale, tile); });
  }

  // For products whose columns are keys.
  template <class P> OPKIT_INLINE void to_logits(const P& p, Scores& logits, const Scores& products) const {
    to_logits(p, logits, products, [&](int n, int i) { return LaneValues(values)(n, i); });
  }

  // Starts sums += weights x a streamed tile. With `ones`, the sums end in the weights' totals.
  template <int N>
  OPKIT_INLINE void start_sums(Real (&sums)[N][4], const Weights& weights, int which, Tile ones = {}) const {
    constexpr int before = (panels - 1) * panel / 8;
    if constexpr (panels == 2) start_weighted(reinterpret_cast<Real (&)[panel / 8][4]>(sums), weights, streamed[which]);
    start_weighted(reinterpret_cast<Real (&)[N - before][4]>(sums[before]), weights,
                   streamed[which].down((panels - 1) * job_rows * step), ones);
  }
};

// Without a branch, into which the compiler would move a copy of the address's arithmetic.
template <class Word> OPKIT_INLINE void store_if(bool exists, void* address, Word word) {
  static_assert(sizeof word == 4);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }"
               :
               : "r"(int(exists)), "l"(address), "r"(reinterpret_cast<const unsigned&>(word)));
}

// Lets only `variant::weighing` warpgroups weigh at once, in turn, so that the others' products overlap their
// exponentials. With 0, any may.
class Turns {
 public:
  OPKIT_INLINE explicit Turns(unsigned group) : group_(group) {
    if (at_once && group + at_once >= groups) arrive_at(name(group + at_once - groups, 0), 256);
  }

  OPKIT_INLINE void take() const {
    if (at_once) sync_some(name(group_, odd_), 256);
  }

  OPKIT_INLINE void pass() {
    const bool wraps = group_ + at_once >= groups;
    if (at_once) arrive_at(name(group_ + at_once - wraps * groups, odd_ ^ wraps), 256);
    odd_ ^= 1;
  }

  // No barrier may be left half full.
  OPKIT_INLINE void finish() const {
    if (group_ < at_once) take();
  }

 private:
  static constexpr unsigned at_once = variant::weighing;
  static_assert(at_once <= 2, "a third could get two turns ahead");
  unsigned group_, odd_ = 0;

  // A warpgroup may get its next turn before it has taken this one, so two barriers alternate.
  OPKIT_INLINE static unsigned name(unsigned group, unsigned odd) { return 1 + 2 * group + odd; }
};

// A working warp's view of its block's current job.
template <class S, class P> class Stream {
 public:
  int first;  // the warp's first held token

  OPKIT_INLINE explicit Stream(const P& p) : p_(p), warp_(warp_index()), turns_(group()) {}
  OPKIT_INLINE ~Stream() { turns_.finish(); }

  OPKIT_INLINE void take(const Job& job) {
    job_ = job.of_group(group());
    first = job_.token + warp_ % 4 * 16;
  }

  OPKIT_INLINE Slice slice(int r) const { return job_.slice(p_, r); }
  OPKIT_INLINE bool exists(int r) const { return job_.start.row + r < p_.rows; }
  OPKIT_INLINE int count(int r) const { return (S::held_tokens(p_) - first) * exists(r); }

  // A lane has values of two held tokens, one in each half of the warp's 16.
  OPKIT_INLINE int token(int half) const { return first + 8 * half + lane_index() / 4; }
  OPKIT_INLINE bool exists(int r, int half) const { return 8 * half + int(lane_index() / 4) < count(r); }

  // Where a row's `token` lies in a view. A row past the end stands for the last one.
  template <class V> OPKIT_INLINE auto* in(const V& view, int r, unsigned token) const {
    int64 offset = 0;
    const unsigned at[4] = {unsigned(job_.start.batch), unsigned(job_.start.row), unsigned(job_.start.head), token};
    for (int axis = 0; axis < 4; ++axis) offset += at[axis] * view.strides[axis];
    asm("" : "+l"(offset));  // or the compiler works it out again for each row
    return view.data + offset + unsigned(min(r, p_.rows - 1 - job_.start.row)) * view.strides[1];
  }

  // The same for one of the lane's tokens, or the last that exists.
  template <class V> OPKIT_INLINE auto* token_in(const V& view, int r, int half) const {
    return in(view, r, min(token(half), S::held_tokens(p_) - 1));
  }

  // Stores the first `columns` of sums x factor(half).
  template <int N, class Factor>
  OPKIT_INLINE void store(const Output& view, int columns, int r, const Real (&sums)[N][4], Factor factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* const pairs = token_in(view, r, half) + lane_index() % 4 * 2;
      const Real by = factor(half);
#pragma unroll
      for (int n = 0; n < width_steps; ++n)
        store_if(exists(r, half) & (8 * n < columns), pairs + 8 * n,
                 narrow_pair<T>(sums[n][2 * half] * by, sums[n][2 * half + 1] * by));
    }
  }

  OPKIT_INLINE static Tile ones() { return origin().down(held_rows + stages * stage_rows); }

  // Starts scores = one of the held tensors x the transpose of the streamed tile that goes with it.
  template <int Which> OPKIT_INLINE void start_scores(Scores& scores, const Item& item) const {
    const auto held = [&](int i) { return origin().down(held_row()).down(((Which * panels + i) * rows + item.r) * 64); };
    start_dots(scores[0], held(0), item.streamed[Which]);
    if constexpr (panels == 2) start_dots<true>(scores[0], held(1), item.streamed[Which].down(job_rows * step));
  }

  // Takes the rows of each stage `together` at a time. begin(item) starts the products that give an item's scores,
  // weigh(items) uses those of items(0) to items(together - 1), and end(item) starts the products that add them up.
  template <class Begin, class Weigh, class End> OPKIT_INLINE void run(Begin begin, Weigh weigh, End end) {
    S& shared = S::get();
    auto& held_ring = shared.held_rings[group()];
    const int streamed = S::streamed_tokens(p_);
    held_ring.wait(held_turn_);
    if (job_.token >= S::held_tokens(p_) || !exists(0)) {  // the whole warpgroup is past an end
      release(held_ring, held_turn_++);
      for (int token = 0; token < streamed; token += step, ++turn_) {
        shared.ring.wait(turn_), release(shared.ring, turn_);
        for (int first = 0; first < rows; first += together) turns_.take(), turns_.pass();
      }
      return;
    }

#pragma unroll 1
    for (int token = 0; token < streamed; token += step, ++turn_) {
      const unsigned at = shared.ring.stage(turn_), row = group() / token_groups * rows;
      Scores bias;
      unsigned kept[rows] = {};
      const auto item = [&](int r) {
        const Tile a = origin().down(held_rows + at * stage_rows + row * step).down(r * step);
        return Item{r, token, {a, a.down(panels * job_rows * step)}, shared.values[at][row + r], kept[r], bias};
      };
      const auto start = [&](int first, auto products) {
        fence_registers(), each_together([&](int i) { products(item(first + i)); }), commit_products();
      };
      shared.ring.wait(turn_), start(0, begin);
      load_bias(bias, streamed - token);
#pragma unroll
      for (int r = 0; r < (P::may_mask && !S::holds_keys ? rows : 0); ++r) kept[r] = __float_as_uint(*item(r).values);
#pragma unroll
      for (int first = 0; first < rows; first += together) {
        if (first > 0) start(first, begin);
        wait_for_products();
        if (first == 0 && token > 0) release(shared.ring, turn_ - 1);
        turns_.take(), weigh([&](int i) { return item(first + i); }), turns_.pass();
        start(first, end);
      }
    }
    wait_for_products();
    release(shared.ring, turn_ - 1), release(held_ring, held_turn_++);
  }

 private:
  const P& p_;
  unsigned warp_, turn_ = 0, held_turn_ = 0;
  Turns turns_;
  Job job_;

  OPKIT_INLINE unsigned group() const { return warp_ / 4; }
  OPKIT_INLINE int held_row() const {
    return (held_turn_ % variant::held_buffers * groups + group()) * S::held_count * panels * rows * 64;
  }

  // Tiles are named by their distance from the first, in which constants fold.
  static constexpr int held_rows = sizeof S::held / sizeof(T[panel]), stage_rows = sizeof(typename S::Stage) / sizeof(T[panel]);
  OPKIT_INLINE static Tile origin() { return Tile::at(dynamic_shared<T>()); }

  template <class R> OPKIT_INLINE static void release(R& ring, unsigned turn) {
    __syncwarp();
    if (lane_index() == 0) ring.release(turn);
  }

  // `left` streamed tokens exist from this stage on.
  OPKIT_INLINE void load_bias(Scores& bias, int left) const {
    const auto& stage = S::get().stage[turn_ % stages];
    const unsigned lane = lane_index(), warp = warp_ % (4 * token_groups);
    if (has_packed_bias(p_)) {
      Pack<Real, 4> pack;
      each(bias, [&](Real& b, int, int n, int i) {
        if (i == 0) pack = pack.load(stage.packed_bias[warp] + 4 * lane + n * piece);
        b = pack[i];
      });
      return;
    }
    unsigned pairs[2][4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const unsigned held = warp % 2 * 16 + lane / 8 % 2 * 8, streamed = 16 * j + lane / 16 * 8;
      const unsigned at = S::holds_keys ? swizzled(streamed + lane % 8, held) : swizzled(held + lane % 8, streamed);
      load_matrices<S::holds_keys>(pairs[j], stage.stored_bias[warp / 2] + at);
    }
    each(bias, [&](Real& b, int, int n, int i) { b = widen_pair<T>(pairs[n / 2][n % 2 * 2 + i / 2], i % 2); });
    if (left < step) replace_columns(bias, low_bits(left), -infinity<Real>());
  }
};

// The whole of a kernel. The working warps call do_job(stream) for each job, which must run that stream once.
template <class S, class P, class Ahead, class DoJob>
OPKIT_INLINE void run_block(const P& p, const Work& work, Ahead ahead, DoJob do_job) {
  // A block starts with an even share of the registers for each thread, and can only pass those around.
  constexpr int even_share = 65536 / threads / 8 * 8, for_loading = groups == 2 ? 40 : 32;
  constexpr int for_working = ((groups + 1) * even_share - for_loading) / groups / 8 * 8;
  S& shared = S::get();
  if (threadIdx.x == 0) {
    for (int at = 0; at < stages; ++at)
      shared.ring.full[at].init(1 + streams_key_values<S>(p)), shared.ring.empty[at].init(4 * groups);
    for (auto& ring : shared.held_rings) ring.init(4);
  }
  for (int at = threadIdx.x; at < 16 * panel; at += threads) shared.ones[at] = narrow<T>(1.0f);
  fence_shared();
  __syncthreads();

  if (group_index() == groups) {
    shrink_registers<for_loading>();
    const unsigned warp = warp_index() % 4;
    if (warp == 0) load_stages<S>(p, work);
    else if (warp == 1) load_held<S>(p, work, ahead);
    else if (warp == 2 && streams_key_values<S>(p)) load_key_values<S>(p, work);
  } else {
    grow_registers<for_working>();
    Stream<S, P> stream(p);
    each_job<S>(p, work, [&](const Job& job) { stream.take(job), do_job(stream); });
  }
}

}  // namespace opkit::attention::hopper
