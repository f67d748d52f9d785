// Forward on Hopper's tensor cores.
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
    pin(sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) bases_[half] = -0x1.fffffep127f, largest_[half] = 0;  // no inf - inf
  }

  // Against the bases as they are. It returns whether this lane's weights will do. If not, call `weigh_again`.
  OPKIT_INLINE bool weigh(Weights& rounded, const Scores& logits) {
    Scores weights;
    each(weights, [&](Real& w, int, int n, int i) {
      w = fast_exp2(fma(logits[0][n][i], Real(log2_e), offsets_[i / 2]));
    });
    round_weights(rounded, weights);
    raise(weights);
    return max(largest_[0], largest_[1]) <= __float_as_int(largest_weight);
  }

  // It returns whether a base is now too far from 0 for `weigh`, as in a masked row.
  OPKIT_INLINE bool weigh_again(Weights& rounded, Scores& logits) {
    move_bases(logits);
    each(logits, [&](Real& s, int, int, int i) { s = fast_exp2((s - bases_[i / 2]) * Real(log2_e)); });
    round_weights(rounded, logits);
    raise(logits);
    return fmax(abs(bases_[0]), abs(bases_[1])) > farthest_base;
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

  Real bases_[2], offsets_[2] = {};  // an offset is the base x -log2(e)
  int largest_[2];  // the bits of this lane's largest weights

  // Weights are ordered as their bits are, and one instruction takes the largest of three integers.
  OPKIT_INLINE void raise(Scores& weights) {
    each(weights, [&](Real w, int, int, int i) { largest_[i / 2] = max(largest_[i / 2], __float_as_int(w)); });
  }

  OPKIT_INLINE void move_bases(Scores& logits) {
    Real tops[2] = {bases_[0], bases_[1]};
    each(logits, [&](Real s, int, int, int i) { tops[i / 2] = fmax(tops[i / 2], s); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real base = largest_of_four(tops[half]), factor = fast_exp2((bases_[half] - base) * Real(log2_e));
      bases_[half] = base, offsets_[half] = base * Real(-log2_e);
      const Real largest = __int_as_float(largest_[half]);  // if too large, it is of the step that is taken again
      largest_[half] = __float_as_int(largest > largest_weight ? 0 : largest * factor);
#pragma unroll
      for (auto& columns : sums) columns[2 * half] *= factor, columns[2 * half + 1] *= factor;
    }
  }
};

template <class P> OPKIT_INLINE void forward(const P& p, const Work& work) {
  const auto ahead = [&](const Slice& slice, int query) { prefetch(slice.in(p.q, query)); };
  run_block<Shared<1, StagedKeys>>(p, work, ahead, [&](auto& stream) {
    Scores products;
    Weights weights = {};
    pin(weights);
    RunningSoftmax softmax[rows];
    unsigned far[rows];  // not 0 while a row has no bases near 0
    for (unsigned& row : far) row = 1;
    const auto begin = [&](const Item& item) { stream.template start_scores<0>(products, item); };
    const auto weigh = [&](const Item& item) {
      RunningSoftmax& own = softmax[item.r];
      Scores logits;
      const auto fits = [&] { return __all_sync(~0u, own.weigh(weights, logits)); };
      pin(products[0]), pin(own.sums);
      // The usual step is one stretch of code, in which the other instructions can overlap the exponentials.
      if (__builtin_expect((item.unusual | far[item.r]) || (item.to_logits(p, logits, products), !fits()), 0)) {
        pin(products[0]);  // or the compiler keeps the logits from above, in further registers
        item.to_logits(p, logits, products);
        replace_columns(logits, ~item.unusual, masked_logit);
        // Against a base near 0, a masked key's weight is exactly 0.
        if (!far[item.r] && item.unusual == ~0u) round_weights(weights, {});
        else if (far[item.r] || !fits()) far[item.r] = __ballot_sync(~0u, own.weigh_again(weights, logits));
      }
      pin(weights), pin(own.sums);
    };
    const auto end = [&](const Item& item) { item.start_sums(softmax[item.r].sums, weights, 1, {stream.ones()}); };
    stream.run(begin, weigh, end);
#pragma unroll
    for (int r = 0; r < rows; ++r) pin(softmax[r].sums), softmax[r].store(p, stream, r);
  });
}

}  // namespace opkit::attention::hopper
