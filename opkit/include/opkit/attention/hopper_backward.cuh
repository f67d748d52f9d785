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
    store_if(stream.exists(r) & (token < packed_row(p.queries) / 16) & (t < token_values),
             stream.in(p.streamed_values, r, (token / 32u * token_values + t) * 32 + lane_order(token % 32u)),
             t == 0 ? query.top : t == 1 ? query.log_total : query.delta);
  });
}

// It also adds the bias's gradient to the packed `sums`, or, where one warpgroup has all the rows that share the
// bias, stores it in `result_2`.
template <class P> OPKIT_INLINE void query_gradient(const P& p, const Work& work) {
  const auto ahead = [&](const Slice& slice, int query) {
    prefetch(slice.in(p.q, query)), prefetch(slice.in(p.grad_out, query)), prefetch(slice.in(p.out, query));
    prefetch(&slice.at(p.top, query)), prefetch(&slice.at(p.log_total, query));
  };
  run_block<Shared<2, false>>(p, work, ahead, [&](auto& stream) {
    QueryValues queries[rows][2];
    prepare_queries(p, stream, queries);
    bool has_tops = false;
    each_row<rows>([&](int r, int half, int) { has_tops |= queries[r][half].top != 0; });
    has_tops = __any_sync(~0u, has_tops);

    Scores products[together], slopes[together], of_bias;
    Real sums[rows][1][width_steps][4] = {};
    Weights rounded[together] = {};
    for (auto& row : rounded) pin(row);
    for (auto& row : sums) pin(row[0]);
    Real* const bias_sums = stream.slice(0).in(p.sums) + int64(stream.first / 16) * packed_row(p.keys) + 4 * lane_index();
    const bool adds_bias = p.sums && stream.first < p.queries;
    const auto begin = [&](const Item& item) {
      stream.template start_scores<0>(products[item.r % together], item);
      stream.template start_scores<1>(slopes[item.r % together], item);
    };
    const auto weigh = [&](auto items) {
      Scores logits[together];
      unsigned kept_by_all = ~0u;
      each_together([&](int j) {
        pin(products[j][0]), pin(slopes[j][0]);
        items(j).to_logits(p, logits[j], products[j]);
        if (P::may_mask) kept_by_all &= items(j).kept;
      });
      if (__builtin_expect(~kept_by_all || has_tops, 0))
        each_together([&](int j) {
          if constexpr (P::may_mask) replace_columns(logits[j], items(j).kept, -infinity<Real>());
          if (has_tops) each(logits[j], [&](Real& s, int, int, int i) { s -= queries[items(j).r][i / 2].top; });
        });
      each_together([&](int j) {
        const int r = items(j).r;
        Scores gradients;
        each(gradients, [&](Real& g, int, int n, int i) {
          const QueryValues& query = queries[r][i / 2];
          g = (slopes[j][0][n][i] + query.delta) * fast_exp2(fma(logits[j][0][n][i], Real(log2_e), query.log_total));
          of_bias[0][n][i] = r == 0 ? g : of_bias[0][n][i] + g;
        });
        round_weights(rounded[j], gradients), pin(rounded[j]);
      });
      const Item item = items(together - 1);
      if (item.r == rows - 1 && adds_bias) {
#pragma unroll
        for (int n = 0; n < 4; ++n) atomic_add_four(bias_sums + 16 * item.token + n * piece, of_bias[0][n]);
      } else if (item.r == rows - 1 && p.result_2) {
        store_rows(stream.slice(0).in(p.result_2, stream.first) + item.token, p.result_2.strides[3], stream.count(0),
                   p.keys - item.token, of_bias, [](int, int) { return Real(1); });
      }
    };
    const auto end = [&](const Item& item) { item.start_sums(sums[item.r][0], rounded[item.r % together], 0); };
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
  run_block<Shared<2, true>>(p, work, ahead, [&](auto& stream) {
    KeyValues keys[rows][2];
    bool masks = false;
    each_row<rows>([&](int r, int half, int) {
      keys[r][half].load(p, stream.slice(r), stream.token(half));
      masks |= P::may_mask && !keys[r][half].kept;
    });

    Scores products[together], slopes[together];
    Real k_sums[rows][1][width_steps][4] = {}, v_sums[rows][1][width_steps][4] = {};
    Weights rounded[together][2] = {};
    for (auto& row : rounded) pin(row[0]), pin(row[1]);
    for (int r = 0; r < rows; ++r) pin(k_sums[r][0]), pin(v_sums[r][0]);
    const auto begin = [&](const Item& item) {
      stream.template start_scores<0>(products[item.r % together], item);
      stream.template start_scores<1>(slopes[item.r % together], item);
    };
    const auto weigh = [&](auto items) {
      Scores logits[together];
      bool has_tops = false;
      each_together([&](int j) {
        const KeyValues(&own)[2] = keys[items(j).r];
        has_tops |= items(j).values[lane_index()] != 0;
        pin(products[j][0]), pin(slopes[j][0]);
        items(j).to_logits(p, logits[j], products[j], [&](int, int i) { return own[i / 2].bias[0] + own[i / 2].bias[1]; });
      });
      if (__builtin_expect(__any_sync(~0u, masks || has_tops), 0))
        each_together([&](int j) {
          const LaneValues tops(items(j).values);
          each(logits[j], [&](Real& s, int, int n, int i) {
            s = (!P::may_mask || keys[items(j).r][i / 2].kept ? s : masked_logit) - tops(n, i);
          });
        });
      each_together([&](int j) {
        const LaneValues log_totals(items(j).values + step), deltas(items(j).values + 2 * step);
        Scores weights, gradients;
        each(weights, [&](Real& w, int, int n, int i) {
          w = fast_exp2(fma(logits[j][0][n][i], Real(log2_e), log_totals(n, i)));
          gradients[0][n][i] = (slopes[j][0][n][i] + deltas(n, i)) * w;
        });
        round_weights(rounded[j][0], weights), round_weights(rounded[j][1], gradients);
        pin(rounded[j][0]), pin(rounded[j][1]);
      });
    };
    const auto end = [&](const Item& item) {
      const Weights(&own)[2] = rounded[item.r % together];
      item.start_sums(v_sums[item.r][0], own[0], 1), item.start_sums(k_sums[item.r][0], own[1], 0);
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
