// The loop of the Hopper kernels' working warpgroups, for 16-bit types and one bias of tiles.
// One load of the bias into registers serves all of a warpgroup's rows, and its gradient is summed over them there.
#pragma once

#include <opkit/attention/hopper_loads.cuh>

namespace opkit::attention::hopper {

using Scores = Real[1][4][4];  // a warp's 16 x 32, in the form that `each` takes
using Weights = unsigned[2][4];
using Tile = SharedTile<T, panel>;
using ThinTile = SharedTile<bfloat16>;

// A lane's eight of the values of 32 tokens.
struct LaneValues {
  Pack<Real, 4> packs[2];

  OPKIT_INLINE static LaneValues at(const Real* own) { return {Pack<Real, 4>::load(own), Pack<Real, 4>::load(own + 4)}; }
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
  const Real* values;  // this lane's part of `StagedKeys`, or of the floats in a `QueryStep`
  ThinTile deltas;     // where queries are streamed
  unsigned unusual;    // a bit for each streamed key that is masked, or for each streamed query that has a `top`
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
    to_logits(p, logits, products, [&](int n, int i) { return LaneValues::at(values)(n, i); });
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

OPKIT_INLINE void store_if(bool exists, void* address, unsigned short bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }"
               :
               : "r"(int(exists)), "l"(address), "h"(bits));
}

