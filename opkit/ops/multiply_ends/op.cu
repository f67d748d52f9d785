#include <opkit/messages.cuh>

using namespace opkit;
using namespace opkit::messages;

// A thread walks `run` pairs. A sorted list's first ends repeat, so L1 serves their rows.
OPKIT_KERNEL(multiply_ends_forward)(AnyView<2> neighbors, View<const T, 2> left_rows, View<T, 2> out,
                                    View<const T, 2> right_rows, int64 pairs, int atoms, int64 width, int pack, int run,
                                    int directed) {
  const Place place(width, pack);
  const Column lefts(left_rows, place.column), rights(right_rows, place.column);
  const Column target(out, place.column);
  with_pack_size<pack_size<Real>>(pack, [&](auto size) {
    constexpr int N = decltype(size)::value;
    using Row = Pack<T, N>;
    int64 start = place.group * run;
    for (int left = min(int64(run), pairs - start); left > 0; left -= batch, start += batch) {
      const Ends<batch> ends(neighbors, start, left, atoms);
      Real products[batch][N] = {};
      const auto add = [&](const int (&of_left)[batch], const int (&of_right)[batch]) {
        Row a[batch] = {}, b[batch] = {};
#pragma unroll
        for (int k = 0; k < batch; ++k)
          if (of_left[k] != nobody) a[k] = Row::load(lefts[of_left[k]]), b[k] = Row::load(rights[of_right[k]]);
#pragma unroll
        for (int k = 0; k < batch; ++k)
#pragma unroll
          for (int i = 0; i < N; ++i) products[k][i] += a[k][i] * b[k][i];
      };
      add(ends.first, ends.second);
      if (!directed) add(ends.second, ends.first);
#pragma unroll
      for (int k = 0; k < batch; ++k)
        if (k < left) store_streaming(Row::of(products[k]), target[start] + k * target.pitch);
    }
  });
}
