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

// out[0] = a x transpose(b), and out[1] += out[0] x b with that rounded first. All are given row by row.
template <class T> __device__ void both(float* out, const T* a, const T* b) {
  __shared__ __align__(1024) T tiles[(64 + 32) * 32];
  for (int i = threadIdx.x; i < 96 * 32; i += 128) tiles[swizzled(i / 32, i % 32)] = i < 2048 ? a[i] : b[i - 2048];
  fence_shared();
  __syncthreads();
  const auto first = SharedTile<T>::at(tiles), second = first.down(64);
  const auto place = [](int n, int i) {
    return (threadIdx.x / 32 * 16 + i / 2 * 8 + lane_index() / 4) * 32 + 8 * n + lane_index() % 4 * 2 + i % 2;
  };

  float dots[4][4], sums[4][4];
  unsigned weights[2][4];
  fence_registers(), start_dots(dots, first, second), commit_products(), wait_for_products(), pin(dots);
  for (int i = 0; i < 8; ++i)
    weights[i / 4][i % 4] = narrow_pair<T>(dots[i / 2][i % 2 * 2], dots[i / 2][i % 2 * 2 + 1]);
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = out[2048 + place(i / 4, i % 4)];
  pin(weights), pin(sums);
  fence_registers(), start_weighted(sums, weights, second), commit_products(), wait_for_products(), pin(sums);
  for (int i = 0; i < 16; ++i) {
    out[place(i / 4, i % 4)] = dots[i / 4][i % 4];
    out[2048 + place(i / 4, i % 4)] = sums[i / 4][i % 4];
  }
}
extern "C" __global__ void f16(float* out, const half* a, const half* b) { both(out, a, b); }
extern "C" __global__ void bf16(float* out, const bfloat16* a, const bfloat16* b) { both(out, a, b); }

extern "C" __global__ void add(float* out, const float* values, const float*) {
  const float* const mine = values + 4 * threadIdx.x;
  atomic_add_four(out + threadIdx.x % 2 * 4, {mine[0], mine[1], mine[2], mine[3]});
}
"""


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    source = tmp_path_factory.mktemp("wgmma") / "op.cu"
    source.write_text(SOURCE)
    entries = tuple(Entry(symbol, (Param("pointer", "int", 8, 8),) * 3) for symbol in ("f16", "bf16", "add"))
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


@pytest.mark.parametrize(("symbol", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_products(run, symbol, dtype):
    out, a, b = (torch.randint(-9, 10, shape).float() for shape in ((2, 64, 32), (64, 32), (32, 32)))
    dots, sums = run(symbol, out, a.to(dtype), b.to(dtype))
    assert torch.equal(dots, a @ b.T)
    assert torch.equal(sums, out[1] + dots.to(dtype).float() @ b)


def test_atomic_add_four(run):
    values = torch.randint(-9, 10, (64, 8)).float()
    assert torch.equal(run("add", torch.ones(8), values, values), 1 + values.sum(0))