// A working warp's view of its block's current job.
template <class S, class P> class Stream {
 public:
  int first;  // the warp's first held token

  OPKIT_INLINE Stream(S& shared, const P& p) : shared_(shared), p_(p), warp_(warp_index()) {
    const auto& stage = shared.stage[0];
    const unsigned lane = lane_index(), warp = warp_ % (4 * token_groups), row = group() / token_groups * rows;
    const unsigned held = warp % 2 * 16 + lane / 8 % 2 * 8, streamed = lane / 16 * 8;
    const unsigned in_square = S::holds_keys ? swizzled(streamed + lane % 8, held) : swizzled(held + lane % 8, streamed);
    own_bias_ = kept_by_lane(has_packed_bias(p) ? shared_address(stage.packed_bias[warp] + 4 * lane)
                                                : shared_address(stage.stored_bias[warp / 2] + in_square));
    staged_ = kept_by_warp(shared_address(&stage.of_rows[row]));
    own_values_ = kept_by_lane(shared_address(stage.of_rows[row].floats() + lane % 4 * 8));
    streamed_ = kept_tile(stage.tiles[0][0][row]), deltas_ = kept_tile(&stage.of_rows[row]), ones_ = kept_tile(shared.ones);
  }

  OPKIT_INLINE void take(const Job& job) {
    job_ = job.of_group(group());
    first = job_.token + warp_ % 4 * 16;
    held_ = kept_tile(shared_.held[held_turn_ % variant::held_buffers][group()]);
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
    const unsigned at[4] = {unsigned(job_.start.batch), unsigned(slice(0).row), unsigned(job_.start.head), token};
    for (int axis = 0; axis < 4; ++axis) offset += at[axis] * view.strides[axis];
    asm("" : "+l"(offset));  // or the compiler works it out again for each row
    return view.data + offset + unsigned(slice(r).row - slice(0).row) * view.strides[1];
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

  OPKIT_INLINE unsigned ones() const { return ones_; }  // the start of a tile of them

  // Starts scores = one of the held tensors x the transpose of the streamed tile that goes with it.
  template <int Which> OPKIT_INLINE void start_scores(Scores& scores, const Item& item) const {
    const auto held = [&](int i) { return Tile{held_}.down(((Which * panels + i) * rows + item.r) * 64); };
    start_dots(scores[0], held(0), item.streamed[Which]);
    if constexpr (panels == 2) start_dots<true>(scores[0], held(1), item.streamed[Which].down(job_rows * step));
  }

  // For each row of each stage, begin(item) starts the products that give its scores, weigh(item) uses them, and
  // end(item) starts the products that add them up.
  template <class Begin, class Weigh, class End> OPKIT_INLINE void run(Begin begin, Weigh weigh, End end) {
    auto& held_ring = shared_.held_rings[group()];
    const int streamed = S::streamed_tokens(p_);
    held_ring.wait(held_turn_);
    if (job_.token >= S::held_tokens(p_) || !exists(0)) {  // the whole warpgroup is past an end
      held_ring.release(held_turn_++);
      for (int token = 0; token < streamed; token += step, ++turn_) turn_.when_full(shared_).empty.arrive();
      return;
    }

    MBarrier* before = &shared_.unwatched;  // of the stage that the last products may still read
    const int whole_steps_end = kept_by_warp(has_packed_bias(p_) ? 0 : streamed / step * step);
    int token = 0;
#pragma unroll 1
    do {
      Scores bias;
      unsigned unusual[rows] = {};
      const auto item = [&](int r) { return item_of(r, token, unusual[r], bias); };
      const auto start = [&](auto products, int r) { fence_registers(), products(item(r)), commit_products(); };
      MBarrier& empty = turn_.when_full(shared_).empty;
      start(begin, 0);
      if (token < whole_steps_end) load_stored_bias(bias);
      else load_other_bias(bias, streamed - token);
#pragma unroll
      for (int r = 0; r < rows; ++r) unusual[r] = unusual_tokens(r);
#pragma unroll
      for (int r = 0; r < rows; ++r) {
        if (r > 0) start(begin, r);
        wait_for_products();
        if (r == 0) before->arrive();
        weigh(item(r)), start(end, r);
      }
      before = &empty, ++turn_, token += step;
    } while (token < streamed);
    wait_for_products();
    before->arrive(), held_ring.release(held_turn_++);
  }

 private:
  S& shared_;
  const P& p_;
  unsigned warp_, held_turn_ = 0;
  unsigned own_bias_, staged_, own_values_;  // addresses in the first stage
  unsigned streamed_, deltas_, held_, ones_;  // where tiles start, the first two in the first stage
  Turn<S> turn_;
  Job job_;

  static constexpr unsigned staged_bytes = sizeof(typename S::Staged);

  OPKIT_INLINE unsigned group() const { return warp_ / 4; }
  OPKIT_INLINE static unsigned kept_tile(const void* tile) { return kept_by_warp(Tile::at(static_cast<const T*>(tile)).start); }

  template <class Value> OPKIT_INLINE const Value* in_stage(unsigned in_first) const {
    return &at_address<Value>(in_first + turn_.bytes);
  }

  OPKIT_INLINE Item item_of(int r, int token, unsigned unusual, const Scores& bias) const {
    const Tile tile = Tile{streamed_ + turn_.bytes / 16}.down(r * step);
    const Real* const values = in_stage<Real>(own_values_ + r * staged_bytes);
    const ThinTile deltas{deltas_ + turn_.bytes / 16 + r * staged_bytes / 16};
    return {r, token, {tile, tile.down(panels * job_rows * step)}, values, deltas, unusual, bias};
  }

  OPKIT_INLINE unsigned unusual_tokens(int r) const {
    if (S::holds_keys) return __ballot_sync(~0u, in_stage<Real>(own_values_ + r * staged_bytes)[lane_index() / 4] != 0);
    return P::may_mask ? __float_as_uint(*in_stage<Real>(staged_ + r * staged_bytes)) : 0;
  }

  OPKIT_INLINE void load_stored_bias(Scores& bias) const {
    unsigned pairs[2][4];
    const unsigned halves[2] = {own_bias_, S::holds_keys ? own_bias_ + 16 * step * 2 : own_bias_ ^ 16 * 2};
#pragma unroll
    for (int j = 0; j < 2; ++j) load_matrices<S::holds_keys>(pairs[j], in_stage<T>(halves[j]));
    each(bias, [&](Real& b, int, int n, int i) { b = widen_pair<T>(pairs[n / 2][n % 2 * 2 + i / 2], i % 2); });
  }

  // A packed bias, or the end of a stored one, where only `left` streamed tokens exist.
  OPKIT_INLINE void load_other_bias(Scores& bias, int left) const {
    if (!has_packed_bias(p_)) return load_stored_bias(bias), replace_columns(bias, low_bits(left), -infinity<Real>());
    Pack<Real, 4> pack;
    each(bias, [&](Real& b, int, int n, int i) {
      if (i == 0) pack = pack.load(in_stage<Real>(own_bias_) + n * piece);
      b = pack[i];
    });
  }
};

// The whole of a kernel. The working warps call do_job(stream) for each job, which must run that stream once.
template <class S, class P, class Ahead, class DoJob>
OPKIT_INLINE void run_block(const P& p, const Work& work, Ahead ahead, DoJob do_job) {
  // A block starts with an even share of the registers for each thread, and can only pass those around.
  constexpr int even_share = 65536 / threads / 8 * 8, for_loading = groups == 2 ? 40 : 32;
  constexpr int for_working = ((groups + 1) * even_share - for_loading) / groups / 8 * 8;
  S& shared = S::get();
  shared.init(streams_key_values<S>(p));

  if (group_index() == groups) {
    shrink_registers<for_loading>();
    const unsigned warp = warp_index() % 4;
    if (warp == 0) load_stages(shared, p, work);
    if (warp == 1) load_held(shared, p, work, ahead);
    if constexpr (!S::holds_keys)
      if (warp == 2 && streams_key_values<S>(p)) load_key_values(shared, p, work);
  } else {
    grow_registers<for_working>();
    Stream<S, P> stream(shared, p);
    each_job<S>(p, work, [&](const Job& job) { stream.take(job), do_job(stream); });
  }
}

}  // namespace opkit::attention::hopper
