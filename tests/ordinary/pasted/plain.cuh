// Kernels that need only the standard headers.
#include <cuda.h>
#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <algorithm>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>

template <typename T, int BLOCK>
__global__ void __launch_bounds__(BLOCK) scale(const T* __restrict__ x, T* __restrict__ out, int64_t count, float by) {
  for (int64_t i = int64_t(blockIdx.x) * BLOCK + threadIdx.x; i < count; i += int64_t(gridDim.x) * BLOCK)
    out[i] = x[i] * by;
}

template <typename Combine> __device__ float tree(float* shared, float value, Combine combine) {
  __syncthreads();
  shared[threadIdx.x] = value;
  for (unsigned step = blockDim.x / 2; step > 0; step >>= 1) {
    __syncthreads();
    if (threadIdx.x < step) shared[threadIdx.x] = combine(shared[threadIdx.x], shared[threadIdx.x + step]);
  }
  __syncthreads();
  return shared[0];
}

__global__ void softmax(const float* x, float* out, int rows, int width) {
  extern __shared__ float shared[];
  assert(blockIdx.x < rows);
  x += size_t(blockIdx.x) * width, out += size_t(blockIdx.x) * width;
  float most = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) most = fmaxf(most, x[i]);
  most = tree(shared, most, [](float a, float b) { return fmaxf(a, b); });
  for (int i = threadIdx.x; i < width; i += blockDim.x) total += expf(x[i] - most);
  total = tree(shared, total, [](float a, float b) { return a + b; });
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = expf(x[i] - most) / total;
}

// The block that finishes last adds up what the others left.
__global__ void sum_all(const float* x, volatile float* partials, unsigned* finished, float* total, int count) {
  __shared__ float shared[64];
  __shared__ bool is_last;
  const auto add = [](float a, float b) { return a + b; };
  float sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) sum += x[i];
  sum = tree(shared, sum, add);
  if (threadIdx.x == 0) {
    partials[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(finished, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last) return;
  sum = tree(shared, threadIdx.x < gridDim.x ? partials[threadIdx.x] : 0.0f, add);
  if (threadIdx.x == 0) *total = sum;
}

extern "C" __global__ void subtract_mean(const float* x, const float* total, float* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = x[i] - *total / count;
}

// One pass: each tile publishes its sum, then looks back until it meets a tile that knows its whole prefix.
__global__ void decoupled_scan(const float* x, float* out, int* ticket, volatile int* flags, float* sums,
                               float* prefixes, int count) {
  enum { NOTHING, SUM, PREFIX };
  __shared__ int tile;
  __shared__ float warp_sums[4], before;
  if (threadIdx.x == 0) tile = atomicAdd(ticket, 1);
  __syncthreads();
  const int i = tile * 128 + threadIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  float value = i < count ? x[i] : 0.0f;
  for (int step = 1; step < 32; step *= 2) {
    const float lower = __shfl_up_sync(UINT_MAX, value, step);
    if (lane >= step) value += lower;
  }
  if (lane == 31) warp_sums[warp] = value;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) value += warp_sums[earlier];
  if (threadIdx.x == 127) {
    sums[tile] = value;
    __threadfence();
    flags[tile] = SUM;
    float seen = 0;
    for (int other = tile - 1, flag = SUM; other >= 0 && flag != PREFIX; --other) {
      while ((flag = flags[other]) == NOTHING) __nanosleep(20);
      __threadfence();
      seen += flag == PREFIX ? prefixes[other] : sums[other];
    }
    prefixes[tile] = seen + value;
    __threadfence();
    flags[tile] = PREFIX;
    before = seen;
  }
  __syncthreads();
  if (i < count) out[i] = before + value;
}

__global__ void inline_ptx(const float4* x, float4* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (4 * i >= count) return;
  float v[4];
  asm volatile("ld.global.nc.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
               : "l"(x + i));
#pragma unroll
  for (float& value : v) {
    uint32_t magnitude;
    asm("lop3.b32 %0, %1, %2, 0, 0xc0;" : "=r"(magnitude) : "r"(__float_as_uint(value)), "n"(INT32_MAX));
    asm("{\n .reg .pred positive;\n setp.gt.f32 positive, %0, 0f00000000;\n"
        " @positive fma.rn.f32 %0, %0, %0, 0f3F800000;\n @!positive mov.b32 %0, %1;\n}"
        : "+f"(value)
        : "r"(magnitude));
  }
  __stcs(out + i, make_float4(v[0], v[1], v[2], v[3]));
}

__global__ void rare_maths(const float* x, float* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const double v = x[i];
  double sine, cosine;
  sincospi(v, &sine, &cosine);
  out[i] = erfinvf(x[i] / 8) + j1f(x[i]) + tgammaf(1 + fabsf(x[i]) / 4) + sine * cosine + sin(v * 0x1p900);
}

// Each row of four takes one intrinsic's result on its first two values' bits, a byte in each place.
__global__ void packed_integers(const uint4* x, float4* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned a = x[i].x, b = x[i].y;
  const unsigned results[] = {__vadd4(a, b),  __vabsdiffu4(a, b), __vadd2(a, b),  __vmaxs2(a, b),
                              __vminu2(a, b), __vimin_s16x2_relu(a, b), __vsadu4(a, b), __vsadu2(a, b)};
  const unsigned bits = results[i % 8];
  out[i] = make_float4(bits & 255, bits >> 8 & 255, bits >> 16 & 255, bits >> 24);
}

namespace activations {

__constant__ float cubic = 0.044715f;

template <typename T> static __global__ void gelu(const T* x, T* out, int count) {
  const std::size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  if (std::isnan(x[i]) || std::abs(x[i]) > FLT_MAX) printf("element %d is not finite\n", int(i));
  const T v = std::min(std::max(x[i], T(-2)), T(2));
  out[i] = T(0.5) * v * (1 + std::tanh(std::sqrt(T(2 / M_PI)) * (v + cubic * std::pow(v, T(3)))));
}

}  // namespace activations
