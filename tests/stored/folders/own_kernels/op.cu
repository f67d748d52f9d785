#include <opkit/custom.cuh>

using opkit::int64;
using opkit::View;
using T = opkit::config::Storage;  // the op's dtype
using Real = opkit::config::Real;  // float, or double for fp64 tensors

OPKIT_KERNEL(own_kernels_forward)(View<const T, 2> x, View<T, 2> out, View<Real, 1> scale, int64 rows, int64 width,
                            Real eps) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    Real squares = 0;
    for (int64 i = threadIdx.x; i < width; i += blockDim.x) squares += x.load(row, i) * x.load(row, i);
    const Real s = rsqrt(opkit::block_sum(squares) + eps);
    for (int64 i = threadIdx.x; i < width; i += blockDim.x) out.store(x.load(row, i) * s, row, i);
    if (threadIdx.x == 0) scale(row) = s;
  }
}

OPKIT_KERNEL(own_kernels_backward)(View<const T, 2> grad_out, View<const T, 2> x, View<const Real, 1> scale,
                             View<T, 2> grad_x, int64 rows, int64 width) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const Real s = scale(row);
    Real along = 0;
    for (int64 i = threadIdx.x; i < width; i += blockDim.x) along += grad_out.load(row, i) * (x.load(row, i) * s);
    along = opkit::block_sum(along);
    for (int64 i = threadIdx.x; i < width; i += blockDim.x) {
      grad_x.store(s * (grad_out.load(row, i) - x.load(row, i) * s * along), row, i);
    }
  }
}
