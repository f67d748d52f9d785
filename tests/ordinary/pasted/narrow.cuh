// Kernels with CUDA's narrow floats, beside opkit's own.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>

#include <opkit/custom.cuh>

// out = x times the transpose of its first `width` rows. A warp makes each tile.
__global__ void wmma_product(const half* x, float* out, int rows, int width) {
  using namespace nvcuda;
  const int row = 16 * (blockIdx.y * blockDim.y + threadIdx.y), column = 16 * blockIdx.x;
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;
  wmma::fill_fragment(c, 0.0f);
  for (int depth = 0; depth < width; depth += 16) {
    wmma::load_matrix_sync(a, x + row * width + depth, width);
    wmma::load_matrix_sync(b, x + column * width + depth, width);
    wmma::mma_sync(c, a, b, c);
  }
  wmma::store_matrix_sync(out + row * width + column, c, width, wmma::mem_row_major);
}

// These conversions are instructions from compute_89 on, and integer arithmetic before.
__global__ void through_fp8(const float2* x, float2* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float2 scaled = float2(__nv_fp8x2_e4m3(make_float2(300 * x[i].x, 300 * x[i].y)));
  out[i] = make_float2(scaled.x + float(__nv_fp8_e5m2(x[i].x)), scaled.y + float(__nv_fp8_e5m2(x[i].y)));
}

OPKIT_KERNEL(squared_relu)(const __nv_bfloat162* x, float2* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const __nv_bfloat162 positive = __hmax2(x[i], __float2bfloat162_rn(0.0f));
  out[i] = __bfloat1622float2(__hmul2(positive, positive));
}
