// What the ops on messages share: a list of pairs, and a thread's part of a [rows, features] tensor.
#pragma once

#include <opkit/custom.cuh>

namespace opkit::messages {

using T = config::Storage;
using Real = config::Real;

constexpr int batch = 4;  // the rows that a thread loads before it uses the first
constexpr int nobody = -1;

// A thread has some neighbouring features of one group of rows. Threads are numbered through all groups, so no lane
// idles whatever the width.
struct Place {
  int64 group, column;

  OPKIT_INLINE Place(int64 width, int pack) {
    const unsigned long long thread = 1ull * blockIdx.x * blockDim.x + threadIdx.x, packs = width >> (__ffs(pack) - 1);
    group = thread / packs;
    column = (thread - group * packs) * pack;
  }
};

// The ends of `Count` pairs from `start` on. Both are `nobody` if either is no atom, and after `left` pairs.
template <int Count> struct Ends {
  int first[Count], second[Count];

  OPKIT_INLINE Ends(const AnyView<2>& neighbors, int64 start, int left, int atoms) {
    if (neighbors.dtype == DType::i32) read<unsigned>(neighbors, start, left, atoms);
    else read<unsigned long long>(neighbors, start, left, atoms);
  }

  // As unsigned numbers, negative indices are too large.
  template <class Index> OPKIT_INLINE void read(const AnyView<2>& neighbors, int64 start, int left, unsigned atoms) {
    const Index* at = static_cast<const Index*>(neighbors.data) + start * neighbors.strides[1];
    Index a[Count], b[Count];
#pragma unroll
    for (int k = 0; k < Count; ++k, at += neighbors.strides[1]) {
      a[k] = b[k] = atoms;
      if (k < left) a[k] = at[0], b[k] = at[neighbors.strides[0]];
    }
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      const bool kept = (a[k] < atoms) & (b[k] < atoms);
      first[k] = kept ? int(a[k]) : nobody, second[k] = kept ? int(b[k]) : nobody;
    }
  }
};

// One thread's features of each row.
template <class Value> struct Column {
  Value* top;
  int64 pitch;

  OPKIT_INLINE Column(const View<Value, 2>& rows, int64 column)
      : top(rows.data + column * rows.strides[1]), pitch(rows.strides[0]) {}
  OPKIT_INLINE Value* operator[](int64 row) const { return top + row * pitch; }
};

template <int N> struct PackSize {
  static constexpr int value = N;
};

// Calls `work(PackSize<pack>())`, for a power of two up to `Most`.
template <int Most, class Work> OPKIT_INLINE void with_pack_size(int pack, Work work) {
  if constexpr (Most == 1) work(PackSize<1>());
  else if (pack == Most) work(PackSize<Most>());
  else with_pack_size<Most / 2>(pack, work);
}

template <int Bytes>
using Bits = select_type<Bytes == 16, uint4,
                         select_type<Bytes == 8, uint2, select_type<Bytes == 4, unsigned, unsigned short>>>;

// Messages pass through the caches once. These mark them to leave first, so that the atoms' rows stay in L2.
template <int N> OPKIT_INLINE Pack<T, N> load_streaming(const T* address) {
  const auto bits = __ldcs(reinterpret_cast<const Bits<N * sizeof(T)>*>(address));
  Pack<T, N> pack;
  memcpy(&pack, &bits, sizeof(pack));
  return pack;
}

template <int N> OPKIT_INLINE void store_streaming(const Pack<T, N>& pack, T* address) {
  Bits<N * sizeof(T)> bits;
  memcpy(&bits, &pack, sizeof(pack));
  __stcs(reinterpret_cast<decltype(bits)*>(address), bits);
}

}  // namespace opkit::messages
