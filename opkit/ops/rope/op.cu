#include <opkit/custom.cuh>

using opkit::AnyView;
using opkit::int64;
using opkit::Pack;
using opkit::View;
using T = opkit::config::Storage;
using Real = opkit::config::Real;

// V values of a table. As a pack, it holds fp32 or the op's own dtype.
template <int V> __device__ Pack<Real, V> angles(const AnyView<4>& table, int64 i, int64 j, int64 k, int64 column) {
  if constexpr (V == 1) return {{table.load(i, j, k, column)}};
  const int64 at = i * table.strides[0] + j * table.strides[1] + k * table.strides[2] + column;
  if (table.dtype == opkit::DType::f32) return Pack<float, V>::load(static_cast<float*>(table.data) + at).template as<Real>();
  return Pack<T, V>::load(static_cast<T*>(table.data) + at).template as<Real>();
}

// The threads of threadIdx.x share a row, and each turns V pairs at a time.
template <int V, bool Interleaved>
__device__ void turn(View<const T, 4> x, AnyView<4> cos, AnyView<4> sin, View<T, 4> out, int64 i, int64 j, int64 k,
                     int64 half, int64 width, Real sign) {
  for (int64 pair = threadIdx.x * V; pair < half; pair += blockDim.x * V) {
    const int64 first = Interleaved ? 2 * pair : pair, second = first + (Interleaved ? V : half);
    const Pack<T, V> in[] = {Pack<T, V>::load_once(&x(i, j, k, first)), Pack<T, V>::load_once(&x(i, j, k, second))};
    const Pack<Real, V> c = angles<V>(cos, i, j, k, pair), s = angles<V>(sin, i, j, k, pair);
    Real turned[2 * V];
#pragma unroll
    for (int n = 0; n < V; ++n) {
      const int at_a = Interleaved ? 2 * n : n, at_b = at_a + (Interleaved ? 1 : V);
      const Real a = in[at_a / V][at_a % V], b = in[at_b / V][at_b % V];
      turned[at_a] = a * c[n] - b * (sign * s[n]);
      turned[at_b] = b * c[n] + a * (sign * s[n]);
    }
    Pack<T, V>::of(turned).store(&out(i, j, k, first));
    Pack<T, V>::of(turned + V).store(&out(i, j, k, second));
  }
  for (int64 column = 2 * half + threadIdx.x * V; column < width; column += blockDim.x * V)
    Pack<T, V>::load(&x(i, j, k, column)).store(&out(i, j, k, column));
}

// Backward turns the gradient the other way.
OPKIT_KERNEL(rope_turn, 256)(View<const T, 4> x, AnyView<4> cos, AnyView<4> sin, View<T, 4> out, int64 rows, int64 middle,
                             int64 inner, int64 half, int64 width, int interleaved, Real sign) {
  constexpr int V = variant::packed ? opkit::pack_size<T> : 1;
  const int64 row = int64(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  const int64 outer = row / inner, i = outer / middle, k = row - outer * inner, j = outer - i * middle;
  if (interleaved) turn<V, true>(x, cos, sin, out, i, j, k, half, width, sign);
  else turn<V, false>(x, cos, sin, out, i, j, k, half, width, sign);
}
