"""Indices, barriers, shuffles, votes, atomics and shared memory: right in either thread order."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("either_order")

SOURCE = """
#define T threadIdx.x
constexpr unsigned ALL = 0xffffffff;
extern __shared__ __align__(1024) int dynamic_shared[];

KERNEL indices(int* out) {
  int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  int thread = T + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] += 1000 * block + __shfl_xor_sync(ALL, thread, 1);
}

template <class F> __device__ F block_sum(F value) {
  static __shared__ F partial[32];
  for (int step = warpSize / 2; step; step /= 2) value += __shfl_down_sync(ALL, value, step);
  if (T % 32 == 0) partial[T / 32] = value;
  __syncthreads();
  F total = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += partial[warp];
  return total;
}
KERNEL sums(double* out, const double* __restrict__ x) {
  int i = blockIdx.x * blockDim.x + T;
  out[i] = block_sum(x[i]);
}

KERNEL shuffles(int* out, int operand, int width) {
  out[T] = __shfl_sync(ALL, T, operand, width);
  out[32 + T] = __shfl_up_sync(ALL, T, operand, width);
  out[64 + T] = __shfl_down_sync(ALL, T, operand, width);
  out[96 + T] = __shfl_xor_sync(ALL, T, operand, width);
}
KERNEL halves(int* out) {
  if (T < 16) out[T] = __shfl_sync(0xffff, (long long)T << 32, 3) >> 32;
  else out[T] = __shfl_xor_sync(0xffff0000, T, 1);
  __syncwarp();
}
KERNEL early_exit(float* out) {
  if (T >= 40) return;
  __syncthreads();
  out[T] = __shfl_down_sync(ALL, float(T), 1);
}
KERNEL votes(int* out) {
  int results[] = {
      int(__ballot_sync(ALL, T % 4 == 0)), __any_sync(ALL, T == 7), __any_sync(ALL, 0), __all_sync(ALL, T != 7),
      __all_sync(ALL, 2), int(__match_any_sync(ALL, T / 4)), __syncthreads_count(T % 3 == 0), __syncthreads_or(T == 63),
      __syncthreads_and(T), __syncthreads_and(1), __reduce_add_sync(ALL, int(T) - 1), int(__reduce_max_sync(ALL, T))};
  if (T == 5) memcpy(out, results, sizeof results);
}
KERNEL converged(int* out) {
  if (T % 2) out[T] = __activemask();
  else if (T < 4) out[T] = __activemask();
  __syncwarp();
}
KERNEL atomics(int* out, float* total) {
  atomicAdd(total, 0.5f);
  atomicAdd(out, 2), atomicSub(out + 1, 1), atomicMax(out + 2, T), atomicMin(out + 3, -int(T));
  atomicOr(out + 4, 1 << T % 8), atomicXor(out + 5, T == 3), atomicInc((unsigned*)out + 6, 9);
  if (atomicCAS(out + 7, 0, 1) == 0) atomicAdd(out + 8, 1);
}

volatile __shared__ float at_file_scope;
template <class F> __device__ F swap_shared(F value) {
  volatile __shared__ F slot[3];
  F old = slot[T];
  slot[T] = value;
  return old;
}
KERNEL fresh_shared(float* out) {
  volatile __shared__ float never_written[4];
  float* dynamic = reinterpret_cast<float*>(dynamic_shared);
  out += 4 * blockIdx.x;
  out[0] = swap_shared(1.0), out[1] = dynamic[9], out[2] = at_file_scope, out[3] = never_written[T];
  dynamic[9] = at_file_scope = 1;
}
__device__ int counter;
KERNEL count_launches(int* out) {
  __shared__ int unused;
  *out = unused = ++counter;
}
KERNEL alignments(int* out) {
  __align__(128) __shared__ char before[3];
  __shared__ __align__(256) char after[3];
  volatile size_t addresses[] = {size_t(before), size_t(after), size_t(dynamic_shared)};
  out[0] = addresses[0] % 128, out[1] = addresses[1] % 256, out[2] = addresses[2] % 1024;
}
KERNEL dynamic_reverse(int* out) {
  int* shared = dynamic_shared + 99 * 256 - blockDim.x;
  shared[T] = T;
  __syncthreads();
  out[T] = shared[blockDim.x - 1 - T];
}
"""


def test_every_thread_runs_once_and_warps_span_dimensions(kernels):
    expected = [1000 * block + (thread ^ 1) for block in range(12) for thread in range(60)]
    assert kernels.ints("indices", 720, grid=(2, 3, 2), block=(5, 4, 3)) == expected


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_block_reduction(kernels, threads):
    x = torch.arange(3.0 * threads, dtype=torch.float64).view(3, threads)
    out = kernels.run("sums", torch.empty_like(x), x, grid=3, block=threads)
    assert torch.equal(out, x.sum(1, keepdim=True).expand_as(x))


@pytest.mark.parametrize(("operand", "width"), [(0, 32), (5, 32), (3, 8), (9, 8), (1, 1), (31, 32)])
def test_shuffles(kernels, operand, width):
    lanes = range(32)
    indexed = [lane // width * width + operand % width for lane in lanes]
    up = [lane - operand if lane % width >= operand else lane for lane in lanes]
    down = [lane + operand if lane % width + operand < width else lane for lane in lanes]
    xor = [lane ^ operand if (lane ^ operand) // width <= lane // width else lane for lane in lanes]
    assert kernels.ints("shuffles", 128, operand, width) == indexed + up + down + xor


def test_disjoint_masks_meet_apart(kernels):
    assert kernels.ints("halves", 32) == [3] * 16 + [lane ^ 1 for lane in range(16, 32)]


def test_exited_threads_count_as_arrived_and_give_poison(kernels):
    out = kernels.run("early_exit", torch.zeros(40), block=128)
    assert out[:39].tolist() == [*range(1, 32), 31, *range(33, 40)]
    assert out[39].isnan()


def test_votes(kernels):
    assert kernels.ints("votes", 12, block=64) == [0x11111111, 1, 0, 0, 1, 0xF0, 22, 1, 0, 1, 464, 31]


def test_activemask_is_the_lanes_at_that_line(kernels):
    assert kernels.ints("converged", 6, block=6) == [0b101, 0b101010, 0b101, 0b101010, 0, 0b101010]


def test_atomics(kernels):
    total = torch.zeros(1)
    assert kernels.ints("atomics", 9, total, grid=3, block=64) == [384, -192, 63, -63, 255, 1, 2, 1, 1]
    assert total.item() == 96


def test_each_block_starts_with_poisoned_shared_memory(kernels):
    assert kernels.run("fresh_shared", torch.zeros(12), grid=3, block=1, shared=40).isnan().all()


def test_device_variables_are_not_poisoned(kernels):
    (first,), (second,) = (kernels.ints("count_launches", 1, block=1) for _ in range(2))
    assert 0 < first == second - 1


def test_shared_memory_is_aligned_as_declared(kernels):
    assert kernels.ints("alignments", 3, shared=1) == [0, 0, 0]


def test_all_the_dynamic_shared_memory_is_there(kernels):
    assert kernels.ints("dynamic_reverse", 70, block=70, shared=99 * 1024) == list(range(69, -1, -1))
