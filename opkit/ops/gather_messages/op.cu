#include <opkit/messages.cuh>

using namespace opkit;
using namespace opkit::messages;

// A thread walks `run` pairs, and keeps the first end's row while that end stays the same.
OPKIT_KERNEL(gather_messages_forward)(AnyView<2> neighbors, View<const T, 2> states, View<T, 2> out, int64 pairs,
                                      int atoms, int64 width, int pack, int run, int directed) {
  const Place place(width, pack);
  const Column source(states, place.column);
  const Column target(out, place.column);
  with_pack_size<pack_size<T>>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    using Row = Pack<T, N>;
    const auto row_of = [&](int atom) { return atom == nobody ? Row{} : Row::load(source[atom]); };
    int held = nobody;
    Row held_row{};
    int64 start = place.group * run;
    for (int left = min(int64(run), pairs - start); left > 0; left -= batch, start += batch) {
      const Ends<batch> ends(neighbors, start, left, atoms);
      bool changes[batch];
      Row first[batch], second[batch];
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        changes[k] = ends.first[k] != held;
        held = ends.first[k];
        first[k] = row_of(changes[k] ? held : nobody);
        second[k] = row_of(directed ? nobody : ends.second[k]);
      }
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        if (changes[k]) held_row = first[k];
        Real message[N];
#pragma unroll
        for (int i = 0; i < N; ++i) message[i] = held_row[i] + second[k][i];
        if (k < left) store_streaming(Row::of(message), target[start] + k * target.pitch);
      }
    }
  });
}
