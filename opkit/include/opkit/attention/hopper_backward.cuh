// Backward on Hopper's tensor cores. The maths is that of backward.cuh.
#pragma once

#include <opkit/attention/hopper_stream.cuh>

namespace opkit::attention::hopper {

// One lane's share of grad_out . out for a query. Four lanes have a query.
struct DeltaShare {
  static constexpr int size = width < 32 ? 4 : 8, count = width / 4 / size;
  Pack<T, size> grad_out[count], out[count];

  OPKIT_INLINE static int column(int i) { return (4 * i + lane_index() % 4) * size; }

  OPKIT_INLINE void load(const T* grad_out_row, const T* out_row, int columns) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int at = min(column(i), columns - size);
      grad_out[i] = Pack<T, size>::load(grad_out_row + at), out[i] = Pack<T, size>::load(out_row + at);
    }
  }

  OPKIT_INLINE Real total(int columns) const {
    Real total = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      Real part = 0;
#pragma unroll
      for (int j = 0; j < size; ++j) part += grad_out[i][j] * out[i][j];
      total += column(i) < columns ? part : 0;
    }
    return warp_sum<4>(total);
  }
};

// Three bfloat16 values add up to a float exactly. Of four neighbouring lanes, this gives the first three one each.
OPKIT_INLINE unsigned short own_part(Real value) {
  const int t = lane_index() % 4;
#pragma unroll
  for (int i = 0; i < QueryStep::parts - 1; ++i)
    if (i < t) value -= __uint_as_float(__float_as_uint(value) & 0xffff0000);
  return t < QueryStep::parts ? __float_as_uint(value) >> 16 : 0;
}

// Works out the values of a warp's queries, and writes them where the other kernels read them.
template <class S> OPKIT_INLINE void prepare_queries(const Arguments& p, const S& stream, QueryValues (&queries)[rows][2]) {
  DeltaShare shares[rows][2];
  each_row<rows>([&](int r, int half, int) {
    shares[r][half].load(stream.token_in(p.grad_out, r, half), stream.token_in(p.out, r, half), p.v_width);
    queries[r][half] = {*stream.token_in(p.top, r, half), *stream.token_in(p.log_total, r, half)};
  });
  each_row<rows>([&](int r, int half, int) {
    QueryValues& query = queries[r][half];
    const int token = stream.token(half), t = lane_index() % 4;
    query.delta = shares[r][half].total(p.v_width);
    store_if(bool(p.delta) & stream.exists(r, half) & (t == 0), stream.token_in(p.delta, r, half), query.delta);
    query = stream.exists(r, half) ? query.folded() : QueryValues{};
    const bool is_streamed = stream.exists(r) & (token < packed_row(p.queries) / 16);
    auto& own = *reinterpret_cast<QueryStep*>(stream.in(p.streamed_values, r, token / 32u * sizeof(QueryStep) / sizeof(Real)));
    store_if(is_streamed & (t < 2), (t ? own.log_total : own.top) + lane_order(token % 32u), t ? query.log_total : query.top);
    store_if(is_streamed & (t < QueryStep::parts),
             own.delta + swizzled(QueryStep::first_row + t, token % 32u) - QueryStep::first_row * step, own_part(query.delta));
  });
}

// It also adds the bias's gradient to the packed `sums`, or, where one warpgroup has all the rows that share the
// bias, stores it in `result_2`.
template <class P> OPKIT_INLINE void query_gradient(const P& p, const Work& work) {
  const auto ahead = [&](const Slice& slice, int query) {
    prefetch(slice.in(p.q, query)), prefetch(slice.in(p.grad_out, query)), prefetch(slice.in(p.out, query));
    prefetch(&slice.at(p.top, query)), prefetch(&slice.at(p.log_total, query));
  };
  run_block<Shared<2, StagedKeys>>(p, work, ahead, [&](auto& stream) {
    QueryValues queries[rows][2];
    prepare_queries(p, stream, queries);
    bool has_tops = false;
    each_row<rows>([&](int r, int half, int) { has_tops |= queries[r][half].top != 0; });
    const unsigned with_tops = __ballot_sync(~0u, has_tops);

    unsigned deltas[rows][4] = {};  // times a tile of ones, their parts add up
    each_row<rows>([&](int r, int half, int) { deltas[r][half] = own_part(queries[r][half].delta); });

    Scores products, slopes, of_bias;
    Real sums[rows][1][width_steps][4] = {};
    Weights rounded = {};
    pin(rounded);
    for (int r = 0; r < rows; ++r) pin(deltas[r]), pin(sums[r][0]);
    Real* const bias_sums = stream.slice(0).in(p.sums) + int64(stream.first / 16) * packed_row(p.keys) + 4 * lane_index();
    const bool adds_bias = p.sums && stream.first < p.queries;
    const auto begin = [&](const Item& item) {
      stream.template start_scores<0>(products, item), stream.template start_scores<1>(slopes, item);
      start_thin(slopes[0], deltas[item.r], ThinTile{stream.ones()});
    };
    const auto weigh = [&](const Item& item) {
      const QueryValues(&own)[2] = queries[item.r];
      Scores logits, gradients;
      pin(products[0]), pin(slopes[0]), pin(deltas[item.r]);
      item.to_logits(p, logits, products);
      if (__builtin_expect(item.unusual | with_tops, 0)) {
        replace_columns(logits, ~item.unusual, -infinity<Real>());
        if (with_tops) each(logits, [&](Real& s, int, int, int i) { s -= own[i / 2].top; });
      }
      each(gradients, [&](Real& g, int, int n, int i) {
        g = slopes[0][n][i] * fast_exp2(fma(logits[0][n][i], Real(log2_e), own[i / 2].log_total));
        of_bias[0][n][i] = item.r == 0 ? g : of_bias[0][n][i] + g;
      });
      round_weights(rounded, gradients), pin(rounded);
      if (item.r == rows - 1 && adds_bias) {
#pragma unroll
        for (int n = 0; n < 4; ++n) atomic_add_four(bias_sums + 16 * item.token + n * piece, of_bias[0][n]);
      } else if (item.r == rows - 1 && p.result_2) {
        store_rows(stream.slice(0).in(p.result_2, stream.first) + item.token, p.result_2.strides[3], stream.count(0),
                   p.keys - item.token, of_bias, [](int, int) { return Real(1); });
      }
    };
    const auto end = [&](const Item& item) { item.start_sums(sums[item.r][0], rounded, 0); };
    stream.run(begin, weigh, end);

#pragma unroll
    for (int r = 0; r < rows; ++r) {
      pin(sums[r][0]);
      if (p.result) stream.store(p.result, p.width, r, sums[r][0], [&](int) { return p.scale; });
    }
  });
}

