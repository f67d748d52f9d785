// The two products of attention, on tensor cores, for every dtype. A warp holds M x 16 rows in registers and meets
// tiles of other rows in shared memory. Sums are in mma.cuh's layout: [.][.][i] is row g + 8 (i / 2), column 2t + i
// % 2.
#pragma once

#include <opkit/async_copy.cuh>
#include <opkit/custom.cuh>
#include <opkit/mma.cuh>

namespace opkit::attention {

using T = config::Storage;
using Real = config::Real;
using Word = select_type<same_type<T, double>, double, unsigned>;

constexpr bool sixteen_bits = sizeof(T) == 2;
constexpr int depth = sixteen_bits ? 16 : 8;  // of one mma
constexpr int padded_width = variant::width < depth ? depth : variant::width;
constexpr int depth_steps = padded_width / depth, width_steps = variant::width / 8;
// 16 bytes more for each row put eight rows in eight different groups of banks.
constexpr int pitch = padded_width + pack_size<T>;

// N registers of an mma operand. In full fp32 each value is two TF32 ones, and a product is three.
template <int N> struct Fragment {
  Word high[N], low[N];

  OPKIT_INLINE static Fragment of(const Word (&words)[N]) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      fragment.high[i] = words[i];
      if constexpr (same_type<T, float>) {
        // The hardware truncates. This factor first adds about half of the last place that it keeps, and unlike an
        // integer addition it leaves a NaN alone.
        const float value = __uint_as_float(words[i]);
        fragment.high[i] = __float_as_uint(value * (1 + 0x1.7p-12f));
        if constexpr (!variant::tf32) {
          fragment.high[i] = unsigned(fragment.high[i]) & 0xffffe000u;
          fragment.low[i] = __float_as_uint(value - __uint_as_float(fragment.high[i]));
        }
      }
    }
    return fragment;
  }
};

template <class C, class A, class B> OPKIT_INLINE void multiply_add(C (&c)[4], const A& a, const B& b) {
  if constexpr (same_type<C, double>) {
    mma_f64(c, a.high, b.high);
  } else if constexpr (sixteen_bits) {
    mma_16<T>(c, a.high, b.high);
  } else if constexpr (variant::tf32) {
    mma_tf32(c, a.high, b.high);
  } else {
    // Tensor cores truncate as they add, which would drift over a long sum: so that sum is taken outside them.
    C product[4] = {};
    mma_tf32(product, a.low, b.high), mma_tf32(product, a.high, b.low), mma_tf32(product, a.high, b.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += product[i];
  }
}

template <class V> OPKIT_INLINE Word word_of(V value) {
  if constexpr (same_type<V, double>) return value;
  else return __float_as_uint(value);
}

// Four 8-row pieces, each half an mma deep: piece i starts at (rows[i], halves[i]), as two bit masks over i.
template <int Rows, int Halves, class W> OPKIT_INLINE void load_pieces(W (&words)[4], const T* tile) {
  const unsigned lane = lane_index();
  const auto start = [](unsigned piece) { return (piece & Rows ? 8 * pitch : 0) + (piece & Halves ? depth / 2 : 0); };
  if constexpr (same_type<W, double>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = widen(tile[start(i) + lane / 4 * pitch + lane % 4]);
  } else {
    load_matrices(words, tile + (start(lane / 8) + lane % 8 * pitch));
  }
}

template <int M> struct HeldRows {
  Word words[M][depth_steps][4];

  // Rows from `count` on, and columns from `width` on, are zeros.
  OPKIT_INLINE void load_global(const T* first, int64 stride, int count, int width) {
    constexpr int per_word = sizeof(Word) / sizeof(T);
#pragma unroll
    for (int m = 0; m < M; ++m)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 16 * m + 8 * (i % 2) + lane_index() / 4;
#pragma unroll
        for (int d = 0; d < depth_steps; ++d) {
          const int column = d * depth + i / 2 * depth / 2 + lane_index() % 4 * per_word;
          words[m][d][i] =
              row < count && column < width ? *reinterpret_cast<const Word*>(first + row * stride + column) : 0;
        }
      }
  }

  OPKIT_INLINE void load_shared(const T* tile) {
#pragma unroll
    for (int m = 0; m < M; ++m)
#pragma unroll
      for (int d = 0; d < depth_steps; ++d) load_pieces<1, 2>(words[m][d], tile + 16 * m * pitch + d * depth);
  }

  // The dot product of row g + 8 half of group m with that of `other`.
  OPKIT_INLINE Real dot(const HeldRows& other, int m, int half) const {
    Real total = 0;
#pragma unroll
    for (int d = 0; d < depth_steps; ++d)
#pragma unroll
      for (int i = half; i < 4; i += 2) {
        const auto a = reinterpret_cast<const Pack<T, sizeof(Word) / sizeof(T)>&>(words[m][d][i]);
        const auto b = reinterpret_cast<const Pack<T, sizeof(Word) / sizeof(T)>&>(other.words[m][d][i]);
#pragma unroll
        for (int part = 0; part < int(sizeof(Word) / sizeof(T)); ++part) total += a[part] * b[part];
      }
    return warp_sum<4>(total);
  }
};

