// Kernels with CUB, as inference servers have them.
#include <cuda_fp16.h>
#include <float.h>
#include <stdint.h>

#include <cub/cub.cuh>
#include <limits>
#include <type_traits>
#include <utility>

namespace serving {

template <typename Pair, int THREADS>
__global__ std::enable_if_t<std::is_same_v<Pair, half2>> rms_norm(const Pair* x, float2* out, int rows, int width) {
  using BlockReduce = cub::BlockReduce<float, THREADS>;
  __shared__ typename BlockReduce::TempStorage storage;
  __shared__ float factor;
  const int pairs = width / 2;
  x += int64_t(blockIdx.x) * pairs, out += int64_t(blockIdx.x) * pairs;
  float squares = 0;
  for (int i = threadIdx.x; i < pairs; i += THREADS) {
    const float2 wide = __half22float2(x[i] + x[i]);
    squares += wide.x * wide.x + wide.y * wide.y;
  }
  squares = BlockReduce(storage).Sum(squares);
  if (threadIdx.x == 0) factor = rsqrtf(squares / width);
  __syncthreads();
  for (int i = threadIdx.x; i < pairs; i += THREADS) {
    const Pair twice = __hfma2(x[i], __float2half2_rn(1.0f), x[i]);
    out[i] = make_float2(__low2float(twice) * factor, float(twice.y) * factor);
  }
}

}  // namespace serving

using Load = cub::BlockLoad<float, 64, 2, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
using Store = cub::BlockStore<float, 64, 2, cub::BLOCK_STORE_WARP_TRANSPOSE>;

__global__ void block_scan(const float* x, float* out, int rows, int width) {
  using Scan = cub::BlockScan<float, 64>;
  __shared__ union {
    Load::TempStorage load;
    Scan::TempStorage scan;
    Store::TempStorage store;
  } storage;
  float items[2];
  Load(storage.load).Load(x + blockIdx.x * width, items, width, 0.0f);
  __syncthreads();
  Scan(storage.scan).InclusiveSum(items, items);
  __syncthreads();
  Store(storage.store).Store(out + blockIdx.x * width, items, width);
}

__global__ void block_sort(const float* x, float* out, int rows, int width) {
  using Sort = cub::BlockRadixSort<float, 64, 2>;
  __shared__ Sort::TempStorage storage;
  float items[2];
  cub::LoadDirectBlocked(threadIdx.x, x + blockIdx.x * width, items, width, std::numeric_limits<float>::max());
  Sort(storage).SortBlockedToStriped(items);
  cub::StoreDirectStriped<64>(threadIdx.x, out + blockIdx.x * width, items, width);
}

__global__ void warp_centre(const float* x, float* out, int count) {
  using Reduce = cub::WarpReduce<float, 16>;
  using Scan = cub::WarpScan<float, 16>;
  __shared__ Reduce::TempStorage sums[8];
  __shared__ Scan::TempStorage scans[8];
  const int i = blockIdx.x * blockDim.x + threadIdx.x, group = threadIdx.x / 16;
  out[i] = x[i] - Scan(scans[group]).Broadcast(Reduce(sums[group]).Sum(x[i]), 0) / 16;
}
