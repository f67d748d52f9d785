// Sums messages in a fixed order. A delivery is one end of one pair: delivery d belongs to the pair d % pairs. Between
// the first function and the others, kernels/messages/ordered.py sorts the deliveries by their receivers.
// `message(size, at, column)` gives a thread's features of the sorted delivery `at`, as a pack.
#pragma once

#include <opkit/messages.cuh>

namespace opkit::messages {

// The atom that each delivery goes to. Those of skipped pairs get `atoms`, which sorts last.
OPKIT_INLINE void list_receivers(const AnyView<2>& neighbors, const View<int, 2>& receivers, int64 pairs, int atoms,
                                 int directed) {
  const int64 pair = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (pair >= pairs) return;
  const Ends<1> ends(neighbors, pair, 1, atoms);
  const bool skipped = ends.first[0] == nobody;
  receivers(0, pair) = skipped ? atoms : ends.first[0];
  if (!directed) receivers(1, pair) = skipped ? atoms : ends.second[0];
}

// Adds the rows `row(begin)` to `row(stop - 1)`, in that order.
template <int N, class Row> OPKIT_INLINE void add_rows(Real (&total)[N], int64 begin, int64 stop, Row row) {
  for (int64 start = begin; start < stop; start += batch) {
    decltype(row(start)) loaded[batch];
#pragma unroll
    for (int k = 0; k < batch; ++k) loaded[k] = row(min(start + k, stop - 1));
#pragma unroll
    for (int k = 0; k < batch; ++k) {
      if (start + k >= stop) break;
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += loaded[k][i];
    }
  }
}

// Sums each chunk of deliveries that all go to one atom, so that many threads share the work of a crowded one.
template <int Chunk, int Widest, class Message>
OPKIT_INLINE void sum_chunks(int atoms, int64 width, int pack, const int* receivers, const View<Real, 2>& chunk_sums,
                             int64 chunks, Message message) {
  const Place place(width, pack);
  if (place.group >= chunks) return;
  const int64 begin = place.group * Chunk, atom = receivers[begin];
  if (atom == atoms || atom != receivers[begin + Chunk - 1]) return;
  with_pack_size<Widest>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    Real total[N] = {};
    add_rows(total, begin, begin + Chunk, [&](int64 at) { return message(size, at, place.column); });
    Pack<Real, N>::of(total).store(&chunk_sums(place.group, place.column));
  });
}

// An atom's deliveries are `starts[atom]` to `starts[atom + 1] - 1`: some loose ones, whole chunks, more loose ones.
// They are added to `initial(atom, column)`.
template <int Chunk, int Widest, class Initial, class Message>
OPKIT_INLINE void sum_atoms(int atoms, int64 width, int pack, const int64* starts, const View<const Real, 2>& chunk_sums,
                            const View<T, 2>& out, Initial initial, Message message) {
  const Place place(width, pack);
  if (place.group >= atoms) return;
  const int64 atom = place.group, begin = starts[atom], stop = starts[atom + 1];
  const int64 chunks_begin = min((begin + Chunk - 1) / Chunk * Chunk, stop);
  const int64 chunks_stop = max(stop / Chunk * Chunk, chunks_begin);
  with_pack_size<Widest>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    const auto loose = [&](int64 at) { return message(size, at, place.column); };
    Real total[N];
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] = initial(atom, place.column + i);
    add_rows(total, begin, chunks_begin, loose);
    add_rows(total, chunks_begin / Chunk, chunks_stop / Chunk,
             [&](int64 at) { return Pack<Real, N>::load(&chunk_sums(at, place.column)); });
    add_rows(total, chunks_stop, stop, loose);
    Pack<T, N>::of(total).store(&out(atom, place.column));
  });
}

}  // namespace opkit::messages
