// Forward on Hopper's tensor cores. The exponentials bound it, so all else in a step is kept to three instructions
// for a score.
#pragma once

#include <opkit/attention/forward.cuh>
#include <opkit/attention/hopper_stream.cuh>

namespace opkit::attention::hopper {

// The running softmax of a warp's 16 queries. Weights are taken against a base, which the first keys set. It moves
// only after a weight has come out too large, and that step is then taken again.
class RunningSoftmax {
 public:
  Real sums[width_steps + 1][4] = {};  // the last are the totals, from a tile of ones beside v

  OPKIT_INLINE RunningSoftmax() {
    far_ = true;
    pin(sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) bases_[half] = -0x1.fffffep127f, largest_[half] = 0;  // no inf - inf
  }

  OPKIT_INLINE bool is_far() const { return far_; }

  OPKIT_INLINE void to_weights(Weights& rounded, Scores& logits) {
    if (!far_) {
      Scores weights;
      each(weights, [&](Real& w, int, int n, int i) {
        w = fast_exp2(variant::experiment == 2 ? logits[0][n][i] : fma(logits[0][n][i], Real(log2_e), bases_[i / 2] * Real(-log2_e)));
      });
      round_weights(rounded, weights);
      int largest[2] = {largest_[0], largest_[1]};
      raise(largest, weights);
      if (__builtin_expect(__all_sync(~0u, max(largest[0], largest[1]) <= __float_as_int(largest_weight)), 1)) {
        largest_[0] = largest[0], largest_[1] = largest[1];
        return;
      }
    }
    move_bases(logits);
    each(logits, [&](Real& s, int, int, int i) { s = fast_exp2((s - bases_[i / 2]) * Real(log2_e)); });
    round_weights(rounded, logits);
    raise(largest_, logits);
  }

  template <class S> OPKIT_INLINE void store(const Arguments& p, const S& stream, int r) const {
    const Real totals[2] = {sums[width_steps][0], sums[width_steps][2]};
    // Of the four lanes that have two queries, the first two store the statistics of one each.
    const int own = lane_index() % 2;
    int largest = max(own ? largest_[1] : largest_[0], __shfl_xor_sync(~0u, own ? largest_[0] : largest_[1], 1));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 2));
    const Real base = own ? bases_[1] : bases_[0], total = own ? totals[1] : totals[0];
    const Real top = base + __logf(__int_as_float(largest));
    const bool stores = stream.exists(r, own) & (lane_index() % 4 < 2);
    store_if(stores, stream.token_in(p.top, r, own), top);
    store_if(stores, stream.token_in(p.log_total, r, own), total == 0 ? -infinity<Real>() : __logf(total) + (base - top));
    stream.store(p.result, p.v_width, r, sums, [&](int half) { return totals[half] == 0 ? 0 : fast_reciprocal(totals[half]); });
  }

 private:
  static constexpr Real largest_weight = 0x1p14;  // within fp16's range
  // Up to here a fused multiply-add subtracts a base with an error of 2e-5, which 16-bit weights hide.
  static constexpr Real farthest_base = 512;

  Real bases_[2];
  int largest_[2];  // the bits of this lane's largest weights
  bool far_;        // some base of the warp's is too far from 0, as in a masked row

  // Weights are ordered as their bits are, and one instruction takes the largest of three integers.
  OPKIT_INLINE static void raise(int (&largest)[2], Scores& weights) {
    each(weights, [&](Real w, int, int, int i) { largest[i / 2] = max(largest[i / 2], __float_as_int(w)); });
  }

  OPKIT_INLINE void move_bases(Scores& logits) {
    Real tops[2] = {bases_[0], bases_[1]};
    each(logits, [&](Real s, int, int, int i) { tops[i / 2] = fmax(tops[i / 2], s); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real base = largest_of_four(tops[half]), factor = fast_exp2((bases_[half] - base) * Real(log2_e));
      bases_[half] = base;
      largest_[half] = __float_as_int(__int_as_float(largest_[half]) * factor);
#pragma unroll
      for (auto& columns : sums) columns[2 * half] *= factor, columns[2 * half + 1] *= factor;
    }
    far_ = __any_sync(~0u, fmax(abs(bases_[0]), abs(bases_[1])) > farthest_base);
  }
};

template <class P> OPKIT_INLINE void forward(const P& p, const Work& work) {
  const auto ahead = [&](const Slice& slice, int query) { prefetch(slice.in(p.q, query)); };
  run_block<Shared<1, false>>(p, work, ahead, [&](auto& stream) {
    Scores products;
    Weights weights = {};
    pin(weights);
    RunningSoftmax softmax[rows];
    const auto begin = [&](const Item& item) { stream.template start_scores<0>(products, item); };
    const auto weigh = [&](const Item& item, auto scores_are_used) {
      RunningSoftmax& row = softmax[item.r];
      Scores logits;
      pin(products[0]);
      item.to_logits(p, logits, products);
      if (variant::early) pin(logits[0]);
      scores_are_used();
      if constexpr (P::may_mask) replace_columns(logits, item.kept, masked_logit);
      pin(row.sums);
      row.to_weights(weights, logits);
      pin(weights), pin(row.sums);
    };
    const auto end = [&](const Item& item) { item.start_sums(softmax[item.r].sums, weights, 1, stream.ones()); };
    // Against a base near 0, a masked key's weight is exactly 0.
    const auto adds_nothing = [&](auto item) {
      return all_rows([&](int r) { return item(r).kept == 0; }) &&
             stream.all_in_group(all_rows([&](int r) { return !softmax[r].is_far(); }));
    };
    stream.run(begin, weigh, end, adds_nothing);
#pragma unroll
    for (int r = 0; r < rows; ++r) pin(softmax[r].sums), softmax[r].store(p, stream, r);
  });
}

}  // namespace opkit::attention::hopper
