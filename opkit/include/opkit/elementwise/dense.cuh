// The loop for operands that share one dense, 16-byte aligned layout. A Map turns Map::reads values into
// Map::writes values; the slots hold what it reads, then what it writes.
#pragma once

#include <opkit/operand.cuh>

namespace opkit::elementwise {

template <int K> struct Dense {
  int64 count;
  Kind kind[K];
};

template <class Map, int K>
OPKIT_INLINE void dense(const Slots<K>& slots, const config::Scalars& scalars, const Dense<K>& layout,
                        unsigned block = blockIdx.x) {
  using Real = config::Real;
  constexpr int R = Map::reads, W = Map::writes, V = pack_width, U = config::dense_packs;
  const auto operand = [&](int k) { return Operand{slots.slot[k], layout.kind[k], Map::role(k)}; };
  const int64 whole = layout.count / V * V;
  const int64 first = (int64(block) * U * config::dense_threads + threadIdx.x) * V;

  // All loads start before the first is used: bytes in flight are what hides the memory's latency.
  Pack<Stored, V> packs[U][R] = {};
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int64 at = first + u * config::dense_threads * V;
#pragma unroll
    for (int r = 0; r < R; ++r)
      if (at < whole && layout.kind[r] != Kind::immediate) packs[u][r] = operand(r).load_pack(at);
  }

#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int64 at = first + u * config::dense_threads * V;
    if (at >= whole) break;
    Real in[R][V], out[W][V];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const bool immediate = config::tensors > 1 && layout.kind[r] == Kind::immediate;
#pragma unroll
      for (int i = 0; i < V; ++i) in[r][i] = immediate ? Real(slots.slot[r].value) : packs[u][r][i];
      if (operand(r).is_worked_out()) operand(r).work_out(at, 1, in[r]);
    }
    Map::apply(scalars, in, out);
#pragma unroll
    for (int w = 0; w < W; ++w)
      if (layout.kind[R + w] != Kind::absent) operand(R + w).store_pack(at, out[w]);
  }

  const int64 tail = whole + threadIdx.x;
  if (block == 0 && tail < layout.count) {
    Real in[R][1], out[W][1];
#pragma unroll
    for (int r = 0; r < R; ++r) in[r][0] = operand(r).load(tail);
    Map::apply(scalars, in, out);
#pragma unroll
    for (int w = 0; w < W; ++w)
      if (layout.kind[R + w] != Kind::absent) operand(R + w).store(tail, out[w][0]);
  }
}

}  // namespace opkit::elementwise