template <class P> OPKIT_INLINE void key_gradients(const P& p, const Work& work) {
  const auto ahead = [&](const Slice& slice, int key) { prefetch(slice.in(p.k, key)), prefetch(slice.in(p.v, key)); };
  run_block<Shared<2, StagedQueries>>(p, work, ahead, [&](auto& stream) {
    KeyValues keys[rows][2];
    bool masks = false;
    each_row<rows>([&](int r, int half, int) {
      keys[r][half].load(p, stream.slice(r), stream.token(half));
      masks |= P::may_mask && !keys[r][half].kept;
    });
    const unsigned masked = __ballot_sync(~0u, masks);

    Scores products, slopes;
    LaneValues log_totals;
    Real k_sums[rows][1][width_steps][4] = {}, v_sums[rows][1][width_steps][4] = {};
    Weights rounded[2] = {};
    const unsigned pair_of_ones = narrow_pair<bfloat16>(1, 1);
    unsigned ones[4] = {kept_by_lane(pair_of_ones), kept_by_lane(pair_of_ones)};  // times the deltas' parts
    pin(rounded[0]), pin(rounded[1]), pin(ones);
    for (int r = 0; r < rows; ++r) pin(k_sums[r][0]), pin(v_sums[r][0]);
    const auto begin = [&](const Item& item) {
      stream.template start_scores<0>(products, item), stream.template start_scores<1>(slopes, item);
      start_thin(slopes[0], ones, item.deltas);
      log_totals = LaneValues::at(item.values + step);  // while the products run
    };
    const auto weigh = [&](const Item& item) {
      const KeyValues(&own)[2] = keys[item.r];
      Scores logits, weights, gradients;
      pin(products[0]), pin(slopes[0]), pin(ones);
      item.to_logits(p, logits, products, [&](int, int i) { return own[i / 2].bias[0] + own[i / 2].bias[1]; });
      if (__builtin_expect(masked | item.unusual, 0)) {
        if (P::may_mask) each(logits, [&](Real& s, int, int, int i) { s = own[i / 2].kept ? s : masked_logit; });
        if (item.unusual) each(logits, [&](Real& s, int, int n, int i) { s -= LaneValues::at(item.values)(n, i); });
      }
      each(weights, [&](Real& w, int, int n, int i) {
        w = fast_exp2(fma(logits[0][n][i], Real(log2_e), log_totals(n, i)));
        gradients[0][n][i] = slopes[0][n][i] * w;
      });
      round_weights(rounded[0], weights), round_weights(rounded[1], gradients);
      pin(rounded[0]), pin(rounded[1]);
    };
    const auto end = [&](const Item& item) {
      item.start_sums(v_sums[item.r][0], rounded[0], 1), item.start_sums(k_sums[item.r][0], rounded[1], 0);
    };
    stream.run(begin, weigh, end);

#pragma unroll
    for (int r = 0; r < rows; ++r) {
      pin(k_sums[r][0]), pin(v_sums[r][0]);
      // A masked key's logits are constants, so its k gets no gradient.
      if (p.result) stream.store(p.result, p.width, r, k_sums[r][0], [&](int half) { return keys[r][half].kept ? p.scale : 0; });
      if (p.result_2) stream.store(p.result_2, p.v_width, r, v_sums[r][0], [](int) { return Real(1); });
    }
  });
}

}  // namespace opkit::attention::hopper