// scores += held x the transpose of the first 8 N rows of `tile`.
template <int M, int N> OPKIT_INLINE void add_dots(Real (&scores)[M][N][4], const HeldRows<M>& held, const T* tile) {
#pragma unroll
  for (int d = 0; d < depth_steps; ++d)
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      Word b[4];
      load_pieces<2, 1>(b, tile + 8 * n * pitch + d * depth);
      const auto first = Fragment<2>::of({b[0], b[1]}), second = Fragment<2>::of({b[2], b[3]});
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const auto a = Fragment<4>::of(held.words[m][d]);
        multiply_add(scores[m][n], a, first), multiply_add(scores[m][n + 1], a, second);
      }
    }
}

// sums += weights x the first 8 N rows of `tile`. If given, totals[m][0] and [2] gain the weights' row sums: whole
// for 16-bit types, where a column of ones gets them almost free, and else this lane's share.
template <int M, int N, class R>
OPKIT_INLINE void add_weighted(R (&sums)[M][width_steps][4], const R (&weights)[M][N][4], const T* tile,
                               R (*totals)[4] = nullptr) {
  const unsigned lane = lane_index();
  Fragment<4> a[M];
  if constexpr (sizeof(R) == 4 && sixteen_bits) {
#pragma unroll
    for (int n = 0; n < N; n += 2) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const R* const pair = weights[m][n + i / 2] + i % 2 * 2;
          a[m].high[i] = narrow_pair<select_type<sizeof(R) == 4, T, half>>(pair[0], pair[1]);
        }
        const Word ones = same_type<T, half> ? 0x3c003c00u : 0x3f803f80u;
        if (totals) multiply_add(totals[m], a[m], Fragment<2>::of({ones, ones}));
      }
#pragma unroll
      for (int d = 0; d < width_steps; d += 2) {
        unsigned b[4];
        load_matrices<true>(b, tile + (lane % 16 * pitch + lane / 16 * 8) + 8 * n * pitch + 8 * d);
#pragma unroll
        for (int m = 0; m < M; ++m)
#pragma unroll
          for (int e = 0; e < (width_steps > 1 ? 2 : 1); ++e)
            multiply_add(sums[m][d + e], a[m], Fragment<2>::of({Word(b[2 * e]), Word(b[2 * e + 1])}));
      }
    }
  } else {
    // A lane has the weights of rows 2t and 2t + 1, where mma expects t and t + 4. The order of a sum is free, so it
    // reads the tile's rows to match, and no weight changes lanes.
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const R* const w = weights[m][n];
        a[m] = Fragment<4>::of({word_of(w[0]), word_of(w[2]), word_of(w[1]), word_of(w[3])});
        if (totals) totals[m][0] += w[0] + w[1], totals[m][2] += w[2] + w[3];
      }
#pragma unroll
      for (int d = 0; d < width_steps; ++d) {
        const T* const at = tile + (lane % 4 * 2 * pitch + lane / 4) + 8 * n * pitch + 8 * d;
        const auto b = Fragment<2>::of({word_of(widen(at[0])), word_of(widen(at[pitch]))});
#pragma unroll
        for (int m = 0; m < M; ++m) multiply_add(sums[m][d], a[m], b);
      }
    }
  }
}

// Calls visit(value, m, n, i) for each of a lane's values.
template <int M, int N, class Visit> OPKIT_INLINE void each(Real (&values)[M][N][4], Visit visit) {
#pragma unroll
  for (int m = 0; m < M; ++m)
#pragma unroll
    for (int n = 0; n < N; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(values[m][n][i], m, n, i);
}

// Calls visit(m, half, row) for each of the 2 M rows that a lane has values of.
template <int M, class Visit> OPKIT_INLINE void each_row(Visit visit) {
#pragma unroll
  for (int m = 0; m < M; ++m)
#pragma unroll
    for (int half = 0; half < 2; ++half) visit(m, half, 16 * m + 8 * half + lane_index() / 4);
}

// Stores sums x factor(m, half), in the rows below `count` and the columns below `width`.
template <int M, int N, class Factor>
OPKIT_INLINE void store_rows(T* first, int64 stride, int count, int width, const Real (&sums)[M][N][4],
                             Factor factor) {
  each_row<M>([&](int m, int half, int row) {
    const Real by = factor(m, half);
#pragma unroll
    for (int d = 0; d < N; ++d) {
      const int column = 8 * d + lane_index() % 4 * 2;
      const Real pair[2] = {sums[m][d][2 * half] * by, sums[m][d][2 * half + 1] * by};
      if (row < count && column < width) Pack<T, 2>::of(pair).store(first + row * stride + column);
    }
  });
}

// One thread's part in copying tiles of `Rows` rows, which `Threads` threads share.
template <int Rows, int Threads> class TileCopy {
 public:
  OPKIT_INLINE TileCopy(const T* first, int64 stride, int width, unsigned thread)
      : row_(thread / across),
        column_(thread % across * V),
        width_(width),
        stride_(stride),
        source_(first + row_ * stride + column_) {}

  // Rows from `count` on become zeros. The next tile starts `advance` values further on.
  OPKIT_INLINE void start(T* tile, int count, int64 advance) {
#pragma unroll
    for (int row = 0; row < Rows; row += down)
#pragma unroll
      for (int column = 0; column < padded_width; column += across * V)
        if (row + down <= Rows || row_ + row < Rows)
          copy_async(tile + (row_ * pitch + column_) + row * pitch + column, source_ + row * stride_ + column,
                     row_ + row < count && column_ + column < width_);
    source_ += advance;
  }

 private:
  static constexpr int V = pack_size<T>, across = padded_width / V < 32 ? padded_width / V : 32,
                       down = Threads / across;
  int row_, column_, width_;
  int64 stride_;
  const T* source_;
};

}  // namespace opkit::attention
