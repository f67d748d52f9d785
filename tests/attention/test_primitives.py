"""The tensor-core and async-copy primitives, in bare kernels. The layouts here are those of docs/tensor-cores.md."""

from struct import Struct

import pytest
import torch

from opkit.backends.cuda import gpu
from opkit.backends.emulator import emulator
from opkit.backends.replay import address
from opkit.build import Entry, Param, Target, Unit, assemble, build, find_ptxas
from opkit.errors import LaunchError

SOURCE = """
#include <opkit/async_copy.cuh>
#include <opkit/mma.cuh>

using namespace opkit;

// Each lane's registers lie in order in a, b and c.
template <class C, class R, class Mma> __device__ void multiply(C* c, const R* a, const R* b, Mma mma) {
  const int warp = threadIdx.y + blockDim.y * blockIdx.x, lane = 32 * warp + lane_index();
  c += 4 * lane, a += 4 * lane, b += 2 * lane;
  const R my_a[4] = {a[0], a[1], a[2], a[3]}, my_b[2] = {b[0], b[1]};
  C my_c[4] = {c[0], c[1], c[2], c[3]};
  mma(my_c, my_a, my_b);
  for (int i = 0; i < 4; ++i) c[i] = my_c[i];
}
#define MULTIPLY(mma) multiply(c, a, b, [](auto& c, auto& a, auto& b) { mma(c, a, b); })
KERNEL multiply_f16(float* c, const unsigned* a, const unsigned* b) { MULTIPLY(mma_16<half>); }
KERNEL multiply_bf16(float* c, const unsigned* a, const unsigned* b) { MULTIPLY(mma_16<bfloat16>); }
KERNEL multiply_tf32(float* c, const unsigned* a, const unsigned* b) { MULTIPLY(mma_tf32); }
KERNEL multiply_f64(double* c, const double* a, const double* b) { MULTIPLY(mma_f64); }

template <bool Transposed> __device__ void load(unsigned* out, const uint4* rows, const int* byte_offsets) {
  __shared__ uint4 tile[32];
  const int lane = lane_index();
  tile[lane] = rows[lane];
  __syncwarp();
  unsigned fragment[4];
  load_matrices<Transposed>(fragment, reinterpret_cast<const char*>(tile) + byte_offsets[lane]);
  for (int i = 0; i < 4; ++i) out[4 * lane + i] = fragment[i];
}
KERNEL load_plain(unsigned* out, const uint4* rows, const int* offsets) { load<false>(out, rows, offsets); }
KERNEL load_transposed(unsigned* out, const uint4* rows, const int* offsets) { load<true>(out, rows, offsets); }

// Three groups of one copy a thread. After each wait, a thread reads what the thread opposite has copied.
KERNEL copy_in_stages(uint4* out, const uint4* in, const bool* exists) {
  __shared__ uint4 stages[3][64];
  const int me = 32 * warp_index() + lane_index();
  for (int stage = 0; stage < 3; ++stage) {
    const int at = 64 * stage + me;
    stages[stage][me] = {1, 2, 3, 4};
    __syncthreads();
    copy_async(&stages[stage][me], in + at, exists[at]);
    commit_copies();
  }
  const auto read = [&](int stage) {
    __syncthreads();
    out[64 * stage + threadIdx.x] = stages[stage][63 - me];
  };
  wait_for_copies<2>(), read(0);
  wait_for_copies<1>(), read(1);
  wait_for_copies(), read(2);
}

// Reads before any wait, while the copy is uncommitted, while its group is the newest, and at last in time.
KERNEL read_early(uint4* out, const uint4* in, const int* byte_offsets) {
  __shared__ uint4 target[2];
  copy_async(reinterpret_cast<char*>(target) + byte_offsets[0], reinterpret_cast<const char*>(in) + byte_offsets[1]);
  out[0] = target[0];
}
"""
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "f64": torch.float64}
SYMBOLS = [*(f"multiply_{name}" for name in DTYPES), "load_plain", "load_transposed", "copy_in_stages", "read_early"]
BLOCKS, WARPS_IN_BLOCK = 4, 2
TF32_DROPPED_BITS = 2**13 - 1

