#include <opkit/atomic.cuh>
#include <opkit/messages/ordered.cuh>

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

// The other kernels add in a fixed order.

struct Deliveries {
  View<const T, 2> messages;
  const int64* order;
  int64 pairs;

  template <int N> OPKIT_INLINE Pack<T, N> operator()(PackSize<N>, int64 at, int64 column) const {
    const int64 delivery = order[at];
    return Pack<T, N>::load(&messages(delivery < pairs ? delivery : delivery - pairs, column));
  }
};

OPKIT_KERNEL(pass_messages_receivers)(AnyView<2> neighbors, View<int, 2> receivers, int64 pairs, int atoms,
                                      int directed) {
  list_receivers(neighbors, receivers, pairs, atoms, directed);
}

OPKIT_KERNEL(pass_messages_chunks)(View<const T, 2> messages, const int64* order, int64 pairs, int atoms, int64 width,
                                   int pack, const int* receivers, View<Real, 2> chunk_sums, int64 chunks) {
  const Deliveries deliveries{messages, order, pairs};
  sum_chunks<variant::chunk, widest_pack>(atoms, width, pack, receivers, chunk_sums, chunks, deliveries);
}

OPKIT_KERNEL(pass_messages_atoms)(View<const T, 2> messages, const int64* order, int64 pairs, int atoms, int64 width,
                                  int pack, const int64* starts, View<const Real, 2> chunk_sums, View<T, 2> out,
                                  View<const T, 2> states) {
  const auto initial = [&](int64 atom, int64 column) { return states.load(atom, column); };
  const Deliveries deliveries{messages, order, pairs};
  sum_atoms<variant::chunk, widest_pack>(atoms, width, pack, starts, chunk_sums, out, initial, deliveries);
}
