"""What the emulator knows of a whole pass: its inputs, its results, and what nothing has written."""

import pytest
import torch

from opkit.backends.device import Pass
from opkit.backends.emulator import emulator
from opkit.errors import LaunchError

SOURCE = """#include <opkit/mma.cuh>
#define T threadIdx.x
KERNEL rim(float* y, const float* x, int masked) {
  __shared__ float tile[32];
  if (T < 20) tile[T] = x[T];
  __syncwarp();
  float value = expf(tile[31 - T]);  // read
  if (masked == 1) value = 31 - T < 20 ? value : 0;
  if (masked == 2) value *= 31 - T < 20;
  for (int step = 16; step; step /= 2) {
    const float other = __shfl_xor_sync(~0u, value, step);
    value = masked == 3 ? fmaxf(value, other) : value + other;
  }
  y[T] = value;  // store
}
struct alignas(8) Padded { short a; int b; };
KERNEL padding(float* y, const float* x, int masked) {
  __shared__ Padded items[32], copies[32];
  items[T].a = T, items[T].b = 1;
  __syncwarp();
  *(volatile long long*)(copies + T) = *(volatile long long*)(items + 31 - T);
  y[T] = copies[T].a + copies[T].b + (masked ? 0 : ((volatile short*)(copies + T))[1]);
}
KERNEL own_array(float* y, const float* x, int masked) {
  volatile float own[8];
  for (int i = 0; i < 4 + 4 * masked; ++i) own[i] = i;
  y[T] = own[T % 8];
}
KERNEL product(float* y, const float* x, int masked) {
  __shared__ unsigned tile[64];
  tile[T] = 0x3c003c00;
  const unsigned known = tile[T], unknown = *(volatile unsigned*)(tile + 32 + T);
  float sums[4] = {};
  opkit::mma_16<opkit::half>(sums, {known, unknown, known, unknown}, {known, known});
  y[T] = masked ? sums[0] : sums[2];
}
KERNEL index(float* y, const float* x, int masked) {
  volatile __shared__ int places[32];
  if (T || masked) places[T] = 0;
  y[T] = x[places[T]];
}
KERNEL twice(float* y, const float* x, int count) { if (T < count) y[T] = 2 * x[T]; }
KERNEL from_table(float* y, const float** table) { y[T] = table[0][T]; }
"""


def run_pass(plan, *reads, checked=True):
    described = Pass("bare", ["x"], ["y"], by_author=True)
    return emulator(checked=checked).watched(described, lambda reads, scalars: [plan(*reads)])(reads, ())[0]


def run_one(kernels, symbol, masked):
    return run_pass(lambda x: kernels.run(symbol, torch.empty(32), x, masked, checked=True), torch.zeros(20))


@pytest.mark.parametrize(("symbol", "first"), [("rim", 20), ("padding", 32), ("own_array", 0), ("product", 16)])
def test_unwritten_memory_is_a_fault_only_where_it_reaches_a_result(kernels, symbol, first):
    assert run_one(kernels, symbol, 1)[0] == first
    with pytest.raises(LaunchError, match="bare: unwritten memory reached a result, y"):
        run_one(kernels, symbol, 0)


@pytest.mark.parametrize("how", [0, 2, 3], ids=["summed", "times zero", "in a maximum"])
def test_the_read_and_the_store_are_named(kernels, how):
    with pytest.raises(
        LaunchError, match=f"(?s)rim read it.*{kernels.line_of('// read')}.*{kernels.line_of('// store')}"
    ):
        run_one(kernels, "rim", how)


def test_an_unwritten_index_is_named(kernels):
    with pytest.raises(LaunchError, match=r"(?s)out of bounds.*after a read of unwritten memory"):
        run_one(kernels, "index", 0)


def test_scratch_carries_it_from_launch_to_launch(kernels):
    def plan(x, used):
        first = kernels.run("twice", torch.empty(32), x, 20, checked=True)
        second = kernels.run("twice", torch.empty(32), first, 32, checked=True)
        return kernels.run("twice", torch.zeros(32), second, used, checked=True)

    assert run_pass(lambda x: plan(x, 20), torch.ones(20)).sum() == 160
    with pytest.raises(LaunchError, match="reached a result"):
        run_pass(lambda x: plan(x, 21), torch.ones(20))


def test_an_input_may_only_be_read_and_only_within_its_view(kernels):
    whole = torch.ones(40)
    with pytest.raises(LaunchError, match="writes to x, which it may only read"):
        run_pass(lambda x: kernels.run("twice", x, x, 1, checked=True), whole)
    with pytest.raises(LaunchError, match="at byte 80 of x, which has 80 bytes"):
        run_pass(lambda x: kernels.run("twice", torch.empty(32), x, 21, checked=True), whole[4:24])
    assert whole.sum() == 40


@pytest.mark.parametrize("checked", [False, True])
def test_an_address_may_travel_in_a_table(kernels, checked):
    def plan(x):
        return kernels.run("from_table", torch.empty(32), torch.tensor([x.data_ptr()]), checked=checked)

    assert run_pass(plan, torch.ones(32), checked=checked).sum() == 32