LANE = torch.arange(32)
G, T = LANE // 4, LANE % 4


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    source = tmp_path_factory.mktemp("primitives") / "op.cu"
    source.write_text(SOURCE)
    entries = tuple(Entry(symbol, (Param("pointer", "int", 8, 8),) * 3) for symbol in SYMBOLS)
    prelude = '#define KERNEL extern "C" __global__ void\n'
    return Unit("primitives", "primitives", "", source, prelude, entries, min_arch=80)


@pytest.fixture
def run(unit):
    """Launch on copies of three CPU tensors, and return the first, which is the output."""

    def launch(device, symbol, *tensors, blocks=1, block=(32, 1, 1)):
        backend = gpu(torch.cuda.current_device()) if device == "cuda" else emulator(checked=True)
        copies = [tensor.to(device, copy=True).contiguous() for tensor in tensors]
        backend.launcher(unit, symbol, Struct("QQQ"), (blocks, 1, 1), block)(*map(address, copies))
        return copies[0].cpu()

    return launch


def fragments(matrices, places):
    """[warp, lane, value], where `places` has each value's row and column for every lane."""
    return torch.stack([matrices[:, row, column] for row, column in places], -1)


def c_fragments(c):
    return fragments(c, [(G, 2 * T), (G, 2 * T + 1), (G + 8, 2 * T), (G + 8, 2 * T + 1)])


def multiply(run, device, name, a, b, c):
    if a.element_size() == 2:
        a_registers = [(G, 2 * T), (G + 8, 2 * T), (G, 2 * T + 8), (G + 8, 2 * T + 8)]
        a_places = [(row, column + part) for row, column in a_registers for part in (0, 1)]
        b_places = [(row + part, G) for row in (2 * T, 2 * T + 8) for part in (0, 1)]
    else:
        a_places, b_places = [(G, T), (G + 8, T), (G, T + 4), (G + 8, T + 4)], [(T, G), (T + 4, G)]
    operands = c_fragments(c), fragments(a, a_places), fragments(b, b_places)
    return run(device, f"multiply_{name}", *operands, blocks=BLOCKS, block=(32, WARPS_IN_BLOCK, 1))


def operands(name, draw):
    dtype, warps = DTYPES[name], BLOCKS * WARPS_IN_BLOCK
    depth, sum_dtype = 16 if dtype.itemsize == 2 else 8, torch.promote_types(dtype, torch.float32)
    return draw((warps, 16, depth)).to(dtype), draw((warps, depth, 8)).to(dtype), draw((warps, 16, 8)).to(sum_dtype)


def small_integers(shape):
    return torch.randint(-100, 101, shape)


def normal(shape):
    return torch.randn(shape, dtype=torch.float64)


def as_multiplied(x):
    return (x.view(torch.int32) & ~TF32_DROPPED_BITS).view(x.dtype).double() if x.dtype == torch.float32 else x.double()


def rounding_bound(a, b, c):
    """One last place for each addend, which holds whether the sum is rounded or truncated, and in any order."""
    return c_fragments((a.shape[-1] + 1) * torch.finfo(c.dtype).eps * (a.double().abs() @ b.double().abs() + c.abs()))


@pytest.mark.parametrize("name", DTYPES)
def test_products_of_integers_are_exact(run, kernel_device, name):
    a, b, c = operands(name, small_integers)
    expected = c_fragments(a.double() @ b.double() + c)
    assert torch.equal(multiply(run, kernel_device, name, a, b, c).double(), expected)


@pytest.mark.parametrize("name", DTYPES)
def test_products_are_summed_in_full_precision(run, kernel_device, name):
    a, b, c = operands(name, normal)
    error = multiply(run, kernel_device, name, a, b, c) - c_fragments(as_multiplied(a) @ as_multiplied(b) + c)
    assert (error.abs() <= rounding_bound(a, b, c)).all()


def test_tf32_truncates_its_operands(run, kernel_device):
    a, b, c = operands("tf32", small_integers)
    nearly_next = [(x.view(torch.int32) | TF32_DROPPED_BITS).view(torch.float32) for x in (a, b)]
    assert torch.equal(multiply(run, kernel_device, "tf32", *nearly_next, c), c_fragments(a @ b + c))


