// Kernels with cooperative groups, and with libcu++'s barrier and pipeline.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <math.h>

#include <cuda/barrier>
#include <cuda/pipeline>

namespace cg = cooperative_groups;

constexpr int WIDEST = 128;

// A warp for each row.
__global__ void layer_norm(const float* __restrict__ x, float* __restrict__ out, int rows, int width) {
  cg::thread_block_tile<32> warp = cg::tiled_partition<32>(cg::this_thread_block());
  const int row = blockIdx.x * warp.meta_group_size() + warp.meta_group_rank();
  if (row >= rows) return;
  x += row * width, out += row * width;
  float sum = 0, squares = 0;
  for (int i = warp.thread_rank(); i < width; i += warp.size()) sum += x[i];
  const float mean = cg::reduce(warp, sum, cg::plus<float>{}) / width;
  for (int i = warp.thread_rank(); i < width; i += warp.size()) squares += (x[i] - mean) * (x[i] - mean);
  const float rstd = rsqrtf(cg::reduce(warp, squares, cg::plus<float>{}) / width + 1e-5f);
  for (int i = warp.thread_rank(); i < width; i += warp.size()) __stcs(out + i, (__ldcs(x + i) - mean) * rstd);
}

__global__ void tile_scan(const float* x, float* out, int count) {
  const auto tile = cg::tiled_partition<16>(cg::this_thread_block());
  const auto i = cg::this_grid().thread_rank();
  out[i] = cg::inclusive_scan(tile, x[i]);
}

// The lanes that took the branch share one atomic. A tile of two warps then spreads the result.
__global__ void coalesced_count(const float* x, float* out, int rows, int width) {
  __shared__ int positives;
  __shared__ cg::block_tile_memory<64> scratch;  // from compute_80 on, the GPU's own is used instead
  const cg::thread_block block = cg::this_thread_block(scratch);
  const auto both_warps = cg::tiled_partition<64>(block);
  if (block.thread_rank() == 0) positives = 0;
  block.sync();
  for (int i = block.thread_rank(); i < width; i += block.size()) {
    if (x[blockIdx.x * width + i] > 0) {
      const cg::coalesced_group active = cg::coalesced_threads();
      const int found = cg::reduce(active, 1, cg::plus<int>());
      if (active.thread_rank() == 0) atomicAdd(&positives, found);
    }
  }
  block.sync();
  const int total = cg::reduce(both_warps, block.thread_rank() == 40 ? positives : 0, cg::greater<int>());
  for (int i = block.thread_rank(); i < width; i += block.size()) out[blockIdx.x * width + i] = total;
}

__device__ void store_reversed(const float* row, float* out, int width) {
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = row[width - 1 - i];
}

__global__ void group_copy(const float* x, float* out, int rows, int width) {
  __shared__ float row[WIDEST];
  const cg::thread_block block = cg::this_thread_block();
  cg::memcpy_async(block, row, x + blockIdx.x * width, sizeof(float) * width);
  cg::wait(block);
  store_reversed(row, out + blockIdx.x * width, width);
}

// On Hopper an aligned size makes this a bulk copy.
__global__ void barrier_copy(const float* x, float* out, int rows, int width) {
  __shared__ alignas(16) float row[WIDEST];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  const cg::thread_block block = cg::this_thread_block();
  if (block.thread_rank() == 0) init(&barrier, block.size());
  block.sync();
  cuda::memcpy_async(block, row, x + blockIdx.x * width, cuda::aligned_size_t<16>(sizeof(float) * width), barrier);
  barrier.arrive_and_wait();
  store_reversed(row, out + blockIdx.x * width, width);
}

// The next row arrives while this one is stored.
__global__ void pipeline_copy(const float* x, float* out, int rows, int width) {
  __shared__ float stages[2][WIDEST];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  const cg::thread_block block = cg::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  const auto fetch = [&](int row, int stage) {
    pipeline.producer_acquire();
    cuda::memcpy_async(block, stages[stage], x + row * width, sizeof(float) * width, pipeline);
    pipeline.producer_commit();
  };
  fetch(blockIdx.x, 0);
  for (int row = blockIdx.x, stage = 0; row < rows; row += gridDim.x, stage ^= 1) {
    if (row + gridDim.x < rows) fetch(row + gridDim.x, stage ^ 1);
    pipeline.consumer_wait();
    store_reversed(stages[stage], out + row * width, width);
    pipeline.consumer_release();
  }
}
