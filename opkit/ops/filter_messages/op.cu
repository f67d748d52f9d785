#include <opkit/atomic.cuh>
#include <opkit/messages/ordered.cuh>

using namespace opkit;
using namespace opkit::messages;

constexpr int widest_pack = pack_size<Real>;
enum Receivers { both_ends, first_end, second_end };

// A thread walks `run` pairs. While the first end stays the same, its row and its sum stay in registers.
OPKIT_KERNEL(filter_messages_forward)(AnyView<2> neighbors, View<const T, 2> filters, View<Real, 2> sums,
                                      View<const T, 2> states, int64 pairs, int atoms, int64 width, int pack, int run,
                                      int receivers) {
  const Place place(width, pack);
  const Column source(filters, place.column), rows(states, place.column);
  const Column target(sums, place.column);
  const bool to_first = receivers != second_end, to_second = receivers != first_end;
  with_pack_size<widest_pack>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    using Row = Pack<T, N>;
    int held = nobody;
    Row held_row{};
    Real total[N] = {};
    int64 start = place.group * run;
    for (int left = min(int64(run), pairs - start); left > 0; left -= batch, start += batch) {
      Row filter[batch], other[batch];
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (k < left) filter[k] = load_streaming<N>(source[start] + k * source.pitch);
      }
      const Ends<batch> ends(neighbors, start, left, atoms);
#pragma unroll
      for (int k = 0; k < batch; ++k)
        other[k] = to_first && ends.second[k] != nobody ? Row::load(rows[ends.second[k]]) : Row{};
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (ends.first[k] == nobody) continue;
        if (ends.first[k] != held) {
          if (to_first && held != nobody) atomic_add(target[held], total);
          held = ends.first[k];
          if (to_second) held_row = Row::load(rows[held]);
#pragma unroll
          for (int i = 0; i < N; ++i) total[i] = 0;
        }
        Real message[N];
#pragma unroll
        for (int i = 0; i < N; ++i) total[i] += filter[k][i] * other[k][i], message[i] = filter[k][i] * held_row[i];
        if (to_second) atomic_add(target[ends.second[k]], message);
      }
    }
    if (to_first && held != nobody) atomic_add(target[held], total);
  });
}

// The other kernels add in a fixed order, with a thread for each feature.

struct Deliveries {
  AnyView<2> neighbors;
  View<const T, 2> filters, states;
  const int64* order;
  int64 pairs;

  OPKIT_INLINE Pack<Real, 1> operator()(PackSize<1>, int64 at, int64 column) const {
    const int64 delivery = order[at], pair = delivery < pairs ? delivery : delivery - pairs;
    const int64 sender = neighbors.strides[0] * (delivery < pairs) + neighbors.strides[1] * pair;
    const int atom = neighbors.dtype == DType::i32 ? static_cast<const int*>(neighbors.data)[sender]
                                                   : static_cast<const int64*>(neighbors.data)[sender];
    return {filters.load(pair, column) * states.load(atom, column)};
  }
};

OPKIT_KERNEL(filter_messages_receivers)(AnyView<2> neighbors, View<int, 2> receivers, int64 pairs, int atoms,
                                        int directed) {
  list_receivers(neighbors, receivers, pairs, atoms, directed);
}

OPKIT_KERNEL(filter_messages_chunks)(AnyView<2> neighbors, View<const T, 2> filters, View<const T, 2> states,
                                     const int64* order, int64 pairs, int atoms, int64 width, int pack,
                                     const int* receivers, View<Real, 2> chunk_sums, int64 chunks) {
  const Deliveries deliveries{neighbors, filters, states, order, pairs};
  sum_chunks<variant::chunk, 1>(atoms, width, pack, receivers, chunk_sums, chunks, deliveries);
}

OPKIT_KERNEL(filter_messages_atoms)(AnyView<2> neighbors, View<const T, 2> filters, View<const T, 2> states,
                                    const int64* order, int64 pairs, int atoms, int64 width, int pack,
                                    const int64* starts, View<const Real, 2> chunk_sums, View<T, 2> out) {
  const Deliveries deliveries{neighbors, filters, states, order, pairs};
  const auto zero = [](int64, int64) { return Real(0); };
  sum_atoms<variant::chunk, 1>(atoms, width, pack, starts, chunk_sums, out, zero, deliveries);
}