@pytest.mark.parametrize("name", DTYPES)
def test_nan_and_infinity_reach_their_own_row_and_column_only(run, kernel_device, name):
    a, b, c = operands(name, small_integers)
    a[:, 11, 5], b[:, 2, 6], c[:, 3, 1] = torch.nan, torch.inf, -torch.inf
    expected = c_fragments((a.double()[..., None] * b.double()[:, None]).sum(2) + c)
    result = multiply(run, kernel_device, name, a, b, c).double()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def load_arguments(order):
    rows = torch.randperm(256).to(torch.int16).view(32, 8) * 127
    return torch.zeros(32, 4, 2, dtype=torch.int16), rows, 16 * order.int()


@pytest.mark.parametrize("symbol", ["load_plain", "load_transposed"])
@pytest.mark.parametrize("order", [LANE, LANE * 13 % 32, LANE // 3], ids=["dense", "scattered", "repeated"])
def test_matrices_are_loaded_from_the_rows_that_the_lanes_name(run, kernel_device, symbol, order):
    out, rows, offsets = load_arguments(order)
    matrices = rows[order].view(4, 8, 8)
    expected = fragments(matrices if symbol == "load_plain" else matrices.mT, [(G, 2 * T), (G, 2 * T + 1)])
    assert torch.equal(run(kernel_device, symbol, out, rows, offsets), expected.transpose(0, 1))


def copy_arguments():
    return torch.full((3, 64, 4), torch.nan), torch.randn(3, 64, 4), torch.rand(3, 64, 1) < 0.7


def test_each_group_has_landed_after_its_wait_with_zeros_for_what_does_not_exist(run, kernel_device):
    out, values, exists = copy_arguments()
    result = run(kernel_device, "copy_in_stages", out, values, exists, block=(64, 1, 1))
    assert torch.equal(result, torch.where(exists, values, 0).flip(1))


def read_early(run, *byte_offsets):
    arguments = torch.zeros(4, 4), torch.arange(8.0), torch.tensor(byte_offsets, dtype=torch.int32)
    return run("cpu", "read_early", *arguments, block=(1, 1, 1))


def test_the_emulator_finds_a_missing_wait(run):
    with pytest.raises(LaunchError, match="a missing wait"):
        read_early(run, 0, 0)


@pytest.mark.parametrize("byte_offsets", [(8, 0), (0, 8)], ids=["shared", "global"])
def test_the_emulator_refuses_a_misaligned_copy(run, byte_offsets):
    with pytest.raises(LaunchError, match=r"misaligned.* multiple of 16"):
        read_early(run, *byte_offsets)


def test_the_emulator_refuses_a_misaligned_matrix_row(run):
    out, rows, offsets = load_arguments(LANE // 2)
    offsets[5] += 8
    with pytest.raises(LaunchError, match=r"misaligned.* multiple of 16"):
        run("cpu", "load_plain", out, rows, offsets)


@pytest.mark.skipif(find_ptxas() is None, reason="ptxas is not installed")
def test_the_instructions_assemble_for_compute_80(unit):
    (artifact,) = build([unit], Target("nvrtc", 80))
    assert all(word in artifact.path.read_text() for word in ("mma.sync", "ldmatrix", "cp.async"))
    assert "sm_80" in assemble(artifact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DTYPES)
def test_a_product_and_its_emulation_differ_only_by_rounding(run, name):
    a, b, c = operands(name, normal)
    instruction, emulated = (multiply(run, device, name, a, b, c).double() for device in ("cuda", "cpu"))
    assert ((instruction - emulated).abs() <= rounding_bound(a, b, c)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("symbol", ["load_plain", "load_transposed", "copy_in_stages"])
def test_a_move_and_its_emulation_give_the_same_bits(run, symbol):
    copies = symbol == "copy_in_stages"
    arguments, threads = (copy_arguments(), 64) if copies else (load_arguments(torch.randperm(32)), 32)
    instruction, emulated = (run(device, symbol, *arguments, block=(threads, 1, 1)) for device in ("cuda", "cpu"))
    assert torch.equal(instruction, emulated)
