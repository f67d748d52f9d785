#include <opkit/atomic.cuh>
#include <opkit/messages.cuh>

using namespace opkit;
using namespace opkit::messages;

constexpr int widest_pack = pack_size<Real>;

// A thread walks `run` pairs. L2's atomics set the pace, so it sums in registers while the first end stays the same.
OPKIT_KERNEL(pass_messages_forward)(AnyView<2> neighbors, View<const T, 2> messages, View<Real, 2> sums, int64 pairs,
                                    int atoms, int64 width, int pack, int run, int directed) {
  const Place place(width, pack);
  const Column source(messages, place.column);
  const Column target(sums, place.column);
  with_pack_size<widest_pack>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    int held = nobody;
    Real total[N] = {};
    int64 start = place.group * run;
    for (int left = min(int64(run), pairs - start); left > 0; left -= batch, start += batch) {
      Pack<T, N> loaded[batch];
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (k < left) loaded[k] = load_streaming<N>(source[start] + k * source.pitch);
      }
      const Ends<batch> ends(neighbors, start, left, atoms);
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (ends.first[k] == nobody) continue;
        const bool changes = ends.first[k] != held;
        if (changes && held != nobody) atomic_add(target[held], total);
        held = ends.first[k];
        Real message[N];
#pragma unroll
        for (int i = 0; i < N; ++i) message[i] = loaded[k][i], total[i] = changes ? message[i] : total[i] + message[i];
        if (!directed) atomic_add(target[ends.second[k]], message);
      }
    }
    if (held != nobody) atomic_add(target[held], total);
  });
}

// The other kernels add in a fixed order. A delivery is one end of one pair: delivery d has the message d % pairs.

// The atom that each delivery goes to. Those of skipped pairs get `atoms`, which sorts last.
OPKIT_KERNEL(pass_messages_receivers)(AnyView<2> neighbors, View<int, 2> receivers, int64 pairs, int atoms,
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

// The deliveries, sorted by receiver.
struct Deliveries {
  View<const T, 2> messages;
  const int64* order;
  int64 pairs;

  template <int N> OPKIT_INLINE void add(Real (&total)[N], int64 begin, int64 stop, int64 column) const {
    add_rows(total, begin, stop, [&](int64 at) {
      const int64 delivery = order[at];
      return Pack<T, N>::load(&messages(delivery < pairs ? delivery : delivery - pairs, column));
    });
  }
};

constexpr int chunk = variant::chunk;

// Sums each chunk of deliveries that all go to one atom, so that many threads share the work of a crowded one.
OPKIT_KERNEL(pass_messages_chunks)(View<const T, 2> messages, const int64* order, int64 pairs, int atoms, int64 width,
                                   int pack, const int* receivers, View<Real, 2> chunk_sums, int64 chunks) {
  const Place place(width, pack);
  if (place.group >= chunks) return;
  const int64 begin = place.group * chunk, atom = receivers[begin];
  if (atom == atoms || atom != receivers[begin + chunk - 1]) return;
  with_pack_size<widest_pack>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    Real total[N] = {};
    Deliveries{messages, order, pairs}.add(total, begin, begin + chunk, place.column);
    Pack<Real, N>::of(total).store(&chunk_sums(place.group, place.column));
  });
}

// An atom's deliveries are `starts[atom]` to `starts[atom + 1] - 1`: some loose ones, whole chunks, more loose ones.
OPKIT_KERNEL(pass_messages_atoms)(View<const T, 2> messages, const int64* order, int64 pairs, int atoms, int64 width,
                                  int pack, const int64* starts, View<const Real, 2> chunk_sums,
                                  View<const T, 2> states, View<T, 2> out) {
  const Place place(width, pack);
  if (place.group >= atoms) return;
  const int64 atom = place.group, begin = starts[atom], stop = starts[atom + 1];
  const int64 chunks_begin = min((begin + chunk - 1) / chunk * chunk, stop);
  const int64 chunks_stop = max(stop / chunk * chunk, chunks_begin);
  with_pack_size<widest_pack>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    const Deliveries deliveries{messages, order, pairs};
    Real total[N];
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] = states.load(atom, place.column + i);
    deliveries.add(total, begin, chunks_begin, place.column);
    add_rows(total, chunks_begin / chunk, chunks_stop / chunk,
             [&](int64 at) { return Pack<Real, N>::load(&chunk_sums(at, place.column)); });
    deliveries.add(total, chunks_stop, stop, place.column);
    Pack<T, N>::of(total).store(&out(atom, place.column));
  });
}
