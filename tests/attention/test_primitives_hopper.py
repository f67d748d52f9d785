"""<opkit/wgmma.cuh> in bare kernels. Sums of small integers are exact, so emulator and GPU must equal torch."""

from struct import Struct

import pytest
import torch

from opkit.backends.cuda import gpu
from opkit.backends.emulator import emulator
from opkit.build import Entry, Param, Unit

SOURCE = """
#include <opkit/wgmma.cuh>

using namespace opkit;

// out has 64 rows. Their first 32 values become twice a x transpose(b).
// The next Width + 8 gain those, rounded, x b beside 8 columns of ones. All are given row by row.
template <class T, int Width> __device__ void both(float* out, const T* a, const T* b) {
  __shared__ __align__(1024) T tiles[(64 + 32 + 16) * Width];
  for (int i = threadIdx.x; i < 112 * Width; i += 128)
    tiles[swizzled<Width>(i / Width, i % Width)] =
        i < 64 * Width ? a[i] : i < 96 * Width ? b[i - 64 * Width] : narrow<T>(1.0f);
  fence_shared();
  __syncthreads();
  const auto first = SharedTile<T, Width>::at(tiles), second = first.down(64);
  const int row = threadIdx.x / 32 * 16;
  const auto at = [&](int n, int i) -> float& {
    return out[(row + i / 2 * 8 + lane_index() / 4) * (Width + 40) + 8 * n + lane_index() % 4 * 2 + i % 2];
  };

  float dots[4][4], sums[Width / 8 + 1][4];
  unsigned weights[2][4];
  fence_registers(), start_dots(dots, first, second), start_dots<true>(dots, first, second);
  commit_products(), wait_for_products(), pin(dots);
  for (int i = 0; i < 8; ++i)
    weights[i / 4][i % 4] = narrow_pair<T>(dots[i / 2][i % 2 * 2], dots[i / 2][i % 2 * 2 + 1]);
  for (int i = 0; i < Width / 2 + 4; ++i) sums[i / 4][i % 4] = at(4 + i / 4, i % 4);
  pin(weights), pin(sums);
  fence_registers(), start_weighted(sums, weights, second, second.down(32));
  commit_products(), wait_for_products(), pin(sums);
  for (int i = 0; i < 16; ++i) at(i / 4, i % 4) = dots[i / 4][i % 4];
  for (int i = 0; i < Width / 2 + 4; ++i) at(4 + i / 4, i % 4) = sums[i / 4][i % 4];
}
#define BOTH(T, Width) \\
  extern "C" __global__ void T##_##Width(float* out, const T* a, const T* b) { both<T, Width>(out, a, b); }
BOTH(half, 32) BOTH(bfloat16, 16) BOTH(bfloat16, 32) BOTH(bfloat16, 64)

__device__ void with_a_named_type(float (&c)[4][4], SharedTile<half> a) { start_dots<half>(c, a, a); }

// out (64 x 32) gains a (64 x 16) x the 8 rows of b, twice over.
extern "C" __global__ void thin(float* out, const half* a, const half* b) {
  __shared__ __align__(512) half tile[8 * 32];
  for (int i = threadIdx.x; i < 8 * 32; i += 128) tile[swizzled(i / 32, i % 32)] = b[i];
  fence_shared();
  __syncthreads();
  const int row = threadIdx.x / 32 * 16 + lane_index() / 4, column = lane_index() % 4 * 2;
  const auto at = [&](int i) -> float& { return out[(row + i / 2 % 2 * 8) * 32 + i / 4 * 8 + column + i % 2]; };
  float sums[4][4];
  unsigned own[4];
  for (int i = 0; i < 4; ++i) own[i] = *(const unsigned*)(a + (row + i % 2 * 8) * 16 + i / 2 * 8 + column);
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = at(i);
  pin(own), pin(sums);
  fence_registers(), start_thin(sums, own, SharedTile<half>::at(tile));
  commit_products(), wait_for_products(), pin(sums);
  for (int i = 0; i < 16; ++i) at(i) = sums[i / 4][i % 4];
}

extern "C" __global__ void add(float* out, const float* values, const float*) {
  const float* const mine = values + 4 * threadIdx.x;
  atomic_add_four(out + threadIdx.x % 2 * 4, {mine[0], mine[1], mine[2], mine[3]});
}
"""
PRODUCTS = ("half_32", "bfloat16_16", "bfloat16_32", "bfloat16_64")


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    source = tmp_path_factory.mktemp("wgmma") / "op.cu"
    source.write_text(SOURCE)
    entries = tuple(Entry(symbol, (Param("pointer", "int", 8, 8),) * 3) for symbol in (*PRODUCTS, "thin", "add"))
    return Unit("wgmma", "wgmma", "", source, "", entries, min_arch=90, exact_arch="90a")


@pytest.fixture
def run(unit, kernel_device):
    if kernel_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")

    def launch(symbol, *tensors):
        backend = gpu(torch.cuda.current_device()) if kernel_device == "cuda" else emulator()
        copies = [tensor.to(kernel_device, copy=True) for tensor in tensors]
        backend.launcher(unit, symbol, Struct("QQQ"), (1, 1, 1), (128, 1, 1))(*(copy.data_ptr() for copy in copies))
        return copies[0].cpu()

    return launch


@pytest.mark.parametrize("symbol", PRODUCTS)
def test_products(run, symbol):
    dtype, width = getattr(torch, symbol[:-3]), int(symbol[-2:])
    out, a, b = (torch.randint(-9, 10, shape).float() for shape in ((64, width + 40), (64, width), (32, width)))
    dots, sums = run(symbol, out, a.to(dtype), b.to(dtype)).split([32, width + 8], 1)
    assert torch.equal(dots, 2 * a @ b.T)
    assert torch.equal(sums, out[:, 32:] + dots.to(dtype).float() @ torch.cat([b, torch.ones(32, 8)], 1))


def test_a_thin_product(run):
    out, a, b = (torch.randint(-9, 10, shape).float() for shape in ((64, 32), (64, 16), (8, 32)))
    assert torch.equal(run("thin", out, a.half(), b.half()), out + a @ b.repeat(2, 1))


def test_atomic_add_four(run):
    values = torch.randint(-9, 10, (64, 8)).float()
    assert torch.equal(run("add", torch.ones(8), values, values), 1 + values.sum(0))
